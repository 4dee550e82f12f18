"""Scoring for callers that each bring a few samples at the same time: the server, verl and OpenRLHF."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rl_rewards.core.outcomes import refuse_skipping_some
from rl_rewards.core.reward import Reward
from rl_rewards.core.running import Caller, Merger, failure_causes, run_alone
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Tree
from rl_rewards.runtime.batcher import MAX_BATCH, Batcher, Deliver
from rl_rewards.runtime.loop import run_async
from rl_rewards.runtime.process import PerProcess

_LOOK_AGAIN_SECONDS = 1.0


class Scorer:
    """Merges callers as far as the scopes allow. Use it from one event loop."""

    def __init__(
        self,
        reward: Reward,
        no_groups: str | None = None,
        max_batch: int = MAX_BATCH,
        on_batch: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._reward, self._on_batch = reward, on_batch
        self._merged = Batcher(partial(self._run, Caller(None, no_groups)), failure_causes, max_batch)
        # If the root cannot be shared, each call runs apart, and is merged at the children that can be.
        alone = Caller(Merger(no_groups, max_batch, on_batch=on_batch), no_groups)
        self._alone = Batcher(partial(self._run, alone), failure_causes, 1)
        self._retried = Batcher(partial(self._run, alone._replace(is_retry=True)), failure_causes, 1)
        self.look_again()

    @property
    def unfinished(self) -> int:
        return self._merged.unfinished + self._alone.unfinished + self._retried.unfinished

    def look_again(self) -> None:
        """Setting a reward up, or a server's first answer, can show that more may be merged."""
        self.tree, self._looked = Tree(self._reward), time.monotonic()
        self._merges_below = any(node.merges for node in self.tree)

    def submit(self, samples: Sequence[Sample], is_retry: bool = False) -> asyncio.Future[list[Score]]:
        if time.monotonic() - self._looked > _LOOK_AGAIN_SECONDS:
            self.look_again()
        batcher = self._merged if self.tree.merges else self._retried if is_retry else self._alone
        return batcher.submit(samples, partial(refuse_skipping_some, self.tree, samples))

    async def _run(self, caller: Caller, samples: Sequence[Sample], _: Deliver[Score]) -> list[Score]:
        if not (caller.merger and self._merges_below):
            self._on_batch(len(samples))
        return await run_async(run_alone(self.tree, samples, caller))


class SharedScorer:
    """One `Scorer` for all of a process's threads: await `score` on the shared loop. It pickles after use."""

    def __init__(self, reward: Reward, no_groups: str) -> None:
        self._arguments = reward, no_groups
        self._scorer = PerProcess(partial(Scorer, reward, no_groups))

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        return await self._scorer.value.submit(samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedScorer, self._arguments
