# Each reply's chance of beating the others to its prompt. See docs/reference/rubrics.md.
type: pairwise
judge:
  type: judge
  model: ${JUDGE_MODEL:-Qwen/Qwen2.5-7B-Instruct}  # it runs here; add url to use a server
