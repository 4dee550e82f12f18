"""What the adapters for one sample at a time share."""

import os
from collections.abc import Sequence
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.trainers.batcher import Batcher


class SharedScorer:
    """Batches the calls of all threads. Await `score` on the shared loop. It pickles, also after use."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._batchers: dict[int, Batcher] = {}  # by process id, so that a forked child makes its own

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        if os.getpid() not in self._batchers:
            self._batchers[os.getpid()] = Batcher(self._reward)
        return await self._batchers[os.getpid()].submit(samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedScorer, (self._reward,)


def check_reward(reward: object) -> None:
    if not isinstance(reward, Reward):
        raise UsageError(f"expected a Reward, such as load('reward.yaml'), not {excerpt(reward, 80)}")
