"""The event loop and threads behind every call.

Rewards run on a long-lived loop in a daemon thread, so a connection pool outlives the caller's
loop and a sync call works inside one. Every thread is a daemon: a stuck scorer cannot block exit.
"""

import asyncio
import concurrent.futures
import contextvars
import queue
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from rl_rewards.errors import RewardError
from rl_rewards.runtime.process import PerProcess

T = TypeVar("T")

_UNWIND_SECONDS = 0.5  # After Ctrl-C, cancelled work gets this long to clean up.
_MAX_IDLE_THREADS = 16
_INTERRUPT = signal.SIGURG  # Hardly any program uses this signal, and by default it is ignored.

_BACKGROUND_DEPTH = 1000  # No call nests this deep, so background work has its loop to itself.

_lock = PerProcess(threading.Lock)
_loops: PerProcess[dict[int, asyncio.AbstractEventLoop]] = PerProcess(dict)  # The keys are their depths.
_idle_workers: PerProcess[list["Worker"]] = PerProcess(list)
# This is the depth of the loop that the current call runs on. It follows the call into worker threads.
_nesting = contextvars.ContextVar("nesting", default=0)
_this_thread = threading.local()


def run_sync(coroutine: Coroutine[Any, Any, T], callers_thread: "CallersThread | None" = None) -> T:
    """Run a coroutine on the shared loop and wait for it. Ctrl-C cancels it.

    While it waits, this thread does the jobs that are given to `callers_thread`.
    """
    # A blocking call made on one of our loops would wait for itself, so it gets the next one.
    depth = max(_nesting.get(), getattr(_this_thread, "depth", -1) + 1)
    unwound = threading.Event()

    async def run() -> T:
        _nesting.set(depth)
        try:
            return await coroutine
        finally:
            unwound.set()

    future = asyncio.run_coroutine_threadsafe(run(), _loop(depth))
    try:
        if callers_thread:
            callers_thread.serve_until(future)
        # The waits are short, because a signal that lands on another thread does not wake this one.
        while not concurrent.futures.wait([future], timeout=0.1).done:
            pass
    except BaseException:
        future.cancel()
        unwound.wait(_UNWIND_SECONDS)
        raise
    return future.result()


async def run_async(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine on the shared loop, from any loop."""
    if hasattr(_this_thread, "depth"):
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _loop(_nesting.get())))


def run_in_background(coroutine: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
    """Start a coroutine on a loop that no call waits for, so that it delays nobody even if it blocks."""
    context = contextvars.Context()  # The call in progress must not follow the work there.
    context.run(_nesting.set, _BACKGROUND_DEPTH)
    return context.run(asyncio.run_coroutine_threadsafe, coroutine, _loop(_BACKGROUND_DEPTH))


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Run blocking work off the loop. If the caller is cancelled, the work is left to finish alone."""
    idle = _idle_workers.value
    with _lock.value:
        worker = idle.pop() if idle else Worker()
    once = threading.Lock()  # Whichever side takes it first decides what becomes of the worker.

    def give_back() -> None:
        if once.acquire(blocking=False):
            if len(idle) < _MAX_IDLE_THREADS:
                idle.append(worker)
            else:
                worker.stop()

    def work() -> T:
        try:
            return function(*args)
        finally:
            give_back()

    try:
        return await worker.run(work)
    except asyncio.CancelledError:
        if once.acquire(blocking=False):  # The worker may be busy, or may never start the work.
            worker.stop()
        raise


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Do as `asyncio.gather` does, but an error cancels the rest, which might otherwise retry for ever."""
    tasks = list(map(asyncio.ensure_future, jobs))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def wait_while_loop_runs(job: asyncio.Future[Any], seconds: float | None) -> bool:
    """Wait up to `seconds` for a job, and tell whether it is done. The job is left running.

    Time during which something blocks the loop hardly counts, because the job could not go on then.
    A plain timeout would blame every waiting job for the one that blocked.
    """
    if seconds is None:
        await asyncio.wait([job])
        return True
    tick = seconds / 10
    while seconds > tick / 100 and not job.done():
        started, wanted = time.monotonic(), min(tick, seconds)
        await asyncio.wait([job], timeout=wanted)
        late_by = time.monotonic() - started - wanted
        # A late tick still counts a little, so that a loop which is always late cannot wait for ever.
        seconds -= wanted if late_by < tick else wanted / 10
    return job.done()


class Worker:
    """One daemon thread that runs jobs in the order given, for work that must not overlap."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stopping, self._stopped = threading.Lock(), False
        threading.Thread(target=self._serve, name="rl-rewards-worker", daemon=True).start()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        # An error travels as a result: asyncio would swap a TimeoutError for a new one with no traceback.
        future: concurrent.futures.Future[tuple[Any, Exception | None]] = concurrent.futures.Future()
        context = contextvars.copy_context()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result((context.run(function, *args), None))
                except BaseException as error:
                    future.set_result((None, as_ordinary(error)))

        with self._stopping:
            if self._stopped:
                raise RewardError("the reward was closed during the call")
            self._jobs.put(job)
        result, error = await asyncio.wrap_future(future)
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        """End the thread after the jobs it already has."""
        with self._stopping:
            self._stopped = True
            self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # An idle thread must not keep the last batch alive.


class _Interrupted(BaseException):
    """Raised in a job whose result is no longer wanted. A function's `except Exception` does not catch it."""


class CallersThread:
    """Runs jobs on the main thread, while that waits in `run_sync`. A signal interrupts a cancelled job."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()  # Whoever times a job holds this, so that it does not queue.
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        future: concurrent.futures.Future[tuple[Any, Exception | None]] = concurrent.futures.Future()
        context, is_unwanted = contextvars.copy_context(), threading.Event()

        def job() -> None:
            if not future.set_running_or_notify_cancel():
                return
            outcome: tuple[Any, Exception | None] = (None, RewardError("the call was interrupted"))
            try:
                with suppress(_Interrupted), _interrupted_when(is_unwanted):
                    outcome = (context.run(function, *args), None)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                outcome = (None, as_ordinary(error))
            finally:
                future.set_result(outcome)

        def interrupt() -> None:
            if future.running():
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
                asyncio.get_running_loop().call_later(0.5, interrupt)  # A bare `except` may swallow it.

        self._jobs.put(job)
        try:
            result, error = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            is_unwanted.set()
            interrupt()
            raise
        if error is not None:
            raise error
        return result

    def serve_until(self, done: concurrent.futures.Future[Any]) -> None:
        done.add_done_callback(lambda _: self._jobs.put(lambda: None))
        while not done.done():
            with suppress(queue.Empty):
                job = self._jobs.get(timeout=0.1)
                job()


@contextmanager
def _interrupted_when(is_unwanted: threading.Event) -> Iterator[None]:
    def handle(number: int, frame: Any) -> None:
        if callable(outer_handler):  # A job may itself wait for a call, and be interrupted meanwhile.
            outer_handler(number, frame)
        if is_unwanted.is_set():
            raise _Interrupted

    outer_handler = signal.getsignal(_INTERRUPT)
    try:
        signal.signal(_INTERRUPT, handle)
        yield
    finally:
        signal.signal(_INTERRUPT, outer_handler or signal.SIG_DFL)


def as_ordinary(error: BaseException) -> Exception:
    """Return the error, wrapped if asyncio would take it for its own signal and stall or stop the loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapper = RuntimeError(f"the code raised {error!r}")
    wrapper.__cause__ = error
    return wrapper


def cancels_this_task(error: BaseException) -> bool:
    """Tell whether this task is being cancelled, or the error only leaked from something that it awaited.

    Python 3.10 cannot tell the two apart, so there every `CancelledError` counts as a cancellation.
    """
    requests = getattr(asyncio.current_task(), "cancelling", lambda: 1)
    return isinstance(error, asyncio.CancelledError) and requests() > 0


def _loop(depth: int) -> asyncio.AbstractEventLoop:
    loops = _loops.value
    with _lock.value:
        if depth not in loops:
            loops[depth] = asyncio.new_event_loop()
            arguments = (loops[depth], depth)
            threading.Thread(target=_run_forever, args=arguments, name="rl-rewards", daemon=True).start()
        return loops[depth]


def _run_forever(loop: asyncio.AbstractEventLoop, depth: int) -> None:
    _this_thread.depth = depth
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            continue  # The task that raised it hands it to its own caller. The others still need the loop.
