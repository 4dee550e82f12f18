"""Giving a retry the work that was already done for it. A retry is a request with the same body."""

import asyncio
import pickle
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError
from rl_rewards.trainers.scorer import Scorer

KEEP_SECONDS = 900  # OpenRLHF's five tries of 180 s
KEEP_BYTES = 32 << 20

_BYTES_AN_ENTRY = 500  # beside its scores
_MAX_MARKS = 65_536

Work = asyncio.Future[list[Score]]


class Attempt(NamedTuple):
    key: bytes
    samples: Sequence[Sample]
    work: Work
    failures: int = 0  # how often this request has been answered with one

    @property
    def may_recover(self) -> bool:
        """Whether waiting could help. It cannot with a wrong request, or one that was only skipped."""
        error = self.work.exception()
        return not isinstance(error, UsageError) if error else bool(_unscored(self.work.result()))


@dataclass
class _Kept:
    """Finished work is pickled: that has a size, and no error whose traceback holds a whole batch."""

    since: float
    failures: int
    running: Work | None
    scores: bytes = b""  # empty if the work raised


class Retries:
    """Keeps the attempts that gave their client no reward, up to `KEEP_BYTES`. It is not a cache."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._running: dict[bytes, Work] = {}
        self._kept: OrderedDict[bytes, list[_Kept]] = OrderedDict()  # oldest first; siblings can be equal
        self._kept_bytes = 0
        # A count for each hash of a sample in those attempts: a client may retry in smaller requests.
        self._marks: OrderedDict[int, int] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._kept or key in self._running

    def start(self, key: bytes, samples: Sequence[Sample]) -> Attempt:
        """Take over an earlier attempt's work if there is any, and score what that lacks."""
        earlier, is_retry = self._take(key), self._unmark(samples)
        work = (earlier and earlier.running) or self._running.get(key)
        if earlier:
            earlier.running = None
        elif work and work.done():
            work = None
        if work is None:
            work = self._remaining_work(samples, earlier, is_retry)
            work.add_done_callback(partial(self._finished, key))
            # Equal requests that are both waiting may be two samples of a group, and a log must see both.
            if not self._scorer.tree.records:
                self._running[key] = work
        return Attempt(key, samples, work, earlier.failures if earlier else 0)

    def keep(self, attempt: Attempt) -> None:
        """Remember an attempt whose client left or got no reward, for its retry."""
        kept = _Kept(time.monotonic(), attempt.failures, attempt.work)
        self._kept.setdefault(attempt.key, []).append(kept)
        self._kept.move_to_end(attempt.key)
        self._kept_bytes += _BYTES_AN_ENTRY
        self._mark(attempt.samples)
        if attempt.work.done():
            self._settle(kept, attempt.work)
        else:
            attempt.work.add_done_callback(partial(self._settle, kept))

    def _settle(self, kept: _Kept, work: Work) -> None:
        if kept.running and not work.cancelled() and not work.exception():
            kept.scores = pickle.dumps(work.result())
            self._kept_bytes += len(kept.scores)
        kept.running = None
        while self._kept:
            key, (oldest, *_) = next(iter(self._kept.items()))
            if self._kept_bytes <= KEEP_BYTES and time.monotonic() - oldest.since < KEEP_SECONDS:
                break
            self._pop(key).running = None

    def _take(self, key: bytes) -> _Kept | None:
        while key in self._kept:
            if time.monotonic() - (kept := self._pop(key)).since < KEEP_SECONDS:
                return kept
            kept.running = None
        return None

    def _pop(self, key: bytes) -> _Kept:
        kept = self._kept[key].pop(0)
        if not self._kept[key]:
            del self._kept[key]
        self._kept_bytes -= _BYTES_AN_ENTRY + len(kept.scores)
        return kept

    def _mark(self, samples: Sequence[Sample]) -> None:
        for mark in map(_mark_of, samples):
            self._marks[mark] = self._marks.pop(mark, 0) + 1
        while len(self._marks) > _MAX_MARKS:
            self._marks.popitem(last=False)

    def _unmark(self, samples: Sequence[Sample]) -> bool:
        """Whether all of these were sent before, and got no reward."""
        found = 0
        for mark in map(_mark_of, samples if self._marks else ()):
            count = self._marks.pop(mark, 0)
            found += count > 0
            if count > 1:
                self._marks[mark] = count - 1
        return found == len(samples)

    def _remaining_work(self, samples: Sequence[Sample], earlier: _Kept | None, is_retry: bool) -> Work:
        if earlier is None or not earlier.scores:
            return self._scorer.submit(samples, is_retry)
        scores = pickle.loads(earlier.scores)
        again = _unscored(scores)
        if again and self._scorer.tree.scope != "sample":
            return self._scorer.submit(samples, is_retry)
        work = self._scorer.submit([samples[position] for position in again], is_retry)
        return asyncio.create_task(_mend(scores, again, work))

    def _finished(self, key: bytes, work: Work) -> None:
        if self._running.get(key) is work:
            del self._running[key]
        if not work.cancelled():
            work.exception()  # its client may have left, and asyncio warns of an error that nobody read


def _mark_of(sample: Sample) -> int:
    return hash((str(sample.prompt), str(sample.completion)))


def _unscored(scores: Sequence[Score]) -> list[int]:
    return [position for position, score in enumerate(scores) if score.status in ("failed", "masked")]


async def _mend(scores: Sequence[Score], positions: Sequence[int], work: Work) -> list[Score]:
    fresh = dict(zip(positions, await work, strict=True))
    return [fresh.get(position, score) for position, score in enumerate(scores)]
