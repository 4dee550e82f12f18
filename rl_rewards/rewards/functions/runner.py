"""Where a user's function runs: on the event loop, on a thread, or in worker processes."""

import asyncio
import inspect
import warnings
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from rl_rewards.errors import RewardError, UsageError
from rl_rewards.runtime.loop import as_ordinary, cancels_this_task, in_thread, run_sync
from rl_rewards.runtime.signals import watch_timers
from rl_rewards.runtime.subprocesses import Subprocesses
from rl_rewards.runtime.threads import ThreadLimit

_ASYNC_CONCURRENCY = 256
_SIGNAL = "the function uses `signal`, which works only on a main thread"
_STALL = "a stalled call of the function may hold up others, which would then get on_timeout too"
_MOVED = "From now on '{}' runs in a worker process: {}. Set processes=1."
_IMMOVABLE = "'{}': {}, but {}. Define it at the top of a module that can be imported, and set processes=1."


class Overdue(RewardError):
    """The function gave no result in time."""


class Returned(NamedTuple):
    value: Any = None
    error: Exception | None = None


class _Limits(NamedTuple):
    calls: asyncio.Semaphore
    threads: ThreadLimit


class Runner:
    """A function on a thread is moved to a process once a thread proves to be the wrong place for it.

    That is when it uses `signal`; or, if `timeouts_are_scored`, when a call stalls. A thread cannot be
    stopped, and one that holds a lock would make right answers time out.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        name: str,
        is_async: bool,
        concurrency: int | None,
        processes: int,
        timeouts_are_scored: bool,
        warns_of_signal: bool,
    ) -> None:
        self.name = name
        self._function, self._is_async, self._warns_of_signal = function, is_async, warns_of_signal
        # A plain function gets one call at a time by default: it may not be thread-safe.
        self.concurrency = processes or concurrency or (_ASYNC_CONCURRENCY if is_async else 1)
        self.is_strict = bool(concurrency)  # the user's number is never exceeded, even by a stuck call
        self._moves_after_stall = timeouts_are_scored and not (is_async or self.is_strict)
        self._has_stalled = False
        self._limits_by_loop: dict[asyncio.AbstractEventLoop, _Limits] = {}
        self._processes = Subprocesses(function, processes) if processes else None
        self._one_at_a_time: asyncio.Semaphore | None = None

    def start(self) -> None:
        if self._processes:
            run_sync(self._processes.start())

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    def slot(self) -> asyncio.Semaphore:
        """Callers hold it while they `call`, which keeps them within `concurrency`."""
        return self._limits().calls

    async def call(self, argument: Any, timeout: float | None, beside: bool = False) -> Returned:
        """`beside` is for a call that must not wait for the caller's earlier one, which may have stalled."""
        if self._moves_after_stall and self._processes is None and (beside or self._has_stalled):
            self._move_after_stall()
        try:
            if self._processes is None:
                refused_signals = watch_timers()
                thread = await self._start_thread(argument, beside)
                returned = await asyncio.wait_for(self._call_here(argument, thread), timeout)
                if not refused_signals:
                    return returned
            processes = self._processes or self._move_for_signal()
            if self._one_at_a_time is None or beside:
                return Returned(await processes.call(argument, timeout))
            async with self._one_at_a_time:
                return Returned(await processes.call(argument, timeout))
        except asyncio.TimeoutError:
            self._has_stalled = True
            return Returned(error=Overdue(f"no result within {timeout:g} s; see `timeout`"))
        except UsageError:
            raise
        except RewardError as error:
            return Returned(error=error)

    async def _start_thread(self, argument: Any, beside: bool) -> Awaitable[Any] | None:
        if self._is_async:
            return None
        if beside:
            return asyncio.ensure_future(in_thread(self._function, argument))
        return await self._limits().threads.start(self._function, argument)

    async def _call_here(self, argument: Any, thread: Awaitable[Any] | None) -> Returned:
        try:
            result = self._function(argument) if thread is None else await thread
            return Returned(await result if inspect.isawaitable(result) else result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if cancels_this_task(error):
                raise
            return Returned(error=as_ordinary(error))

    def _move_for_signal(self) -> Subprocesses:
        try:
            processes = self._move()
        except RewardError as error:
            raise UsageError(_IMMOVABLE.format(self.name, _SIGNAL, error)) from error
        if self._warns_of_signal:
            warnings.warn(_MOVED.format(self.name, _SIGNAL), stacklevel=1)
        return processes

    def _move_after_stall(self) -> None:
        self._moves_after_stall = False
        try:
            self._move()
        except RewardError as error:  # most functions hold nothing that another call needs, so go on
            warnings.warn(_IMMOVABLE.format(self.name, _STALL, error), stacklevel=1)
        else:
            warnings.warn(_MOVED.format(self.name, _STALL), stacklevel=1)

    def _move(self) -> Subprocesses:
        self._processes = Subprocesses(self._function, 1)
        self._one_at_a_time = asyncio.Semaphore()  # `concurrency` may be hundreds
        return self._processes

    def _limits(self) -> _Limits:
        loop = asyncio.get_running_loop()
        if loop not in self._limits_by_loop:
            threads = ThreadLimit(self.concurrency, self.is_strict)
            self._limits_by_loop[loop] = _Limits(asyncio.Semaphore(self.concurrency), threads)
        return self._limits_by_loop[loop]
