"""Peak memory and time of `rl-rewards score` as its input grows: python -m benchmarks.score_command"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = (100_000, 1_000_000)
CONFIGS = {"Verifier": "type: verifier", "Normalize(Verifier)": "{type: normalize, reward: {type: verifier}}"}


def measure(folder: Path, config: str, rows: int) -> tuple[float, float]:
    """Peak megabytes and CPU seconds. Each prompt has eight different replies, so no cache hides growth."""
    source = folder / f"{rows}.jsonl"
    with source.open("w") as file:
        for n in range(rows):
            row = {
                "prompt": f"What is {n // 8} + 1?",
                "completion": f"It is \\boxed{{{n // 8 + n % 8}}}.",
                "answer": n // 8 + 1,
            }
            print(json.dumps(row), file=file)
    (folder / "reward.yaml").write_text(config)
    command = [
        sys.executable,
        "-m",
        "rl_rewards",
        "score",
        folder / "reward.yaml",
        source,
        "-o",
        folder / f"{rows}.out",
    ]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise SystemExit("scoring failed")
    return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main() -> None:
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            small, large = results = [measure(Path(folder), config, rows) for rows in SIZES]
        for rows, (megabytes, seconds) in zip(SIZES, results, strict=True):
            print(f"{name}, {rows:>9,} rows: {megabytes:.1f} MB, {seconds:.1f} s")
        print(
            f"Ten times the rows: {large[0] / small[0]:.2f}x the memory, {large[1] / small[1]:.1f}x the time"
        )


if __name__ == "__main__":
    main()
