"""Scoring a request's body, apart from HTTP."""

import asyncio
import hashlib
from collections.abc import Sequence
from functools import partial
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
from rl_rewards.server.refusal import Refusal
from rl_rewards.server.retries import Retries
from rl_rewards.server.seats import Seats, UnfilledGroup
from rl_rewards.trainers.limits import (
    as_consecutive_groups,
    refuse_broken_groups,
    refuse_group_size,
    refuse_sleeping,
)
from rl_rewards.trainers.numbers import Numbers
from rl_rewards.trainers.reader import RolloutReader
from rl_rewards.trainers.scorer import Scorer

# OpenRLHF's tries are 1 s apart. Holding back the later failures spreads them over half a minute.
FAILURE_PAUSES = {2: 4.0, 3: 8.0, 4: 16.0}

# A body with more bytes or quotes than these takes milliseconds to read, so that is done off the loop.
_MANY_BYTES, _MANY_QUOTES = 1 << 17, 1000

_OPENRLHF, _NATIVE = "openrlhf", "native"
_READERS = {_OPENRLHF: read_openrlhf, _NATIVE: read_native}


class Service:
    """Building it checks the settings and reads the references. `start` loads the reward."""

    def __init__(self, reward: Reward, options: Options) -> None:
        tree = Tree(reward)
        refuse_sleeping(tree, "OpenRLHF")
        self.reward, self._options = reward, options
        self.ready = asyncio.Event()
        self.metrics = Metrics(
            lambda: self._scorer.unfinished + sum(s.held for s in self._seats.values()),
            lambda: Tree(reward).counters(),
        )
        self._numbers = Numbers(tree, options.skipped, options.scores_from)
        self._reader = RolloutReader(
            reward, options.references, options.tokenizer, options.reference_column, options.encoding
        )
        self._scorer = Scorer(reward, None, options.max_batch, self.metrics.batch_size.observe)
        self._retries = Retries(self._scorer)
        self._awaited = 0  # samples whose client is waiting
        self._seats: dict[str, Seats] = {}
        if size := options.group_size:
            refuse_group_size(tree, size)
            for protocol in (_OPENRLHF, _NATIVE):
                score = partial(self._score_group, protocol)
                self._seats[protocol] = Seats(size, options.group_timeout, tree.columns, score)

    async def start(self) -> None:
        await in_thread(self.reward.start)
        self._scorer.look_again()
        if size := self._options.group_size:  # setting up may have added to the tree
            refuse_group_size(self._scorer.tree, size)
        self.ready.set()

    def stop(self) -> None:
        """No more requests will come."""
        for seats in self._seats.values():
            seats.close()

    async def get_reward(self, body: bytearray) -> dict[str, Any]:
        key, samples = await self._read(_OPENRLHF, body)
        if self._scorer.tree.scope == "group" and not self._seats:
            samples = as_consecutive_groups(samples)
        scores = await self._accept(_OPENRLHF, key, samples)
        for score in scores:
            if isinstance(score.error, UnfilledGroup):
                raise score.error
        return self._numbers.for_openrlhf(samples, scores)

    async def rewards(self, body: bytearray) -> dict[str, Any]:
        scores = await self._accept(_NATIVE, *await self._read(_NATIVE, body))
        reply = {
            "scores": [score.to_dict() for score in scores],
            "whole_batch": self._scorer.tree.scope != "sample",
        }
        return reply | {"whole_batch": True, "group_size": self._options.group_size} if self._seats else reply

    async def _read(self, protocol: str, body: bytearray) -> tuple[bytes, list[Sample]]:
        """What a retry is known by, and the samples."""

        def read() -> tuple[bytes, list[Sample]]:
            try:
                samples = _READERS[protocol](body, self._reader, self._options)
            except Exception as error:
                # It would hold all that was parsed until the garbage collector comes by.
                raise error.with_traceback(None) from None
            return protocol.encode() + hashlib.sha256(body).digest(), samples

        is_large = len(body) > _MANY_BYTES or body.count(b'"') > _MANY_QUOTES
        return await in_thread(read) if is_large else read()

    async def _accept(self, protocol: str, key: bytes, samples: Sequence[Sample]) -> list[Score]:
        if self._scorer.tree.scope == "group" and not self._seats:
            refuse_broken_groups(self._scorer.tree, samples)
        self._refuse_beyond_queue(len(samples), key in self._retries)
        self._awaited += len(samples)
        try:
            await self.ready.wait()
            if self._seats:
                return await self._seats[protocol].scores(key, samples)
            return await self._score(protocol, key, samples)
        finally:
            self._awaited -= len(samples)

    async def _score_group(self, protocol: str, key: bytes, samples: list[Sample]) -> list[Score]:
        named = samples if samples[0].group is not None else as_consecutive_groups(samples)
        return await self._score(protocol, key, named)

    async def _score(self, protocol: str, key: bytes, samples: Sequence[Sample]) -> list[Score]:
        """Scores that the protocol can carry. If there are none, or the client leaves, the work is kept."""
        if key in self._retries:
            self.metrics.retries.inc()
        attempt = self._retries.start(key, samples)
        try:
            await asyncio.wait([attempt.work])  # unlike a plain await, it leaves the work running
        except asyncio.CancelledError:
            self._retries.keep(attempt)
            raise
        try:
            scores = attempt.work.result()
            self.metrics.count_scores(scores)
            if protocol == _OPENRLHF:
                self._numbers.rewards(samples, scores)
        except RewardError:
            if protocol == _OPENRLHF and attempt.may_recover:
                attempt = attempt._replace(failures=attempt.failures + 1)
            self._retries.keep(attempt)
            await asyncio.sleep(FAILURE_PAUSES.get(attempt.failures, 0))
            raise
        return scores

    def _refuse_beyond_queue(self, count: int, is_retry: bool) -> None:
        queued = self._awaited if is_retry else max(self._awaited, self._scorer.unfinished)
        if queued + count > self._options.max_queue:
            raise Refusal(429, f"the queue is full, at --max-queue {self._options.max_queue} samples")
