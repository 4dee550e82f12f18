"""The examples of docs/judge.md."""

from tests.release.manual import check_calls, save_config

check_calls(r"""
from rl_rewards import Judge, Sample

# vllm serve Qwen/Qwen2.5-7B-Instruct --host 127.0.0.1
with Judge("Qwen/Qwen2.5-7B-Instruct", url="http://127.0.0.1:8000/v1") as judge:
    (score,) = judge.score([Sample("What is the capital of France?", "C'est Paris.", reference="Paris")])
print(score.value, score.reason)  # the reason has both probabilities
""")

save_config(r"""
type: judge
model: Qwen/Qwen2.5-7B-Instruct
rubric: The response answers what was asked, is accurate, and has no filler.
labels: {1: 0, 2: 0.25, 3: 0.5, 4: 0.75, 5: 1}
""")

save_config(r"""
type: judge
model: HuggingFaceTB/SmolLM2-360M-Instruct
mode: hard
calibration: {bias: -2}  # yes must be e² times as likely as no
""")

save_config(r"""
type: judge
model: gpt-5-mini
url: https://api.openai.com/v1
verdict: text
""")
