# Four tasks in one data set, told apart by its `task` column. recipes/trl_grpo_mixed.sh trains on it.
type: route
column: task
routes:
  math: verifier              # reference: the answer
  code: code                  # reference: the tests
  instructions: instructions  # reference: the constraints
  chat:                       # rubrics: the row's criteria
    type: rubric
    judge:
      type: judge
      model: ${JUDGE_MODEL:-Qwen/Qwen2.5-7B-Instruct}
      url: ${JUDGE_URL:-http://127.0.0.1:8000/v1}  # without it, the judge runs in each rank
