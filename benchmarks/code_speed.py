"""`Code` against human-eval, and against a fresh sandboxed interpreter for each test.

    pip install human-eval
    python -m benchmarks.code_speed ROWS.jsonl [--sandbox landlock]

Each row has `prompt`, `completion`, `tests` and `correct`. Only the right ones are timed.
"""

import argparse
import gc
import json
import multiprocessing
import resource
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from human_eval.execution import check_correctness

from rl_rewards import Code, Sample
from rl_rewards.rewards.code.exercise import Exercises
from rl_rewards.rewards.code.sandbox import bubblewrap_command, interpreter

Contender = Callable[[list[Sample]], list[bool]]


def cpu_seconds() -> float:
    """Children count once they have ended."""
    gc.collect()
    multiprocessing.active_children()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def rate(contender: Contender, samples: list[Sample]) -> float:
    before = cpu_seconds()
    passed = contender(samples)
    spent = cpu_seconds() - before
    assert sum(passed) >= 0.9 * len(samples), f"only {sum(passed)} of {len(samples)} passed"
    return len(samples) / spent


def program(sample: Sample) -> str:
    exercise = Exercises().of(sample)
    assert exercise
    return exercise.program_in(sample)


def human_eval(samples: list[Sample]) -> list[bool]:
    def passes(sample: Sample) -> bool:
        tests = sample.reference
        if "test_list" in tests:
            lines = (tests["test_setup_code"], *tests["test_list"], "def check(_): pass")
            tests = {"test": "\n".join(lines), "entry_point": "None"}
        problem = {"task_id": "", "prompt": "from typing import *\n", **tests}
        return check_correctness(problem, sample.info["program"], timeout=60)["passed"]

    return list(map(passes, samples))


def fresh_interpreters(samples: list[Sample]) -> list[bool]:
    def passes(sample: Sample, test: dict) -> bool:
        command = [*bubblewrap_command("/scratch"), interpreter(), "-I", "-c", sample.info["program"]]
        printed = subprocess.run(command, input=test["input"], capture_output=True, text=True).stdout
        return printed.split() in [output.split() for output in test["output"]]

    return [all([passes(sample, test) for test in sample.reference]) for sample in samples]  # noqa: C419


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=Path)
    parser.add_argument("--sandbox", default="bubblewrap")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    def ours(samples: list[Sample]) -> list[bool]:
        with Code(sandbox=options.sandbox, workers=1) as reward:  # starting it is timed too
            return [score.value == 1 for score in reward.score(samples)]

    rows = [row for line in options.rows.read_text().splitlines() if (row := json.loads(line))["correct"]]
    right = [Sample(row["prompt"], row["completion"], row["tests"]) for row in rows]
    right = [Sample(s.prompt, s.completion, s.reference, info={"program": program(s)}) for s in right]
    keyed = [sample for sample in right if isinstance(sample.reference, dict)]
    workloads = {
        "HumanEval": ([s for s in keyed if "entry_point" in s.reference], human_eval),
        "MBPP": ([s for s in keyed if "test_list" in s.reference], human_eval),
        "Standard input": ([s for s in right if isinstance(s.reference, list)], fresh_interpreters),
    }
    print("Samples per CPU-second, children included")
    for name, (samples, peer) in workloads.items():
        if not samples:
            continue
        theirs = rate(peer, samples)
        # Several passes, as over a run's steps, so that starting does not dominate.
        own = median(rate(ours, samples * (500 // len(samples) + 1)) for _ in range(options.repeats))
        print(
            f"{name}, {len(samples)} rows: {peer.__name__} {theirs:.1f}, Code {own:.1f}, {own / theirs:.1f}x"
        )

    if not (samples := workloads["MBPP"][0]):
        return
    small = rate(ours, samples)
    ballast = b"x" * (1 << 30)
    print(f"MBPP, without and with {len(ballast) >> 30} GB held: {small:.1f}, {rate(ours, samples):.1f}")


if __name__ == "__main__":
    main()
