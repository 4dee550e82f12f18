# The reference-answer judge of arXiv 2503.23829, which was tuned to see only a response's last line:
#   vllm serve virtuoussy/Qwen2.5-7B-Instruct-RLVR --host 127.0.0.1
# This uses the built-in template. For the one it was tuned on, see docs/reference/judge.md.
type: judge
model: ${JUDGE_MODEL:-virtuoussy/Qwen2.5-7B-Instruct-RLVR}
url: ${JUDGE_URL:-http://127.0.0.1:8000/v1}
system: You are a helpful assistant.
response: last_line
