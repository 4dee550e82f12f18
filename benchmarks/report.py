"""Peak memory and time of `rl-rewards report` as a log grows, beside a bare `json.loads` of each line.

python benchmarks/report.py [--rows 1000000] [--keep FOLDER]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from rl_rewards.core.score import Score
from rl_rewards.data.log import LOG_VERSION
from rl_rewards.plain import json_line

RANKS, GROUP, GROUPS_A_STEP = 4, 8, 64
PARSE_ONLY = "import fileinput, json\nfor line in fileinput.input(encoding='utf-8'): json.loads(line)"


def simulated_score(rng: random.Random, right: bool, length: int) -> Score:
    if rng.random() < 0.002:
        failure = Score.failed(f"helpful: HTTP 503 after {rng.randint(2, 9)} tries")
        return Score(None, "masked", failure.reason, {"failure": failure})
    correct = Score(float(right), reason="matches" if right else "does not match")
    helpful = Score(rng.gauss(length / 400, 1))
    return Score.of(right + 0.1 * (helpful.value or 0), "sum", {"correct": correct, "helpful": helpful})


def write_log(folder: Path, rows: int) -> list[Path]:
    """A run that learns and grows longer. Every group has its own prompt and is split over all ranks."""
    rng = random.Random(0)
    paths = [folder / (f"run.rank{rank}.jsonl" if rank else "run.jsonl") for rank in range(RANKS)]
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for row in range(rows):
            problem, progress, rank = row // GROUP, row / rows, row % RANKS
            right = rng.random() < 0.3 + 0.6 * progress**0.5
            working = "Let me work this out. " * int(rng.lognormvariate(2.6 + progress, 0.5))
            step = problem // GROUPS_A_STEP
            record = {
                "log_version": LOG_VERSION,
                "time": 1.7e9 + 30 * step,
                "rank": rank,
                "reward": "sum",
                "step": step,
                "prompt": [{"role": "user", "content": f"What is {problem} + 1?"}],
                "completion": [{"role": "assistant", "content": f"{working}It is {problem + right}."}],
                "reference": problem + 1,
                "group": None,
                "info": {"step": step},
            }
            files[rank].write(json_line(record | simulated_score(rng, right, len(working)).to_dict()))
    return paths


def measure(*arguments: object) -> tuple[float, float]:
    """CPU seconds and peak resident megabytes of one Python process."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="write the log and the page here, and leave them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for rows in (options.rows // 10, options.rows):
            paths = write_log(folder, rows)
            seconds, peak = measure("-m", "rl_rewards", "report", *paths, "--html", folder / "report.html")
            parse_seconds, _ = measure("-c", PARSE_ONLY, *paths)
            figures = {
                "rows": rows,
                "log_mb": round(sum(path.stat().st_size for path in paths) / 1e6),
                "peak_mb": round(peak),
                "cpu_seconds": round(seconds, 1),
                "times_json_loads": round(seconds / parse_seconds, 1),
            }
            print(json.dumps(figures))


if __name__ == "__main__":
    main()
