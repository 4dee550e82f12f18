"""How well `Pairwise` recovers true quality from a noisy simulated judge that likes the first position.

python -m benchmarks.pairwise [--groups 300]
"""

import argparse
import math
import random
from collections.abc import Sequence
from statistics import correlation, fmean

from rl_rewards import Pairwise, Reward, Sample


class SimulatedJudge(Reward):
    """A judge whose log-odds are the gap in quality, plus 1 for coming first, plus unit normal noise."""

    scope = "sample"

    def __init__(self) -> None:
        self.calls = 0
        self.random = random.Random(0)

    async def evaluate(self, samples: Sequence[Sample]) -> list[float]:
        self.calls += len(samples)
        chances = []
        for sample in samples:
            first, second = sample.info["pair"]
            log_odds = float(first.completion) - float(second.completion) + 1 + self.random.gauss(0, 1)
            chances.append(1 / (1 + math.exp(-log_odds)))
        return chances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=300)
    groups = parser.parse_args().groups
    generator = random.Random(1)
    for size, max_calls in ((8, None), (16, 32), (16, None), (16, 240)):
        judge = SimulatedJudge()
        correlations = []
        reward = Pairwise(judge, max_calls=max_calls)
        for _ in range(groups):
            quality = [generator.gauss(0, 1) for _ in range(size)]
            scores = reward.score([Sample("q", str(value)) for value in quality])
            correlations.append(correlation(quality, [score.value or 0 for score in scores]))
        print(f"{size} replies, {judge.calls / groups:.0f} calls: correlation {fmean(correlations):.3f}")


if __name__ == "__main__":
    main()
