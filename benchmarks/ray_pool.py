"""Two one-core replicas against one, on a local Ray: python -m benchmarks.ray_pool"""

import time
from statistics import median

from rl_rewards import RayPool, Sample, as_reward

GROUPS, GROUP_SIZE, REPEATS = 32, 8, 5


@as_reward
def busy(sample: Sample) -> float:
    """About 10 ms of pure Python, as a checker that runs code would take."""
    return sum(n * n % 7 for n in range(150_000)) + int(str(sample.completion))


def seconds_with(replicas: int) -> float:
    times = []
    with RayPool(busy, replicas, cpus=1) as pool:
        for repeat in range(REPEATS):
            batch = [Sample(f"{repeat} {n // GROUP_SIZE}", str(n)) for n in range(GROUPS * GROUP_SIZE)]
            started = time.perf_counter()
            scores = pool.score(batch)
            times.append(time.perf_counter() - started)
            assert [s.value - scores[0].value for s in scores] == list(range(len(batch)))
    return median(times)


def main() -> None:
    one, two = seconds_with(1), seconds_with(2)
    print(f"{GROUPS * GROUP_SIZE} samples: one replica {one:.2f} s, two {two:.2f} s, {one / two:.2f}x")


if __name__ == "__main__":
    main()
