"""The examples of docs/report.md."""

from tests.release.manual import shell

from rl_rewards import Log, Verifier

with Log(Verifier(), "runs/first/rewards.jsonl") as reward:
    for step in range(3):  # a trainer makes these calls
        reward(prompts=["What is 6 * 7?"] * 2, completions=["42", "41"], answer=["42"] * 2, step=step)

shell("rl-rewards report runs/first/rewards.jsonl --html report.html", status=0)
