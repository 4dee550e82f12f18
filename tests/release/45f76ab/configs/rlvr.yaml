# The logged reward of arXiv 2503.23829, for a trainer that normalises by itself. See recipes/openrlhf_rlvr.sh.
type: log
path: ${OUT:-runs/rlvr}/rewards.jsonl
reward:
  type: judge
  model: ${JUDGE_MODEL:-virtuoussy/Qwen2.5-7B-Instruct-RLVR}
  url: ${JUDGE_URL:-http://127.0.0.1:8000/v1}
  mode: ${MODE:-soft}
  system: You are a helpful assistant.
  response: last_line
