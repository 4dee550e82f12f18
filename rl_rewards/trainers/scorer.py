"""Scoring for callers that each bring a few samples at the same time: the server, verl and OpenRLHF."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rl_rewards.core.outcomes import refuse_skipping_some
from rl_rewards.core.reward import Reward
from rl_rewards.core.running import Caller, Merger, failure_causes, run_alone
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Tree
from rl_rewards.runtime.batcher import MAX_BATCH, Batcher
from rl_rewards.runtime.loop import run_async
from rl_rewards.runtime.process import PerProcess


class Scorer:
    """Merges callers as far as the scopes allow. Use it from one event loop."""

    def __init__(
        self,
        reward: Reward,
        no_groups: str | None = None,
        max_batch: int = MAX_BATCH,
        on_batch: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._tree, self._on_batch = Tree(reward), on_batch
        # Otherwise each call goes in alone, and is merged further down, at the rewards that allow it.
        merges_whole = self._tree.scope == "sample"
        self._caller = Caller(None if merges_whole else Merger(max_batch), no_groups)
        self._batcher = Batcher(self._run, failure_causes, max_batch if merges_whole else 1)

    @property
    def unfinished(self) -> int:
        return self._batcher.unfinished

    def submit(self, samples: Sequence[Sample]) -> asyncio.Future[list[Score]]:
        return self._batcher.submit(samples, partial(refuse_skipping_some, self._tree, samples))

    async def _run(self, samples: Sequence[Sample]) -> list[Score]:
        self._on_batch(len(samples))
        return await run_async(run_alone(Tree(self._tree.reward), samples, self._caller))


class SharedScorer:
    """One `Scorer` for all of a process's threads: await `score` on the shared loop. It pickles after use."""

    def __init__(self, reward: Reward, no_groups: str) -> None:
        self._arguments = reward, no_groups
        self._scorer = PerProcess(partial(Scorer, reward, no_groups))

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        return await self._scorer.value.submit(samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedScorer, self._arguments
