# Scores each step, which is what lies between blank lines. The steps' scores are in `parts`.
type: model
model: Qwen/Qwen2.5-Math-PRM-7B
reduce: min  # or mean, product, last
