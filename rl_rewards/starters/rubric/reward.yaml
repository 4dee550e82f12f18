# Each row's own criteria, from its column rubrics, rubric or requirements. See docs/reference/rubrics.md.
type: rubric
judge:
  type: judge
  model: ${JUDGE_MODEL:-Qwen/Qwen2.5-7B-Instruct}  # it runs here; for a server, put url in place of max_length
  max_length: 4096  # tokens that it reads; the reason says if a sample was cut
