"""Small rewards for tests. They live in a module of their own so that other processes can import them."""

import asyncio
import os
import time
from pathlib import Path

from rl_rewards import Reward, Sample, Score, as_reward
from rl_rewards.rewards.combine.base import Wrapper
from rl_rewards.trainers import verl_compute_score


@as_reward
def characters(sample):
    return len(sample.text)


@as_reward
def checksum(sample):
    """Differs between nearly any two completions of a random model."""
    return sum(map(ord, sample.text)) % 97


@as_reward
async def number(sample):
    """The completion is the score: "skip" is skipped, and other text fails."""
    return None if sample.completion == "skip" else float(sample.completion)


class Slow(Reward):
    """Scores with `function` after a pause, and keeps the samples it was given."""

    scope = "sample"

    def __init__(self, function, seconds=0.0):
        self.function, self.seconds, self.seen = function, seconds, []

    async def evaluate(self, samples):
        self.seen += samples
        await asyncio.sleep(self.seconds)
        return [self.function(sample) for sample in samples]


class Traced(Reward):
    """Scores a number, gives its process as the reason, and lists the processes that started it."""

    scope = "sample"

    def __init__(self, folder, seconds=0.0):
        self.folder, self.seconds = Path(folder), seconds

    def setup(self):
        (self.folder / f"started-{os.getpid()}").touch()

    async def evaluate(self, samples):
        (self.folder / f"busy-{os.getpid()}").touch()
        if any(sample.completion == "crash" for sample in samples):
            os._exit(1)
        if any(sample.completion == "hang" for sample in samples):
            time.sleep(3600)
        await asyncio.sleep(self.seconds * len(samples))
        while (self.folder / "hold").exists():
            await asyncio.sleep(0.05)
        return [Score(float(sample.completion), reason=str(os.getpid())) for sample in samples]


class Resource(Reward):
    def __init__(self, events, broken=False):
        self.events, self.broken = events, broken

    def setup(self):
        if self.broken:
            raise OSError("no such model")
        self.events.append("setup")

    def teardown(self):
        self.events.append("teardown")

    async def evaluate(self, samples):
        return [1.0] * len(samples)


class Best(Reward):
    """A user's combination, which declares nothing but its scope."""

    scope = "sample"

    def __init__(self, parts):
        self.parts = parts

    async def evaluate(self, samples):
        rows = zip(*await asyncio.gather(*(part.ascore(samples) for part in self.parts)), strict=True)
        return [max(row, key=lambda score: score.value) for row in rows]


class Rank(Reward):
    """How many of its group a sample beats. It keeps the completions of each group that it was given."""

    scope = "group"

    def __init__(self, by):
        self.by, self.groups = by, []

    async def evaluate(self, samples):
        self.groups.append([sample.completion for sample in samples])
        numbers = [score.value for score in await self.by.ascore(samples)]
        return [sum(other < number for other in numbers) for number in numbers]


def samples(*completions, prompt="question", **fields):
    return [Sample(prompt, completion, **fields) for completion in completions]


def values(reward, batch):
    return [score.value for score in reward.score(batch)]


def under_verl(reward, **options):
    """The `compute_score` for a policy whose template opens nothing. The reward itself is not changed."""
    return verl_compute_score(Wrapper(reward, prefill=""), **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition was never met"
        time.sleep(0.02)
    return result
