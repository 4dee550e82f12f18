"""`Code` against verl's `prime_code`, on batches shaped like training's.

    pip install --no-deps verl
    python -m benchmarks.code_training ROWS.jsonl

Each row has `prompt`, `completion`, and `tests` with an `input` and a list of outputs each. A group is 8
draws from a problem's programs, right and wrong, so some repeat. One sample in 20 never ends.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.code_speed import cpu_seconds
from rl_rewards import Code, Sample

GROUP_SIZE, ENDLESS_EVERY = 8, 20


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=Path)
    parser.add_argument("--groups", type=int, default=10)
    parser.add_argument("--timeout", type=int, default=2)
    options = parser.parse_args()
    samples = draw_batch(options.rows, options.groups)
    distinct = len({(sample.question, sample.completion) for sample in samples})
    print(f"{len(samples)} samples, {distinct} distinct. CPU-seconds, children included:")

    def code(partial: bool) -> list[Any]:
        with Code(timeout=options.timeout, partial=partial, workers=1) as reward:
            return [score.value for score in reward.score(samples)]

    prime_code = load_prime_code(options.timeout)

    def peer(continuous: bool) -> list[Any]:
        return [prime_code(sample, continuous) for sample in samples]

    seconds = {
        "prime_code, as verl calls it": measure(lambda: peer(continuous=True)),
        "prime_code, pass or fail": measure(lambda: peer(continuous=False)),
        "Code": measure(lambda: code(partial=False)),
        "Code(partial=True)": measure(lambda: code(partial=True)),
    }
    slowest = next(iter(seconds.values()))[0]
    for name, (spent, passed) in seconds.items():
        print(f"{name}: {spent:.1f} s, {slowest / spent:.1f}x; {passed} pass")


def draw_batch(path: Path, group_count: int) -> list[Sample]:
    rows_by_prompt = defaultdict(list)
    for row in map(json.loads, path.read_text().splitlines()):
        if isinstance(row["tests"], list):
            rows_by_prompt[row["prompt"]].append(row)
    chance, samples = Random(0), []
    for rows in chance.sample(list(rows_by_prompt.values()), group_count):
        for row in chance.choices(rows, k=GROUP_SIZE):
            is_endless = len(samples) % ENDLESS_EVERY == 0
            reply = "```python\nwhile True:\n    pass\n```" if is_endless else row["completion"]
            samples.append(Sample(row["prompt"], reply, row["tests"]))
    return samples


def load_prime_code(timeout: int) -> Callable[[Sample, bool], float]:
    """Import it without the rest of verl, which would slow its forks. Ours replaces its limits."""
    verl = find_spec("verl")
    assert verl and verl.origin, "pip install --no-deps verl"
    sys.path.append(str(Path(verl.origin).parent / "utils/reward_score"))
    module: Any = import_module("prime_code")
    check = module.apps_check_correctness
    module.apps_check_correctness = lambda **arguments: check(**arguments | {"timeout": timeout})

    def score(sample: Sample, continuous: bool) -> float:
        inputs, outputs = zip(*((test["input"], test["output"][0]) for test in sample.reference), strict=True)
        tests = {"inputs": list(inputs), "outputs": list(outputs)}
        try:
            return float(module.compute_score(sample.completion, tests, continuous)[0])
        except UnboundLocalError:  # Without `continuous`, this is how it reports a wrong program.
            return 0.0

    return score


def measure(run: Callable[[], list[Any]]) -> tuple[float, int]:
    """Return the CPU-seconds that it takes, and how many samples get full marks."""
    start = cpu_seconds()
    scores = run()
    return cpu_seconds() - start, scores.count(1)


if __name__ == "__main__":
    main()
