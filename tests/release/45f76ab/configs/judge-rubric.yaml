# A rating from 1 to 5 with no reference, scaled to 0..1, by a judge that runs in this process.
type: judge
model: ${JUDGE_MODEL:-Qwen/Qwen2.5-7B-Instruct}
rubric: The response answers what was asked, is accurate, and has no filler.
labels: {1: 0, 2: 0.25, 3: 0.5, 4: 0.75, 5: 1}
