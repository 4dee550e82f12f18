"""How well `Pairwise` recovers true quality from a noisy simulated judge that likes the first position.

python -m benchmarks.pairwise [--groups 300]
"""

import argparse
import math
import random
from collections.abc import Sequence
from statistics import correlation, fmean

from rl_rewards import Pairwise, Reward, Sample


class Simulated(Reward):
    """Its log-odds are the gap in quality, plus 1 for coming first, plus unit normal noise."""

    scope = "sample"

    def __init__(self) -> None:
        self.calls, self.random = 0, random.Random(0)

    async def evaluate(self, samples: Sequence[Sample]) -> list[float]:
        self.calls += len(samples)
        gaps = (float(a.completion) - float(b.completion) for a, b in (s.info["pair"] for s in samples))
        return [1 / (1 + math.exp(-gap - 1 - self.random.gauss(0, 1))) for gap in gaps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=300)
    groups, draw = parser.parse_args().groups, random.Random(1)
    for size, max_calls in ((8, None), (16, 32), (16, None), (16, 240)):
        judge, found = Simulated(), []
        reward = Pairwise(judge, max_calls=max_calls)
        for _ in range(groups):
            quality = [draw.gauss(0, 1) for _ in range(size)]
            scores = reward.score([Sample("q", str(value)) for value in quality])
            found.append(correlation(quality, [score.value or 0 for score in scores]))
        print(f"{size} replies, {judge.calls / groups:.0f} calls: correlation {fmean(found):.3f}")


if __name__ == "__main__":
    main()
