"""The examples of docs/tutorial.md."""

from tests.release.manual import shell

shell("rl-rewards init", status=0)

shell("rl-rewards init math", status=0)

shell("cat reward.yaml", status=0)

shell("head -n 1 problems.jsonl", status=0)

shell("rl-rewards score reward.yaml problems.jsonl -o scored.jsonl", status=0)

shell("head -n 1 scored.jsonl", status=0)

shell("rl-rewards check reward.yaml", status=0)

shell("rl-rewards audit reward.yaml problems.jsonl --html audit.html", status=0)

shell("echo 'def contains(sample): return sample.reference in sample.text' > naive.py", status=0)

shell("echo '{type: python, path: \"naive:contains\"}' > naive.yaml", status=0)

shell("rl-rewards audit naive.yaml problems.jsonl", status=1)

shell("rl-rewards compare reward.yaml naive.yaml problems.jsonl", status=0)
