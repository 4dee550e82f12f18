"""Scoring a request's body, apart from HTTP."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Tree
from rl_rewards.errors import RewardError
from rl_rewards.runtime.loop import in_thread
from rl_rewards.server.bodies import read_native, read_openrlhf
from rl_rewards.server.metrics import Metrics
from rl_rewards.server.options import Options
from rl_rewards.server.retries import Attempt, Retries
from rl_rewards.trainers.limits import as_consecutive_groups, refuse_broken_groups, refuse_sleeping
from rl_rewards.trainers.numbers import Numbers
from rl_rewards.trainers.reader import RolloutReader
from rl_rewards.trainers.scorer import Scorer

# OpenRLHF's tries are 1 s apart. Holding back the later failures spreads them over half a minute.
FAILURE_PAUSES = {2: 4.0, 3: 8.0, 4: 16.0}

_LARGE_BODY = 1 << 20  # bytes; a larger one is read off the loop


class Refusal(Exception):
    """A request that is turned away with this status code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Service:
    """Building it checks the settings and reads the references. `start` loads the reward."""

    def __init__(self, reward: Reward, options: Options) -> None:
        tree = Tree(reward)
        refuse_sleeping(tree, "OpenRLHF")
        self.reward = reward
        self.ready = asyncio.Event()
        self.metrics = Metrics(lambda: self._scorer.unfinished)
        self._numbers = Numbers(tree, options.skipped, options.scores_from)
        self._reader = RolloutReader(
            reward, options.references, options.tokenizer, options.reference_column, options.encoding
        )
        self._scorer = Scorer(reward, None, options.max_batch, self.metrics.batch_size.observe)
        self._retries = Retries(self._scorer, options.max_queue)
        self._max_queue = options.max_queue
        self._awaited = 0  # samples whose client is waiting

    async def start(self) -> None:
        await in_thread(self.reward.start)
        self._scorer.look_again()
        self.ready.set()

    async def get_reward(self, body: bytes) -> dict[str, Any]:
        samples = await self._read(read_openrlhf, body)
        if self._scorer.tree.scope == "group":
            samples = as_consecutive_groups(samples)
        attempt = await self._score(b"openrlhf", body, samples)
        try:
            return self._numbers.for_openrlhf(samples, self._scores_of(attempt))
        except RewardError:
            if attempt.may_recover:
                attempt = attempt._replace(failures=attempt.failures + 1)
            self._retries.keep(attempt)
            await asyncio.sleep(FAILURE_PAUSES.get(attempt.failures, 0))
            raise

    async def rewards(self, body: bytes) -> dict[str, Any]:
        samples = await self._read(read_native, body)
        scores = self._scores_of(await self._score(b"native", body, samples))
        return {
            "scores": [score.to_dict() for score in scores],
            "whole_batch": self._scorer.tree.scope != "sample",
        }

    async def _read(self, read: Callable[[bytes, RolloutReader], list[Sample]], body: bytes) -> list[Sample]:
        if len(body) > _LARGE_BODY:
            return await in_thread(read, body, self._reader)
        return read(body, self._reader)

    async def _score(self, protocol: bytes, body: bytes, samples: Sequence[Sample]) -> Attempt:
        """A finished attempt. If the client leaves first, the work goes on and is kept for its retry."""
        if self._scorer.tree.scope == "group":
            refuse_broken_groups(self._scorer.tree, samples)
        key = protocol + hashlib.sha256(body).digest()
        is_retry = key in self._retries
        self._refuse_beyond_queue(len(samples), is_retry)
        attempt = None
        self._awaited += len(samples)
        try:
            await self.ready.wait()
            attempt = self._retries.start(key, samples)
            await asyncio.wait([attempt.work])  # unlike a plain await, it leaves the work running
        except asyncio.CancelledError:
            if attempt:
                self._retries.keep(attempt)
            raise
        finally:
            self._awaited -= len(samples)
        if is_retry:
            self.metrics.retries.inc()
        return attempt

    def _scores_of(self, attempt: Attempt) -> list[Score]:
        scores = attempt.work.result()
        self.metrics.count_scores(scores)
        return scores

    def _refuse_beyond_queue(self, count: int, is_retry: bool) -> None:
        if count > self._max_queue:
            raise Refusal(413, f"{count} samples in one request are over --max-queue {self._max_queue}")
        queued = self._awaited if is_retry else max(self._awaited, self._scorer.unfinished)
        if queued + count > self._max_queue:
            raise Refusal(429, f"the queue is full, at --max-queue {self._max_queue} samples")
