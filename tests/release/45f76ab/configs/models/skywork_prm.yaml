# Scores each line. The steps' scores are in `parts`.
type: model
model: Skywork/Skywork-o1-Open-PRM-Qwen-2.5-7B
family: skywork_prm  # known for this name; a copy under another name needs the line
reduce: min  # or mean, product, last
