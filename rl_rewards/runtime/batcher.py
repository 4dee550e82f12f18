"""Merging concurrent calls into batches, so that single samples still share prefixes and fill a model."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rl_rewards.errors import RewardError

R = TypeVar("R")

MAX_BATCH = 1024

# A batch waits for more calls for this share of the time that the last batch took, within the two limits.
_LINGER_SHARE = 0.1
_MIN_LINGER_SECONDS, _MAX_LINGER_SECONDS = 0.001, 0.05
_MAX_RUNNING = 2  # One batch runs while the next is prepared.
# The running batches may be stuck. So a further one starts after twice the last batch's time, within these.
_MIN_PATIENCE_SECONDS, _MAX_PATIENCE_SECONDS = 1.0, 10.0
_MAX_IDLE_BATCHERS = 256  # A server's clients choose a part of the key.

Deliver = Callable[[int, R], None]  # It takes the result at a position, ahead of the rest of the batch.
Work = Callable[[Sequence[Any], Deliver[R]], Awaitable[list[R]]]
FailureCauses = Callable[[list[R]], Iterable[Hashable]]


class Batchers(Generic[R]):
    """Keeps one `Batcher` for each kind of work. Use it from one event loop."""

    def __init__(
        self,
        failure_causes: FailureCauses[R],
        max_batch: int = MAX_BATCH,
        lingers: bool = True,
        on_batch: Callable[[int], None] = lambda size: None,
    ) -> None:
        self.on_batch = on_batch
        self._failure_causes, self._max_batch, self._lingers = failure_causes, max_batch, lingers
        self._batchers: dict[Hashable, Batcher[R]] = {}

    @property
    def unfinished(self) -> int:
        return sum(batcher.unfinished for batcher in self._batchers.values())

    def submit(self, key: Hashable, work: Work[R], items: Sequence[Any]) -> asyncio.Future[list[R]]:
        """Merge the items with others of the same key. The `work` of any of those callers does for all."""
        batcher = self._batchers.get(key)
        if batcher is None:
            if len(self._batchers) >= _MAX_IDLE_BATCHERS:
                self._batchers = {key: other for key, other in self._batchers.items() if other.unfinished}
            batcher = self._batchers[key] = Batcher(
                work, self._failure_causes, self._max_batch, self._lingers
            )
        return batcher.submit(items)

    def cancel(self) -> None:
        for batcher in self._batchers.values():
            batcher.cancel()


@dataclass(eq=False)
class _Request:
    items: Sequence[Any]
    result: asyncio.Future[list[Any]]
    arrived: float
    is_answered: bool = False


class Batcher(Generic[R]):
    """Merges requests into batches. A request is never split, and gets the results it would have got alone.

    Args:
        work: Returns the results of a batch. If it also delivers them as they come, a request is answered
            as soon as it has its own.
        failure_causes: Gives an id for each failure in some results, to tell which requests failed together.
        max_batch: The most items in a batch, unless one request has more.
        lingers: Whether the first batch waits the longest time for more requests.
    """

    def __init__(
        self, work: Work[R], failure_causes: FailureCauses[R], max_batch: int, lingers: bool
    ) -> None:
        self.unfinished = 0  # This counts the items that are waiting or running.
        self._work, self._failure_causes, self._max_batch = work, failure_causes, max_batch
        self._waiting: deque[_Request] = deque()
        self._waiting_items = 0
        self._running: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._last_seconds = _MAX_LINGER_SECONDS / _LINGER_SHARE if lingers else 0.0

    def submit(self, items: Sequence[Any]) -> asyncio.Future[list[R]]:
        request = _Request(items, asyncio.get_running_loop().create_future(), time.monotonic())
        if not items:
            request.result.set_result([])
            return request.result
        self._waiting.append(request)
        self._waiting_items += len(items)
        self.unfinished += len(items)
        if self._timer is None or self._waiting_items >= self._max_batch:
            self._dispatch()
        return request.result

    def cancel(self) -> None:
        """Drop the work that is left, once no caller waits for it."""
        self._waiting.clear()
        for task in self._running:
            task.cancel()

    def _dispatch(self) -> None:
        """Start every batch that is due, and set the timer for the next."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._waiting:
            delay = self._waiting[0].arrived + self._longest_wait() - time.monotonic()
            if delay > 0 and self._waiting_items < self._max_batch:
                self._timer = asyncio.get_running_loop().call_later(delay, self._dispatch)
                return
            task = asyncio.create_task(self._run(self._next_batch()))
            self._running.add(task)
            task.add_done_callback(self._on_batch_done)

    def _longest_wait(self) -> float:
        if len(self._running) >= _MAX_RUNNING:
            return min(max(2 * self._last_seconds, _MIN_PATIENCE_SECONDS), _MAX_PATIENCE_SECONDS)
        return min(max(_LINGER_SHARE * self._last_seconds, _MIN_LINGER_SECONDS), _MAX_LINGER_SECONDS)

    def _next_batch(self) -> list[_Request]:
        requests = [self._waiting.popleft()]
        size = len(requests[0].items)
        while self._waiting and size + len(self._waiting[0].items) <= self._max_batch:
            requests.append(self._waiting.popleft())
            size += len(requests[-1].items)
        self._waiting_items -= size
        return requests

    def _on_batch_done(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        self._dispatch()

    async def _run(self, requests: Sequence[_Request]) -> None:
        items = [item for request in requests for item in request.items]
        started = time.monotonic()
        try:
            results = await self._work(items, self._make_deliver(requests))
        except asyncio.CancelledError:
            for request in requests:
                self._answer(request, RewardError("the reward was cancelled while scoring"))
            raise
        except Exception as error:
            if len(requests) == 1:
                self._answer(requests[0], error)
        else:
            self._last_seconds = time.monotonic() - started
            self._answer_unless_failed_together(requests, results)
        # One bad item can fail a whole batch, so each request that failed with others is tried alone.
        unanswered = [request for request in requests if not request.is_answered]
        if unanswered:
            await asyncio.gather(*(self._run([request]) for request in unanswered))

    def _answer_unless_failed_together(self, requests: Sequence[_Request], results: list[R]) -> None:
        remaining = iter(results)
        shares = [list(itertools.islice(remaining, len(request.items))) for request in requests]
        causes = [set(self._failure_causes(share)) for share in shares]
        requests_hit = Counter(itertools.chain.from_iterable(causes))
        for request, share, own_causes in zip(requests, shares, causes, strict=True):
            if not own_causes or all(requests_hit[cause] == 1 for cause in own_causes):
                self._answer(request, share)

    def _make_deliver(self, requests: Sequence[_Request]) -> Deliver[R]:
        places = [(request, index) for request in requests for index in range(len(request.items))]
        delivered: defaultdict[_Request, dict[int, R]] = defaultdict(dict)

        def deliver(position: int, result: R) -> None:
            request, index = places[position]
            results = delivered[request]
            results[index] = result
            if len(results) == len(request.items):
                self._answer(request, [results[index] for index in range(len(results))])

        return deliver

    def _answer(self, request: _Request, result: list[R] | Exception) -> None:
        if request.is_answered:
            return
        request.is_answered = True
        self.unfinished -= len(request.items)
        if request.result.cancelled():
            return
        if isinstance(result, Exception):
            request.result.set_exception(result)
        else:
            request.result.set_result(result)
