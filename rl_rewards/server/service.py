"""Scoring a request's body, apart from HTTP."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from rl_rewards.core.columns import ColumnReader, check_tree_inputs
from rl_rewards.core.outcomes import failure_error
from rl_rewards.core.reward import Reward
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node, start
from rl_rewards.errors import RewardError
from rl_rewards.rewards.served import compared_here
from rl_rewards.runtime.loop import in_thread
from rl_rewards.server.bodies import Request, read_native, read_openrlhf
from rl_rewards.server.groups import GroupCollector, IncompleteGroup, name_consecutive_groups
from rl_rewards.server.limits import HttpError
from rl_rewards.server.metrics import Metrics
from rl_rewards.server.nemo_gym import read_verify, verify_reply
from rl_rewards.server.options import Options
from rl_rewards.server.retries import Retries
from rl_rewards.trainers.limits import (
    refuse_broken_groups,
    refuse_colocation,
    refuse_group_size,
    tree_for_adapter,
)
from rl_rewards.trainers.reader import RolloutReader
from rl_rewards.trainers.scorer import Scorer
from rl_rewards.trainers.scores import ScoreConverter

# OpenRLHF's tries are 1 s apart. Holding back the later failures spreads the tries over half a minute.
FAILURE_PAUSES = {2: 4.0, 3: 8.0, 4: 16.0}

# A body with more bytes or quotes than these takes milliseconds to read, so it is read off the loop.
_MANY_BYTES, _MANY_QUOTES = 1 << 17, 1000

_OPENRLHF, _NATIVE, _NEMO_GYM = "openrlhf", "native", "nemo_gym"


class Service:
    """Building the service checks the settings and reads the references. `start` loads the reward."""

    def __init__(self, reward: Reward, options: Options) -> None:
        self.reward, self._options = reward, options
        self.ready = asyncio.Event()
        self.metrics = Metrics(self._queue_depth, lambda: self._root)
        self._use_tree(tree_for_adapter(reward))
        self._converter = ScoreConverter(self._root, options.skipped, options.scores_from)
        self._reader = RolloutReader(
            self._root, options.references, options.tokenizer, options.reference_column, options.encoding
        )
        self._awaited_samples = 0  # This counts the samples whose client is waiting.
        self._collectors: dict[str, GroupCollector] = {}
        if options.group_size:
            for protocol in (_OPENRLHF, _NATIVE, _NEMO_GYM):
                score = partial(self._score, protocol)
                collector = GroupCollector(
                    options.group_size, options.group_timeout, self._root.columns, score
                )
                self._collectors[protocol] = collector

    async def start(self) -> None:
        self._use_tree(await in_thread(start, self.reward))  # A `setup` may have added to the tree.
        self.ready.set()

    def stop(self) -> None:
        """Note that no more requests will come."""
        for collector in self._collectors.values():
            collector.close()

    async def get_reward(self, body: bytearray) -> dict[str, Any]:
        request = await self._read(read_openrlhf, body)
        scores = await self._accept(_OPENRLHF, request)
        for score in scores:
            if isinstance(score.error, IncompleteGroup):
                raise score.error
        reply = self._converter.for_openrlhf(request.samples, scores)
        if scores and self._root.widest_scope == "group":
            reply["compares_samples"] = True  # A `RemoteReward` must not split its batch.
        return reply

    async def rewards(self, body: bytearray) -> dict[str, Any]:
        scores = await self._accept(_NATIVE, await self._read(read_native, body))
        reply: dict[str, Any] = {"scores": [score.to_dict() for score in scores]}
        reply["whole_batch"] = self._root.widest_scope != "sample" or bool(self._collectors)
        if compared := compared_here(self._root):
            reply["compares"] = compared
        if self._collectors:
            reply["group_size"] = self._options.group_size
        return reply

    async def verify(self, body: bytearray) -> dict[str, Any]:
        request = await self._read(partial(read_verify, self._columns), body)
        (score,) = await self._accept(_NEMO_GYM, request)
        if score.status == "failed":
            raise failure_error(self._root.name, request.samples, [score])
        return verify_reply(request, score, self._converter.value(score))

    def _use_tree(self, root: Node) -> None:
        refuse_colocation(root, "OpenRLHF")
        if self._options.group_size:
            refuse_group_size(root, self._options.group_size)
        self._root, self._columns = root, ColumnReader(root)
        self._scorer = Scorer(root, self._options.max_batch, self.metrics.batch_size.observe)
        self._retries = Retries(self._scorer)

    def _queue_depth(self) -> int:
        return self._scorer.unfinished + sum(collector.waiting for collector in self._collectors.values())

    async def _read(self, read_body: Callable[..., Request], body: bytearray) -> Request:
        def read() -> Request:
            try:
                request = read_body(body, self._reader, self._options)
            except Exception as error:
                # The traceback would hold all that was parsed until the garbage collector comes by.
                raise error.with_traceback(None) from None
            if request.missing.reference:  # This error must not wait for the reward to load, or for a group.
                check_tree_inputs(self._root, request.samples, request.missing)
            return request

        is_large = len(body) > _MANY_BYTES or body.count(b'"') > _MANY_QUOTES
        return await in_thread(read) if is_large else read()

    async def _accept(self, protocol: str, request: Request) -> list[Score]:
        count = len(request.samples)
        queued = self._awaited_samples
        if request.key not in self._retries:  # A retry's samples are already among the unfinished ones.
            queued = max(queued, self._scorer.unfinished)
        if queued + count > self._options.max_queue:
            raise HttpError(429, f"the queue is full, at --max-queue {self._options.max_queue} samples")

        self._awaited_samples += count
        try:
            await self.ready.wait()
            if self._collectors:
                return await self._collectors[protocol].scores(request)
            if self._root.widest_scope == "group":
                if protocol == _OPENRLHF:
                    request = request._replace(samples=name_consecutive_groups(request.samples))
                refuse_broken_groups(self._root, request.samples)
            return await self._score(protocol, request)
        finally:
            self._awaited_samples -= count

    async def _score(self, protocol: str, request: Request) -> list[Score]:
        """Return scores that the protocol can carry. If the client gets none, keep the work for a retry."""
        if request.key in self._retries:
            self.metrics.retries.inc()
        attempt = self._retries.start(request)
        try:
            scores = await asyncio.shield(attempt.work)
            self.metrics.count_scores(scores)
            if cut_off := sum(sample.truncated is True for sample in request.samples):
                self.metrics.truncated.inc(cut_off)
            if protocol == _OPENRLHF:
                self._converter.rewards(request.samples, scores)  # It raises if a sample has no number.
        except asyncio.CancelledError:
            self._retries.keep(attempt)
            raise
        except RewardError:
            if protocol == _OPENRLHF and attempt.may_recover:
                attempt = attempt._replace(failures=attempt.failures + 1)
            self._retries.keep(attempt)
            await asyncio.sleep(FAILURE_PAUSES.get(attempt.failures, 0))
            raise
        return scores
