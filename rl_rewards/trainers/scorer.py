"""Scoring for callers that each bring a few samples at the same time: the server, verl and OpenRLHF."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rl_rewards.core.call import Call, failure_causes, score_batch, start_for
from rl_rewards.core.columns import Missing
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node, started_tree
from rl_rewards.runtime.batcher import MAX_BATCH, Batchers, Deliver
from rl_rewards.runtime.loop import in_thread, run_async
from rl_rewards.runtime.process import PerProcess


class Scorer:
    """Merges concurrent requests to a started reward, as far as its scopes allow. Use it from one loop."""

    def __init__(
        self, root: Node, max_batch: int = MAX_BATCH, on_batch: Callable[[int], None] = lambda size: None
    ) -> None:
        self.root, self._on_batch = root, on_batch
        # If the whole tree can be merged, that is done here, so a batch crosses to the shared loop only once.
        self._whole_requests = Batchers(failure_causes, max_batch)
        # Otherwise each request runs apart, and is merged at the rewards inside that allow it.
        self._inside = Batchers(failure_causes, max_batch, on_batch=on_batch)
        self._merges_inside = any(node.can_merge for node in root.walk())
        self._running_apart = 0

    @property
    def unfinished(self) -> int:
        """The number of samples that are waiting or being scored."""
        return self._whole_requests.unfinished + self._running_apart

    def submit(
        self, samples: Sequence[Sample], missing: Missing, is_retry: bool = False
    ) -> asyncio.Future[list[Score]]:
        if self.root.can_merge or not samples:
            call = Call(missing, is_retry=is_retry)
            return self._whole_requests.submit(call, partial(self._score_merged, call), samples)
        self._running_apart += len(samples)
        return asyncio.create_task(
            self._score_apart(Call(missing, is_retry=is_retry, batchers=self._inside), samples)
        )

    async def _score_merged(
        self, call: Call, samples: Sequence[Sample], deliver: Deliver[Score]
    ) -> list[Score]:
        self._on_batch(len(samples))
        return await run_async(score_batch(self.root.reward, samples, call))

    async def _score_apart(self, call: Call, samples: Sequence[Sample]) -> list[Score]:
        try:
            if not self._merges_inside:
                self._on_batch(len(samples))
            return await run_async(score_batch(self.root.reward, samples, call))
        finally:
            self._running_apart -= len(samples)


class SharedScorer:
    """One `Scorer` for all of a process's threads. It starts the reward, and can be pickled after use.

    `check_tree` refuses what the trainer cannot run. It is asked again after the start, because a
    `setup` may add rewards to the tree.
    """

    def __init__(self, reward: Reward, check_tree: Callable[[Node], None]) -> None:
        self._reward, self._check_tree = reward, check_tree
        self._starting = PerProcess(asyncio.Lock)
        self._scorer: Scorer | None = None

    async def score(self, samples: Sequence[Sample], missing: Missing) -> list[Score]:
        """Await this on the shared loop."""
        scorer = self._scorer
        # The reward has another tree after it was closed, and in a forked child.
        if scorer is None or scorer.root is not started_tree(self._reward):
            scorer = await self._start(samples, missing)
        return await scorer.submit(samples, missing)

    async def _start(self, samples: Sequence[Sample], missing: Missing) -> Scorer:
        async with self._starting.value:
            root = started_tree(self._reward) or await in_thread(start_for, self._reward, samples, missing)
            if self._scorer is None or self._scorer.root is not root:
                self._check_tree(root)
                self._scorer = Scorer(root)
            return self._scorer

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedScorer, (self._reward, self._check_tree)
