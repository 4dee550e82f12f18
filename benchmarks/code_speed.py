"""`Code` against human-eval, and against a fresh sandboxed interpreter for each test.

    pip install human-eval
    python -m benchmarks.code_speed ROWS.jsonl [--sandbox landlock]

Each row has `prompt`, `completion`, `tests` and `correct`. Only the correct programs are timed.
"""

import argparse
import gc
import json
import multiprocessing
import resource
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

from human_eval.execution import check_correctness

from rl_rewards import Code, Sample
from rl_rewards.rewards.code.isolation import bubblewrap_command, interpreter
from rl_rewards.rewards.code.problem import ProblemCache

# A harness returns whether each sample passed its tests.
Harness = Callable[[list[Sample]], list[bool]]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=Path)
    parser.add_argument("--sandbox", default="bubblewrap")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    def code_reward(samples: list[Sample]) -> list[bool]:
        with Code(sandbox=options.sandbox, workers=1) as reward:  # Starting the reward is timed too.
            return [score.value == 1 for score in reward.score(samples)]

    correct = read_correct_samples(options.rows)
    with_dict_tests = [sample for sample in correct if isinstance(sample.reference, dict)]
    humaneval = [sample for sample in with_dict_tests if "entry_point" in sample.reference]
    mbpp = [sample for sample in with_dict_tests if "test_list" in sample.reference]
    stdio = [sample for sample in correct if isinstance(sample.reference, list)]
    workloads = {
        "HumanEval": (humaneval, human_eval),
        "MBPP": (mbpp, human_eval),
        "Standard input": (stdio, fresh_interpreters),
    }
    print("Samples per CPU-second, children included")
    for name, (samples, peer) in workloads.items():
        if not samples:
            continue
        peer_rate = measure_rate(peer, samples)
        # The rows are repeated, as they are in a training run, so that starting does not dominate.
        # Each copy has its own prompt, since equal programs for one problem would run only once.
        copies = range(500 // len(samples) + 1)
        repeated = [replace(sample, prompt=sample.question + "\n" * n) for n in copies for sample in samples]
        rate = median(measure_rate(code_reward, repeated) for _ in range(options.repeats))
        rates = f"{peer.__name__} {peer_rate:.1f}, Code {rate:.1f}, {rate / peer_rate:.1f}x"
        print(f"{name}, {len(samples)} rows: {rates}")

    if mbpp:
        rate_before = measure_rate(code_reward, mbpp)
        held = b"x" * (1 << 30)
        rate_after = measure_rate(code_reward, mbpp)
        print(f"MBPP, without and with {len(held) >> 30} GB held: {rate_before:.1f}, {rate_after:.1f}")


def read_correct_samples(path: Path) -> list[Sample]:
    """Return the rows that are labelled correct. `info` holds each extracted program, for the peers."""
    samples, seen = [], set()
    for line in path.read_text().splitlines():
        row = json.loads(line)
        if not row["correct"]:
            continue
        sample = Sample(row["prompt"], row["completion"], row["tests"])
        problem = ProblemCache().get(sample)
        assert problem
        info = {"program": problem.find_program(sample)}
        if (row["prompt"], info["program"]) in seen:
            continue
        seen.add((row["prompt"], info["program"]))
        samples.append(Sample(sample.prompt, sample.completion, sample.reference, info=info))
    return samples


def measure_rate(harness: Harness, samples: list[Sample]) -> float:
    """Return the samples that the harness tests in one CPU-second."""
    start = cpu_seconds()
    passed = harness(samples)
    spent = cpu_seconds() - start
    assert sum(passed) >= 0.9 * len(samples), f"only {sum(passed)} of {len(samples)} passed"
    return len(samples) / spent


def cpu_seconds() -> float:
    """Return the CPU time of this process and of its children that have ended."""
    gc.collect()
    multiprocessing.active_children()  # This reaps the children that have ended.
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def human_eval(samples: list[Sample]) -> list[bool]:
    passed = []
    for sample in samples:
        tests = sample.reference
        if "test_list" in tests:  # human-eval needs MBPP's asserts in HumanEval's form.
            lines = (tests["test_setup_code"], *tests["test_list"], "def check(_): pass")
            tests = {"test": "\n".join(lines), "entry_point": "None"}
        problem = {"task_id": "", "prompt": "from typing import *\n", **tests}
        passed.append(check_correctness(problem, sample.info["program"], timeout=60)["passed"])
    return passed


def fresh_interpreters(samples: list[Sample]) -> list[bool]:
    passed = []
    for sample in samples:
        outcomes = []
        for test in sample.reference:
            command = [*bubblewrap_command("/scratch"), interpreter(), "-I", "-c", sample.info["program"]]
            printed = subprocess.run(command, input=test["input"], capture_output=True, text=True).stdout
            outcomes.append(printed.split() in [output.split() for output in test["output"]])
        passed.append(all(outcomes))
    return passed


if __name__ == "__main__":
    main()
