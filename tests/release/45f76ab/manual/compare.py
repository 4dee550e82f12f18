"""The examples of docs/compare.md."""

from tests.release.manual import shell

import json
from pathlib import Path

with open("pairs.jsonl", "w") as file:
    for n in range(40):
        right, wrong = f"It is {2 * n}.", f"After some thought, it is {2 * n + 1}."
        if n % 4 == 0:
            right = f"Doubling is adding a number to itself. {right}"
        row = {"prompt": f"Double {n}.", "chosen": right, "rejected": wrong, "answer": 2 * n}
        print(json.dumps(row), file=file)

Path("wordy.py").write_text("def score(sample):\n    return len(sample.text)\n")
Path("wordy.yaml").write_text("type: python\npath: wordy.py:score\n")

shell("rl-rewards compare verifier wordy.yaml pairs.jsonl", status=0)

from rl_rewards import Log, as_reward

with Log(as_reward(lambda sample: len(sample.text)), "runs/wordy/rewards.jsonl") as reward:
    for step in range(10):  # a trainer makes these calls
        for n in range(8):
            padded = "Let me think. " * step + f"It is {2 * n + (step > 4)}."
            reward(prompts=[f"Double {n}."] * 2, completions=[padded, "No."], answer=[2 * n] * 2, step=step)

shell("rl-rewards compare verifier runs/wordy/rewards.jsonl", status=0)
