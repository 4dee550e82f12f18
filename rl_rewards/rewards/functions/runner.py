"""Where a user's function runs: on the event loop, on a thread, or in worker processes."""

import asyncio
import inspect
import math
import time
import warnings
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from rl_rewards.errors import FatalError, RewardError, UsageError
from rl_rewards.rewards.functions.processes import FunctionProcesses
from rl_rewards.runtime.loop import (
    CallersThread,
    as_ordinary,
    cancels_this_task,
    in_thread,
    run_sync,
    wait_while_loop_runs,
)
from rl_rewards.runtime.signals import watch_timers

ASYNC_CONCURRENCY = 256
GRACE_SECONDS = 5.0  # A thread that runs this long after its timeout is taken to be stuck.

_MAKE_IMPORTABLE = "Define it at the top of a module that can be imported"


class FunctionTimeout(RewardError):
    """The function gave no result in time."""


class CallResult(NamedTuple):
    value: Any = None
    error: Exception | None = None


class Runner:
    """Calls a function of one argument, within a timeout and a limit on concurrent calls.

    A function on a thread moves to a process if it uses `signal`, which works only on a main thread.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        name: str,
        is_async: bool,
        concurrency: int | None,
        processes: int,
        warns_of_signal: bool,
    ) -> None:
        self._function, self._name = function, name
        self._is_async, self._warns_of_signal = is_async, warns_of_signal
        # By default a plain function gets one call at a time, because it may not be thread-safe.
        self.concurrency = processes or concurrency or (ASYNC_CONCURRENCY if is_async else 1)
        self.is_strict = bool(concurrency)  # The user's number is never exceeded, even by a stuck call.
        self._limits: dict[asyncio.AbstractEventLoop, tuple[asyncio.Semaphore, _ThreadLimit]] = {}
        self._process_count = processes
        self._processes: FunctionProcesses | None = None
        self._process_slot: asyncio.Semaphore | None = None

    def start(self) -> None:
        if not self._process_count:
            return
        try:
            self._processes = FunctionProcesses(self._function, self._process_count)
            run_sync(self._processes.start())
        except RewardError as error:
            raise UsageError(
                f"'{self._name}' must run in a worker process, for `processes` or `on_timeout`, but it could "
                f"not start there: {error}. {_MAKE_IMPORTABLE}, or leave those settings out."
            ) from error

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    def slot(self) -> asyncio.Semaphore:
        """Callers hold this while they `call`, which keeps them within `concurrency`."""
        return self._limits_on_this_loop()[0]

    def runs_on(self, callers_thread: CallersThread | None) -> CallersThread | None:
        """Return the caller's thread if the function can run there: it is plain, and runs one at a time."""
        can_run_there = not self._is_async and self._processes is None and self.concurrency == 1
        return callers_thread if can_run_there else None

    async def call(
        self,
        argument: Any,
        timeout: float | None,
        beside_stalled: bool = False,
        callers_thread: CallersThread | None = None,
    ) -> CallResult:
        """Call the function. With `beside_stalled`, do not wait for the caller's earlier call to end."""
        try:
            if callers_thread:
                async with callers_thread.turn:  # The time that other functions take there does not count.
                    return await self._result(callers_thread.run(self._function, argument), argument, timeout)
            if self._processes is None:
                refused_signals = watch_timers()
                result = await self._call_in_this_process(argument, timeout, beside_stalled)
                if not refused_signals:
                    return result
            processes = self._processes or self._move_to_process()
            if self._process_slot is None or beside_stalled:
                return CallResult(await processes.call(argument, timeout))
            async with self._process_slot:
                return CallResult(await processes.call(argument, timeout))
        except asyncio.TimeoutError:
            return CallResult(error=FunctionTimeout(f"no result within {timeout:g} s; see `timeout`"))
        except FatalError:
            raise
        except RewardError as error:
            return CallResult(error=error)

    async def _call_in_this_process(
        self, argument: Any, timeout: float | None, beside_stalled: bool
    ) -> CallResult:
        thread: Awaitable[Any] | None = None
        if beside_stalled and not self._is_async:
            thread = asyncio.ensure_future(in_thread(self._function, argument))
        elif not self._is_async:
            thread = await self._limits_on_this_loop()[1].start(self._function, argument)
        return await self._result(thread, argument, timeout)

    async def _result(
        self, thread: Awaitable[Any] | None, argument: Any, timeout: float | None
    ) -> CallResult:
        """Wait for the function, which runs on `thread`, or else on this loop."""

        async def result() -> CallResult:
            try:
                value = self._function(argument) if thread is None else await thread
                return CallResult(await value if inspect.isawaitable(value) else value)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if isinstance(error, FatalError) or cancels_this_task(error):
                    raise
                return CallResult(error=as_ordinary(error))

        task = asyncio.ensure_future(result())
        try:
            if not await wait_while_loop_runs(task, timeout):
                raise asyncio.TimeoutError
            return task.result()
        finally:
            task.cancel()

    def _move_to_process(self) -> FunctionProcesses:
        cause = "the function uses `signal`, which works only on a main thread"
        try:
            self._processes = FunctionProcesses(self._function, 1)
        except RewardError as error:
            raise UsageError(
                f"'{self._name}': {cause}, but {error}. {_MAKE_IMPORTABLE}, and set processes=1."
            ) from error
        self._process_slot = asyncio.Semaphore()  # There is one process, and `concurrency` may be hundreds.
        if self._warns_of_signal:
            message = f"From now on '{self._name}' runs in a worker process: {cause}. Set processes=1."
            warnings.warn(message, stacklevel=1)
        return self._processes

    def _limits_on_this_loop(self) -> tuple[asyncio.Semaphore, "_ThreadLimit"]:
        loop = asyncio.get_running_loop()
        if loop not in self._limits:
            self._limits[loop] = (
                asyncio.Semaphore(self.concurrency),
                _ThreadLimit(self.concurrency, self.is_strict),
            )
        return self._limits[loop]


class _ThreadLimit:
    """Limits the running threads. One whose caller has given up still counts, since Python cannot stop it.

    When every thread is stuck, a strict limit raises. Any other limit stops counting the stuck threads.
    """

    def __init__(self, max_threads: int, is_strict: bool) -> None:
        self._max_threads, self._is_strict = max_threads, is_strict
        # This has the time from which each call counts as stuck.
        self._stuck_after: dict[asyncio.Task[Any], float] = {}

    async def start(self, function: Callable[..., Any], argument: Any) -> asyncio.Future[Any]:
        """Wait for room, and start the call. Cancelling the result abandons the call."""
        while len(self._stuck_after) >= self._max_threads:
            if time.monotonic() < max(self._stuck_after.values()):
                await asyncio.wait(
                    self._stuck_after, timeout=GRACE_SECONDS / 10, return_when=asyncio.FIRST_COMPLETED
                )
            elif self._is_strict:
                raise RewardError(
                    f"an earlier call is stuck, and concurrency={self._max_threads} "
                    "lets no other run beside it"
                )
            else:
                self._stuck_after.clear()
        call = asyncio.create_task(in_thread(function, argument))
        self._stuck_after[call] = math.inf
        call.add_done_callback(self._forget)
        result = asyncio.shield(call)
        result.add_done_callback(lambda _: self._abandon(call))
        return result

    def _abandon(self, call: asyncio.Task[Any]) -> None:
        if call in self._stuck_after:
            self._stuck_after[call] = time.monotonic() + GRACE_SECONDS

    def _forget(self, call: asyncio.Task[Any]) -> None:
        self._stuck_after.pop(call, None)
        if not call.cancelled():
            call.exception()  # Otherwise asyncio would print an error that came too late to matter.
