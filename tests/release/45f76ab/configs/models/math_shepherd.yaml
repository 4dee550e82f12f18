# Scores each line that is not blank. The steps' scores are in `parts`.
type: model
model: peiyi9979/math-shepherd-mistral-7b-prm
family: math_shepherd  # known for this name; a copy under another name needs the line
reduce: min  # or mean, product, last
