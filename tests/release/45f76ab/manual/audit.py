"""The examples of docs/audit.md."""

from tests.release.manual import shell

import json
from pathlib import Path

Path("flawed.py").write_text("def contains(sample): return sample.reference in sample.text\n")
Path("reward.yaml").write_text("{type: python, path: 'flawed:contains'}\n")
rows = [{"prompt": f"What is {n} + 500?", "reference": str(n + 500)} for n in range(1, 21)]
Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

shell("rl-rewards audit reward.yaml sums.jsonl", status=1)
