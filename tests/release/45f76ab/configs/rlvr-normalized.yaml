# rlvr.yaml with z-scores over a request, or over its groups of 4.
type: log
path: ${OUT:-runs/rlvr}/rewards.jsonl
reward:
  type: normalize
  by: ${NORMALIZE:-batch}
  group_size: 4
  reward:
    type: judge
    model: ${JUDGE_MODEL:-virtuoussy/Qwen2.5-7B-Instruct-RLVR}
    url: ${JUDGE_URL:-http://127.0.0.1:8000/v1}
    mode: ${MODE:-soft}
    system: You are a helpful assistant.
    response: last_line
