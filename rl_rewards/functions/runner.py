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


class Overdue(RewardError):
    """The function gave no result in time."""


class Returned(NamedTuple):
    value: Any = None
    error: Exception | None = None


class Runner:
    """A function that turns out to need a main thread is moved to a process, with a warning if `warns`."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        is_async: bool,
        concurrency: int | None,
        processes: int,
        warns: bool,
    ) -> None:
        self._function, self._is_async, self._warns = function, is_async, warns
        # A plain function gets one call at a time by default: it may not be thread-safe.
        self.concurrency = processes or concurrency or (_ASYNC_CONCURRENCY if is_async else 1)
        self.is_strict = bool(concurrency) and not processes
        self._limits: dict[asyncio.AbstractEventLoop, tuple[asyncio.Semaphore, ThreadLimit]] = {}
        self._processes = Subprocesses(function, processes) if processes else None
        self._one_at_a_time: asyncio.Semaphore | None = None

    def start(self) -> None:
        if self._processes:
            run_sync(self._processes.start())

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    def slot(self) -> asyncio.Semaphore:
        """Hold one around each `call`, but for a call that is made `beside` a stalled one."""
        return self._limit()[0]

    async def call(self, argument: Any, timeout: float | None, beside: bool = False) -> Returned:
        try:
            if self._processes is None:
                refused = watch_timers()
                thread = await self._start_thread(argument, beside)
                returned = await asyncio.wait_for(self._call_here(argument, thread), timeout)
                if not refused:
                    return returned
            processes = self._processes or self._move_out()
            if self._one_at_a_time is None or beside:
                return Returned(await processes.call(argument, timeout))
            async with self._one_at_a_time:
                return Returned(await processes.call(argument, timeout))
        except asyncio.TimeoutError:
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
        return await self._limit()[1].start(self._function, argument)

    async def _call_here(self, argument: Any, thread: Awaitable[Any] | None) -> Returned:
        try:
            result = self._function(argument) if thread is None else await thread
            return Returned(await result if inspect.isawaitable(result) else result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if cancels_this_task(error):
                raise
            return Returned(error=as_ordinary(error))

    def _move_out(self) -> Subprocesses:
        try:
            self._processes = Subprocesses(self._function, 1)
        except RewardError as error:
            fix = "Define it at the top of a module that can be imported, and set processes=1"
            raise UsageError(f"{_SIGNAL}, but {error}. {fix}.") from error
        self._one_at_a_time = asyncio.Semaphore()  # `concurrency` may be hundreds
        if self._warns:
            warnings.warn(
                f"From now on it runs in a worker process: {_SIGNAL}. Set processes=1.", stacklevel=1
            )
        return self._processes

    def _limit(self) -> tuple[asyncio.Semaphore, ThreadLimit]:
        loop = asyncio.get_running_loop()
        if loop not in self._limits:
            threads = ThreadLimit(self.concurrency, self.is_strict)
            self._limits[loop] = asyncio.Semaphore(self.concurrency), threads
        return self._limits[loop]
