"""A CPU-bound function in one worker process and in two: python -m benchmarks.functions"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from rl_rewards import Sample, as_reward

SAMPLES = [Sample(f"question {n // 8}", str(n)) for n in range(64)]
REPEATS = 7


def busy(sample: Sample) -> int:
    return sum(n * n for n in range(300_000 + int(sample.completion))) % 2


def seconds(score: Callable[[list[Sample]], object]) -> float:
    started = time.perf_counter()
    score(SAMPLES)
    return time.perf_counter() - started


def main() -> None:
    with ExitStack() as opened:
        pools = [opened.enter_context(multiprocessing.Pool(count)) for count in (1, 2)]
        rewards = [opened.enter_context(as_reward(busy, processes=count)) for count in (1, 2)]
        ways = [*(reward.score for reward in rewards), *(partial(p.map, busy, chunksize=1) for p in pools)]
        rounds = [
            list(map(seconds, ways)) for _ in range(REPEATS)
        ]  # in turns, since a machine's speed drifts
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for name, (one, two) in (("as_reward", medians[:2]), ("multiprocessing.Pool", medians[2:])):
        print(f"{name}: one process {one:.2f} s, two {two:.2f} s, {one / two:.2f}x")


if __name__ == "__main__":
    main()
