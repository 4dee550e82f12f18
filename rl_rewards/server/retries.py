"""Giving a retry the work that was already done for it. A retry is a request with the same body.

OpenRLHF gives up after five tries of up to 180 s each. So work goes on when its client hangs up, and after
a failure the retry scores only the samples that failed, unless their scores depend on each other.
"""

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
from rl_rewards.server.bodies import Request
from rl_rewards.trainers.scorer import Scorer

KEEP_SECONDS = 900  # This covers OpenRLHF's five tries of 180 s.
KEEP_BYTES = 32 << 20

_BYTES_PER_ENTRY = 500  # An entry takes about this much beside its scores.
_MAX_SAMPLE_HASHES = 65_536

Work = asyncio.Future[list[Score]]


class Attempt(NamedTuple):
    request: Request
    work: Work
    failures: int = 0  # This counts how often the request has been answered with a failure.

    @property
    def may_recover(self) -> bool:
        """Whether waiting could help. It cannot help a wrong request, or one that was only skipped."""
        error = self.work.exception()
        if error:
            return not isinstance(error, UsageError)
        return bool(_unscored_positions(self.work.result()))


@dataclass
class _KeptAttempt:
    kept_at: float
    failures: int
    running: Work | None
    # The scores are pickled, so that they have a size and hold no traceback with a whole batch in it.
    # The bytes are empty while the work runs, and if it raised.
    scores: bytes = b""


class Retries:
    """Keeps the attempts that gave their client no reward, up to `KEEP_BYTES`. It is not a cache."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        # Two equal requests may be two samples of a group, so a tree with a `Log` must see both.
        self._shares_equal_requests = not any(node.traits.records for node in scorer.root.walk())
        self._running: dict[bytes, Work] = {}
        # The oldest key comes first. A key has a list, because a group's requests can be equal.
        self._kept: OrderedDict[bytes, list[_KeptAttempt]] = OrderedDict()
        self._kept_bytes = 0
        # The kept attempts' samples are counted too, because a client may retry in smaller requests.
        self._unanswered_samples: OrderedDict[int, int] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._kept or key in self._running

    def start(self, request: Request) -> Attempt:
        """Take over an earlier attempt's work if there is any, and score what that lacks."""
        earlier = self._take_kept(request.key)
        is_retry = self._take_unanswered(request.samples)
        work = self._running.get(request.key)
        if earlier:
            work = earlier.running or work
            earlier.running = None
        elif work and work.done():
            work = None
        if work is None:
            work = self._score_what_is_left(request, earlier, is_retry)
            work.add_done_callback(partial(self._on_work_done, request.key))
            if self._shares_equal_requests:
                self._running[request.key] = work
        return Attempt(request, work, earlier.failures if earlier else 0)

    def keep(self, attempt: Attempt) -> None:
        """Remember an attempt whose client left or got no reward, for its retry."""
        kept = _KeptAttempt(time.monotonic(), attempt.failures, attempt.work)
        self._kept.setdefault(attempt.request.key, []).append(kept)
        self._kept.move_to_end(attempt.request.key)
        self._kept_bytes += _BYTES_PER_ENTRY
        for sample_hash in map(_hash, attempt.request.samples):
            self._unanswered_samples[sample_hash] = self._unanswered_samples.pop(sample_hash, 0) + 1
        while len(self._unanswered_samples) > _MAX_SAMPLE_HASHES:
            self._unanswered_samples.popitem(last=False)
        if attempt.work.done():
            self._store_scores(kept, attempt.work)
        else:
            attempt.work.add_done_callback(partial(self._store_scores, kept))

    def _score_what_is_left(self, request: Request, earlier: _KeptAttempt | None, is_retry: bool) -> Work:
        if earlier is None or not earlier.scores:
            return self._scorer.submit(request.samples, request.missing, is_retry)
        scores = pickle.loads(earlier.scores)
        unscored = _unscored_positions(scores)
        if unscored and self._scorer.root.widest_scope != "sample":  # The scores depend on each other.
            return self._scorer.submit(request.samples, request.missing, is_retry)
        rescoring = self._scorer.submit(
            [request.samples[position] for position in unscored], request.missing, is_retry
        )

        async def combine() -> list[Score]:
            for position, score in zip(unscored, await rescoring, strict=True):
                scores[position] = score
            return scores

        return asyncio.create_task(combine())

    def _on_work_done(self, key: bytes, work: Work) -> None:
        if self._running.get(key) is work:
            del self._running[key]
        if not work.cancelled():
            work.exception()  # The client may have left, and asyncio warns of an error that nobody read.

    def _store_scores(self, kept: _KeptAttempt, work: Work) -> None:
        if kept.running and not work.cancelled() and not work.exception():
            kept.scores = pickle.dumps(work.result())
            self._kept_bytes += len(kept.scores)
        kept.running = None
        # The oldest attempts go until the rest are within the limits.
        while self._kept:
            key, attempts = next(iter(self._kept.items()))
            if self._kept_bytes <= KEEP_BYTES and time.monotonic() - attempts[0].kept_at < KEEP_SECONDS:
                break
            self._pop_kept(key).running = None

    def _take_kept(self, key: bytes) -> _KeptAttempt | None:
        while key in self._kept:
            kept = self._pop_kept(key)
            if time.monotonic() - kept.kept_at < KEEP_SECONDS:
                return kept
            kept.running = None
        return None

    def _pop_kept(self, key: bytes) -> _KeptAttempt:
        kept = self._kept[key].pop(0)
        if not self._kept[key]:
            del self._kept[key]
        self._kept_bytes -= _BYTES_PER_ENTRY + len(kept.scores)
        return kept

    def _take_unanswered(self, samples: Sequence[Sample]) -> bool:
        """Tell whether all of the samples were sent before and got no reward, and forget them."""
        if not self._unanswered_samples:
            return False
        all_found = True
        for sample_hash in map(_hash, samples):
            count = self._unanswered_samples.pop(sample_hash, 0)
            if count == 0:
                all_found = False
            elif count > 1:
                self._unanswered_samples[sample_hash] = count - 1
        return all_found


def _hash(sample: Sample) -> int:
    return hash((str(sample.prompt), str(sample.completion)))


def _unscored_positions(scores: Sequence[Score]) -> list[int]:
    return [position for position, score in enumerate(scores) if score.status in ("failed", "masked")]
