# The verifier accepts what it can. The judge sees only the rest, such as a right answer in other words.
type: cascade
stages:
  - type: verifier
  - type: judge
    model: ${JUDGE_MODEL:-Qwen/Qwen2.5-7B-Instruct}
    url: ${JUDGE_URL:-http://127.0.0.1:8000/v1}
    mode: hard
