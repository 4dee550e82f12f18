"""Merging concurrent calls into batches, so that single samples still share prefixes and fill a model."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rl_rewards.errors import RewardError

T = TypeVar("T")
R = TypeVar("R")

MAX_BATCH = 1024

# A batch waits for more calls for a share of the time that the last batch took, within these seconds.
_LINGER_SHARE, _MIN_LINGER, _MAX_LINGER = 0.1, 0.001, 0.05
_OVERLAP = 2  # one batch runs while the next is prepared
_PATIENCE_SECONDS = 1.0  # after this, or twice the last batch's time, those running may be stuck


Deliver = Callable[[int, R], None]  # takes the result at a position, ahead of the rest of its batch


@dataclass(eq=False)
class _Call:
    samples: Sequence[Any]
    check: Callable[[Any], None] | None
    result: asyncio.Future[list[Any]]
    arrived: float
    answered: bool = False


class Batcher(Generic[T, R]):
    """Use it from one event loop. A call is never split, and gets the results it would have got alone.

    If `run` delivers results as they come, a call is answered as soon as it has its own.
    `causes` gives an id for each failure among some results, to tell which calls went down together.
    `lingers` is whether the first batch waits the longest time for more calls.
    """

    def __init__(
        self,
        run: Callable[[Sequence[T], Deliver[R]], Awaitable[list[R]]],
        causes: Callable[[list[R]], Iterable[Hashable]],
        max_batch: int,
        lingers: bool = True,
    ) -> None:
        self.unfinished = 0  # samples that are waiting or being scored
        self._run_batch, self._causes, self._max_batch = run, causes, max_batch
        self._waiting: deque[_Call] = deque()
        self._waiting_samples = 0
        self._running: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._last_seconds = _MAX_LINGER / _LINGER_SHARE if lingers else 0.0

    def submit(
        self, samples: Sequence[T], check: Callable[[list[R]], None] | None = None
    ) -> asyncio.Future[list[R]]:
        """`check` sees the call's results, and may raise in their place."""
        call = _Call(samples, check, asyncio.get_running_loop().create_future(), time.monotonic())
        if not samples:
            call.result.set_result([])
            return call.result
        self._waiting.append(call)
        self._waiting_samples += len(samples)
        self.unfinished += len(samples)
        if self._timer is None or self._waiting_samples >= self._max_batch:
            self._dispatch()
        return call.result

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
            if delay > 0 and self._waiting_samples < self._max_batch:
                self._timer = asyncio.get_running_loop().call_later(delay, self._dispatch)
                return
            task = asyncio.create_task(self._run(self._next_batch()))
            self._running.add(task)
            task.add_done_callback(self._finished)

    def _longest_wait(self) -> float:
        if len(self._running) >= _OVERLAP:
            return max(_PATIENCE_SECONDS, min(2 * self._last_seconds, 10 * _PATIENCE_SECONDS))
        return min(max(_LINGER_SHARE * self._last_seconds, _MIN_LINGER), _MAX_LINGER)

    def _next_batch(self) -> list[_Call]:
        calls = [self._waiting.popleft()]
        size = len(calls[0].samples)
        while self._waiting and size + len(self._waiting[0].samples) <= self._max_batch:
            calls.append(self._waiting.popleft())
            size += len(calls[-1].samples)
        self._waiting_samples -= size
        return calls

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        self._dispatch()

    async def _run(self, calls: Sequence[_Call]) -> None:
        samples = [sample for call in calls for sample in call.samples]
        started = time.monotonic()
        try:
            scores = iter(await self._run_batch(samples, self._deliverer(calls)))
        except asyncio.CancelledError:
            for call in calls:
                self._answer(call, RewardError("the reward was cancelled while scoring"))
            raise
        except Exception as error:
            if len(calls) == 1:
                return self._answer(calls[0], error)
            suspects = list(calls)
        else:
            self._last_seconds = time.monotonic() - started
            results = [list(itertools.islice(scores, len(call.samples))) for call in calls]
            suspects = []
            for call, result, shared in zip(calls, results, self._share_a_failure(results), strict=True):
                if shared:
                    suspects.append(call)
                else:
                    self._answer(call, result)
        # One bad sample can sink a whole batch, so each call that went down with others is tried alone.
        await asyncio.gather(*(self._run([call]) for call in suspects if not call.answered))

    def _deliverer(self, calls: Sequence[_Call]) -> Deliver[R]:
        places = [(call, place) for call in calls for place in range(len(call.samples))]
        delivered: defaultdict[_Call, dict[int, R]] = defaultdict(dict)

        def deliver(position: int, result: R) -> None:
            call, place = places[position]
            results = delivered[call]
            results[place] = result
            if len(results) == len(call.samples):
                self._answer(call, [results[place] for place in range(len(results))])

        return deliver

    def _answer(self, call: _Call, result: list[R] | Exception) -> None:
        if call.answered:
            return
        call.answered = True
        self.unfinished -= len(call.samples)
        if call.result.cancelled():
            return
        try:
            if isinstance(result, Exception):
                raise result
            if call.check:
                call.check(result)
        except Exception as error:
            call.result.set_exception(error)
        else:
            call.result.set_result(result)

    def _share_a_failure(self, results: Sequence[list[R]]) -> list[bool]:
        """For each call, whether one and the same cause failed a sample of it and of another call."""
        causes = [set(self._causes(result)) for result in results]
        calls_hit = Counter(itertools.chain.from_iterable(causes))
        return [any(calls_hit[cause] > 1 for cause in own) for own in causes]
