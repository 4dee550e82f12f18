"""Sharing one batch among replicas that may be slow, hang or die."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rl_rewards.core.call import Call
from rl_rewards.core.groups import digest, split_groups
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.rewards.ray_pool.replicas import PoolActors, ReplicaHung, ReplicaLost

logger = logging.getLogger(__name__)

_CHUNKS_A_REPLICA = 4  # More would balance better, but give a model smaller batches.
_MAX_CRASHES = 3
_MAX_HANGS_A_REPLICA = 3  # These hangs count only if no score came between them.
_PAUSE_SECONDS = 0.5


class _Chunk(NamedTuple):
    positions: list[int]
    crashes: int = 0
    has_hung: bool = False


class Dispatch:
    """A prompt queues at its home replica, where its prefix may be cached. Idle replicas help busy ones."""

    def __init__(
        self,
        replicas: PoolActors,
        samples: Sequence[Sample],
        call: Call,
        keep_call_whole: bool,
        timeout: float,
    ) -> None:
        self._replicas, self._samples, self._call, self._keeps_call_whole = (
            replicas,
            samples,
            call,
            keep_call_whole,
        )
        self._timeout, self._busy, self._hangs_in_a_row = timeout, 0, 0
        self._scores: dict[int, Score] = {}
        self._queues: list[deque[_Chunk]] = [deque() for _ in range(replicas.count)]
        self._requeued = asyncio.Event()
        size = len(samples) / (replicas.count * _CHUNKS_A_REPLICA)
        prompts = [digest(sample.prompt) for sample in samples]
        groups = [list(range(len(samples)))] if keep_call_whole else split_groups(prompts)
        for group in groups:
            queue = self._queues[int(prompts[group[0]], 16) % replicas.count]
            if not queue or len(queue[-1].positions) >= size:
                queue.append(_Chunk([]))
            queue[-1].positions.extend(group)

    async def run(self) -> list[Score]:
        workers = [asyncio.ensure_future(self._work(index)) for index in range(self._replicas.count)]
        try:
            while self._has_work_left:
                before = len(self._scores), self._hangs_in_a_row
                ended, _ = await asyncio.wait(
                    workers, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED
                )
                for worker in ended:
                    worker.result()  # A fatal error in a replica ends the call.
                # If a whole timeout passed with nothing running and no change, no replica will start.
                if not self._busy and (len(self._scores), self._hangs_in_a_row) == before:
                    await self._replicas.kill_unstarted()
                    break
        finally:
            for worker in workers:
                worker.cancel()
        stalled = Score.failed(f"no replica of the Ray pool finished any work in {self._timeout:g} s")
        return [self._scores.get(position, stalled) for position in range(len(self._samples))]

    @property
    def _has_work_left(self) -> bool:
        is_hopeless = self._hangs_in_a_row >= _MAX_HANGS_A_REPLICA * self._replicas.count
        return len(self._scores) < len(self._samples) and not is_hopeless

    async def _work(self, index: int) -> None:
        own = self._queues[index]
        chunk = own.popleft() if own and self._replicas.is_up(index) else None
        await asyncio.sleep(0)  # Every replica takes from its own queue before any steals.
        while self._has_work_left:
            try:
                if not chunk:
                    await self._replicas.bring_up(index)
                    chunk = own.popleft() if own else self._steal()
                if chunk:
                    await self._score(index, chunk.positions)
                else:
                    self._requeued.clear()
                    await self._requeued.wait()
            except ReplicaLost as error:
                logger.warning("Replica %d of the Ray pool was lost and will be replaced: %s", index, error)
                if chunk:
                    retry = self._after_hang if isinstance(error, ReplicaHung) else self._after_crash
                    retry(index, chunk, error)
                    self._requeued.set()
                await asyncio.sleep(_PAUSE_SECONDS)
            chunk = None

    async def _score(self, index: int, positions: list[int]) -> None:
        self._busy += 1
        try:
            scores = await self._replicas.score(
                index, [self._samples[i] for i in positions], self._call, self._timeout
            )
        finally:
            self._busy -= 1
        self._scores.update(zip(positions, scores, strict=True))
        self._hangs_in_a_row = 0

    def _steal(self) -> _Chunk | None:
        longest = max(self._queues, key=len)
        return longest.pop() if longest else None

    def _after_crash(self, index: int, chunk: _Chunk, error: ReplicaLost) -> None:
        """Queue the chunk again. If it keeps meeting crashes, halve it to find the sample at fault."""
        positions, crashes = chunk.positions, chunk.crashes + 1
        if crashes < _MAX_CRASHES:
            self._queues[index].append(chunk._replace(crashes=crashes))
        elif not self._keeps_call_whole and len(positions) > 1:
            half = len(positions) // 2
            self._queues[index] += [
                _Chunk(positions[:half], chunk.crashes),
                _Chunk(positions[half:], chunk.crashes),
            ]
        else:
            self._fail(chunk, f"keeps crashing its replica: {error}")

    def _after_hang(self, index: int, chunk: _Chunk, error: ReplicaLost) -> None:
        """Queue each sample alone. A try may cost a whole timeout, so the second try is the last."""
        self._hangs_in_a_row += 1
        if chunk.has_hung:
            self._fail(chunk, f"keeps hanging its replica: {error}; see `timeout`")
        else:
            pieces = (
                [chunk.positions] if self._keeps_call_whole else [[position] for position in chunk.positions]
            )
            self._queues[index] += [_Chunk(piece, has_hung=True) for piece in pieces]

    def _fail(self, chunk: _Chunk, problem: str) -> None:
        failure = Score.failed(f"this {'call' if self._keeps_call_whole else 'sample'} {problem}")
        self._scores |= dict.fromkeys(chunk.positions, failure)
