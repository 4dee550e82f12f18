"""Giving a retry the work that was already done for it. A retry is a request with the same body."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError
from rl_rewards.trainers.scorer import Scorer

KEEP_SECONDS = 900  # OpenRLHF's five tries of 180 s

Work = asyncio.Future[list[Score]]


class Attempt(NamedTuple):
    key: bytes
    size: int
    work: Work
    failures: int = 0  # how often this request has been answered with one

    @property
    def may_recover(self) -> bool:
        """Whether waiting could help. It cannot with a wrong request, or one that was only skipped."""
        error = self.work.exception()
        return not isinstance(error, UsageError) if error else bool(_unscored(self.work.result()))


class Retries:
    """Keeps the attempts that gave their client no reward, up to `capacity` samples. It is not a cache."""

    def __init__(self, scorer: Scorer, capacity: int) -> None:
        self._scorer, self._capacity = scorer, capacity
        self._running: dict[bytes, Work] = {}
        self._kept: OrderedDict[bytes, tuple[float, Attempt]] = OrderedDict()  # oldest first
        self._kept_samples = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._kept or key in self._running

    def start(self, key: bytes, samples: Sequence[Sample]) -> Attempt:
        earlier = self._take(key)
        if earlier and not earlier.work.done():
            return earlier
        work = self._running.get(key)
        if work is None or work.done():
            work = self._remaining_work(samples, earlier)
            work.add_done_callback(lambda done: self._finished(key, done))
            # Equal requests that are both waiting may be two samples of a group, and a log must see both.
            if not self._scorer.tree.records:
                self._running[key] = work
        return Attempt(key, len(samples), work, earlier.failures if earlier else 0)

    def keep(self, attempt: Attempt) -> None:
        self._take(attempt.key)
        now = time.monotonic()
        self._kept[attempt.key] = now, attempt
        self._kept_samples += attempt.size
        while self._kept:
            key, (since, _) = next(iter(self._kept.items()))
            if self._kept_samples <= self._capacity and now - since < KEEP_SECONDS:
                break
            self._take(key)

    def _take(self, key: bytes) -> Attempt | None:
        if key not in self._kept:
            return None
        since, attempt = self._kept.pop(key)
        self._kept_samples -= attempt.size
        return attempt if time.monotonic() - since < KEEP_SECONDS else None

    def _remaining_work(self, samples: Sequence[Sample], earlier: Attempt | None) -> Work:
        if earlier is None or earlier.work.exception():
            return self._scorer.submit(samples)
        scores = earlier.work.result()
        again = _unscored(scores)
        if again and self._scorer.tree.scope != "sample":
            return self._scorer.submit(samples)
        return asyncio.create_task(_mend(scores, again, self._scorer.submit([samples[i] for i in again])))

    def _finished(self, key: bytes, work: Work) -> None:
        if self._running.get(key) is work:
            del self._running[key]
        if not work.cancelled():
            work.exception()  # its client may have left, and asyncio warns of an error that nobody read


def _unscored(scores: Sequence[Score]) -> list[int]:
    return [position for position, score in enumerate(scores) if score.status in ("failed", "masked")]


async def _mend(scores: Sequence[Score], positions: Sequence[int], work: Work) -> list[Score]:
    fresh = dict(zip(positions, await work, strict=True))
    return [fresh.get(position, score) for position, score in enumerate(scores)]
