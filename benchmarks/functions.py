"""A CPU-bound function in one worker process and in two: python -m benchmarks.functions"""

import time

from rl_rewards import Sample, as_reward

SAMPLES = [Sample(f"question {n // 8}", str(n)) for n in range(128)]


def busy(sample: Sample) -> int:
    return sum(n * n for n in range(300_000 + int(sample.completion))) % 2


def seconds(processes: int) -> float:
    with as_reward(busy, processes=processes) as reward:
        timings = []
        for _ in range(3):
            started = time.perf_counter()
            reward.score(SAMPLES)
            timings.append(time.perf_counter() - started)
    return min(timings)


if __name__ == "__main__":
    thread, one, two = map(seconds, (0, 1, 2))
    print(f"On a thread {thread:.2f} s, one process {one:.2f} s, two {two:.2f} s: {one / two:.2f}x")
