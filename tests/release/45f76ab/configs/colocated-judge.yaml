# The rule first, then a judge on the training GPUs for the answers that the rule rejects.
type: cascade
stages:
  - type: verifier
  - type: judge
    model: ${JUDGE_MODEL:-Qwen/Qwen2.5-7B-Instruct}
    engine: vllm
    colocate: true
    max_length: 8192
