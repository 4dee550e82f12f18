# Each row's own criteria, from its column rubrics, rubric or requirements. See docs/rubrics.md.
type: rubric
judge:
  type: judge
  model: ${JUDGE_MODEL:-Qwen/Qwen2.5-7B-Instruct}  # it runs here; add url to use a server
