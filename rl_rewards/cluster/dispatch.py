"""Sharing one batch among replicas that may be slow or die."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rl_rewards.cluster.replicas import PoolActors, ReplicaLost
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.runtime.groups import split_groups

logger = logging.getLogger(__name__)

_CHUNKS_A_REPLICA = 4  # more would balance better, but leave a model smaller batches
_MOST_CRASHES = 3
_PAUSE_SECONDS = 0.5


class _Chunk(NamedTuple):
    positions: list[int]
    crashes: int = 0


class Dispatch:
    """A prompt queues at its home replica, where its prefix may be cached. Idle replicas help busy ones."""

    def __init__(self, replicas: PoolActors, samples: Sequence[Sample], whole: bool) -> None:
        self._replicas, self._samples, self._whole = replicas, samples, whole
        self._scores: dict[int, Score] = {}
        self._queues: list[deque[_Chunk]] = [deque() for _ in range(replicas.count)]
        self._requeued = asyncio.Event()
        size = len(samples) / (replicas.count * _CHUNKS_A_REPLICA)
        prompts = [digest(sample.prompt) for sample in samples]
        for group in [list(range(len(samples)))] if whole else split_groups(prompts):
            queue = self._queues[int(prompts[group[0]], 16) % replicas.count]
            if not queue or len(queue[-1].positions) >= size:
                queue.append(_Chunk([]))
            queue[-1].positions.extend(group)

    async def run(self, timeout: float) -> list[Score]:
        workers = [asyncio.ensure_future(self._work(index)) for index in range(self._replicas.count)]
        try:
            while len(self._scores) < len(self._samples):
                scored = len(self._scores)
                ended, _ = await asyncio.wait(workers, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                for worker in ended:
                    worker.result()  # a fatal error in a replica ends the call
                if len(self._scores) == scored:
                    break
        finally:
            for worker in workers:
                worker.cancel()
        stalled = Score.failed(f"no replica of the Ray pool finished any work in {timeout:g} s")
        return [self._scores.get(position, stalled) for position in range(len(self._samples))]

    async def _work(self, index: int) -> None:
        own = self._queues[index]
        chunk = own.popleft() if own and self._replicas.is_up(index) else None
        await asyncio.sleep(0)  # every replica takes from its own queue before any steals
        while len(self._scores) < len(self._samples):
            try:
                if not chunk:
                    await self._replicas.bring_up(index)
                    chunk = own.popleft() if own else self._steal()
                if chunk:
                    scores = await self._replicas.score(index, [self._samples[i] for i in chunk.positions])
                    self._scores.update(zip(chunk.positions, scores, strict=True))
                else:
                    self._requeued.clear()
                    await self._requeued.wait()
            except ReplicaLost as error:
                logger.warning("Replica %d of the Ray pool was lost and will be replaced: %s", index, error)
                if chunk:
                    self._retry(index, chunk, error)
                await asyncio.sleep(_PAUSE_SECONDS)
            chunk = None

    def _steal(self) -> _Chunk | None:
        longest = max(self._queues, key=len)
        return longest.pop() if longest else None

    def _retry(self, index: int, chunk: _Chunk, error: ReplicaLost) -> None:
        """Queue it again. One that keeps meeting crashes may cause them, so halve it to find the sample."""
        positions, crashes = chunk.positions, chunk.crashes + 1
        if crashes < _MOST_CRASHES:
            self._queues[index].append(_Chunk(positions, crashes))
        elif not self._whole and (half := len(positions) // 2):
            self._queues[index] += [
                _Chunk(positions[:half], chunk.crashes),
                _Chunk(positions[half:], chunk.crashes),
            ]
        else:
            culprit = "call" if self._whole else "sample"
            failure = Score.failed(f"this {culprit} keeps crashing its replica: {error}")
            self._scores |= dict.fromkeys(positions, failure)
        self._requeued.set()
