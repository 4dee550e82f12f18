"""Measure the peak memory and CPU time of `rl-rewards report`, beside a bare `json.loads` of each line.

It runs on a tenth of the rows and then on all of them, to show whether memory grows with the log.

python -m benchmarks.report [--rows 1000000] [--keep FOLDER]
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

RANKS = 4
GROUP_SIZE = 8
GROUPS_PER_STEP = 64
PARSE_ONLY = "import fileinput, json\nfor line in fileinput.input(encoding='utf-8'): json.loads(line)"


def simulated_score(rng: random.Random, right: bool, length: int) -> Score:
    if rng.random() < 0.002:
        failure = Score.failed(f"helpful: HTTP 503 after {rng.randint(2, 9)} tries")
        return Score(None, "masked", failure.reason, {"failure": failure})
    correct = Score(float(right), reason="matches" if right else "does not match")
    helpfulness = rng.gauss(length / 400, 1)
    total = float(right) + 0.1 * helpfulness
    return Score.of(total, "sum", {"correct": correct, "helpful": Score(helpfulness)})


def write_log(folder: Path, rows: int) -> list[Path]:
    """Write the log of a run whose replies get better and longer, and return its files.

    Every group has its own prompt, and is split over all ranks.
    """
    rng = random.Random(0)
    paths = [folder / "run.jsonl", *(folder / f"run.rank{rank}.jsonl" for rank in range(1, RANKS))]
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for row in range(rows):
            problem = row // GROUP_SIZE
            step = problem // GROUPS_PER_STEP
            rank = row % RANKS
            progress = row / rows
            right = rng.random() < 0.3 + 0.6 * progress**0.5
            working = "Let me work this out. " * int(rng.lognormvariate(2.6 + progress, 0.5))
            answer = problem + 1 if right else problem
            record = {
                "log_version": LOG_VERSION,
                "time": 1.7e9 + 30 * step,
                "rank": rank,
                "reward": "sum",
                "step": step,
                "prompt": [{"role": "user", "content": f"What is {problem} + 1?"}],
                "completion": [{"role": "assistant", "content": f"{working}It is {answer}."}],
                "reference": problem + 1,
                "group": None,
                "info": {"step": step},
            }
            files[rank].write(json_line(record | simulated_score(rng, right, len(working)).to_dict()))
    return paths


def measure(*arguments: object) -> tuple[float, float]:
    """Run Python with these arguments, and return its CPU seconds and peak resident megabytes."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    units_per_megabyte = 1e6 if sys.platform == "darwin" else 1e3  # macOS counts bytes, and Linux kilobytes.
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / units_per_megabyte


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
