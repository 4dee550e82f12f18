"""What a large batch of long replies costs a remote `Judge`, against a loopback server that answers at once.

python -m benchmarks.judge_batch [--samples 8192] [--characters 30000]
"""

import argparse
import asyncio
import math
import multiprocessing
import resource
import socket
import time
from collections.abc import Sequence

from benchmarks.http_client import NO, YES, serve
from rl_rewards import Judge, Reward, Sample, Score


class LoopMonitor(Reward):
    """Records the longest wait that another task on the shared loop has during a call."""

    def __init__(self, reward: Reward) -> None:
        self.reward = reward
        self.longest_gap = 0.0

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        scoring = asyncio.ensure_future(self.reward.ascore(samples))
        while not scoring.done():
            before = time.perf_counter()
            await asyncio.sleep(0.005)
            self.longest_gap = max(self.longest_gap, time.perf_counter() - before)
        return scoring.result()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8192)
    parser.add_argument("--characters", type=int, default=30_000)
    arguments = parser.parse_args()

    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=serve, args=(listener, 20), daemon=True).start()
    text = ("So a < b, and x[0] is 7. " * arguments.characters)[: arguments.characters]
    samples = [Sample(f"Question {n // 8}", f"{n} {text}\n", "7") for n in range(arguments.samples)]
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    with LoopMonitor(Judge("m", url, api_key_env="")) as reward:
        reward.score(samples[:8])
        megabytes_before = peak_megabytes()
        start = time.perf_counter()
        scores = reward.score(samples)
    assert all(math.isclose(score.value or 0, YES / (YES + NO)) for score in scores)
    print(f"{time.perf_counter() - start:.1f} s; the loop's longest gap {reward.longest_gap * 1000:.0f} ms")
    print(f"{peak_megabytes() - megabytes_before:.0f} MB beyond the samples")


if __name__ == "__main__":
    main()
