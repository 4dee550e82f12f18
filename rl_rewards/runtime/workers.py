"""Warm worker processes that end with this one, however it ends."""

import asyncio
import concurrent.futures
import math
import os
import queue
import signal
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from rl_rewards.errors import RewardError
from rl_rewards.runtime.loop import as_ordinary
from rl_rewards.runtime.process import PerProcess

T = TypeVar("T")

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
# These files hold the CPU quota in cgroups v2 and in v1.
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_EXIT_SECONDS = 5
_CLOSED = "the reward was closed during the call"


def share_of_cores() -> int:
    """Return the cores that this process may use, divided among the ranks on its machine."""
    cores = len(os.sched_getaffinity(0))
    for names in _QUOTAS:
        with suppress(OSError, ValueError):
            quota, period = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split()
            if int(quota) > 0:
                cores = min(cores, math.ceil(int(quota) / int(period)))
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = next((int(count) for count in counts if count.isdecimal()), 1)
    return max(1, cores // max(1, ranks))


class WorkerDied(RewardError):
    """A worker's process has ended. The pool replaces it, and tries the job once more."""


def _close_copies(channels: weakref.WeakSet[socket.socket]) -> None:
    """A forked child's copies would keep the workers alive after their parent's death."""
    for channel in list(channels):
        channel.close()


_channels: PerProcess[weakref.WeakSet[socket.socket]] = PerProcess(weakref.WeakSet, _close_copies)


class WorkerProcess:
    """A command whose last argument is the descriptor of a socket. It must exit when that is hung up on.

    It is started afresh, not forked, so this process's size, threads and main module do not matter.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], is_quiet: bool = True) -> None:
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(True)
        theirs.setblocking(True)
        _channels.value.add(self.channel)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if is_quiet else 2,  # Our standard output may be rows of data.
                stderr=self._errors if is_quiet else None,
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd="/",
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )

    def last_words(self) -> str:
        """Return the last line that the process wrote to standard error."""
        size = os.fstat(self._errors.fileno()).st_size
        text = os.pread(self._errors.fileno(), 300, max(0, size - 300)).decode(errors="replace")
        return text.strip().rpartition("\n")[2]

    def hang_up(self) -> None:
        """Tell the process to exit. This is safe from any thread."""
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def wait_for_exit(self) -> None:
        self.hang_up()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        self.wait_for_exit()
        self.channel.close()
        self._errors.close()


class Worker(Protocol):
    def hang_up(self) -> None: ...

    def close(self) -> None: ...


W = TypeVar("W", bound=Worker)


class _Job(Generic[W]):
    def __init__(self, work: Callable[[W], Any]) -> None:
        self.work = work
        self.future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self.worker: W | None = None
        self.abandoned = False
        self.lock = threading.Lock()

    def abandon(self) -> None:
        with self.lock:
            self.abandoned = True
            if self.worker:
                self.worker.hang_up()

    def run_on(self, worker: W) -> Any:
        with self.lock:
            if self.abandoned:
                raise RewardError(_CLOSED)
            self.worker = worker
        try:
            return self.work(worker)
        finally:
            with self.lock:
                self.worker = None


class WorkerPool(Generic[W]):
    """Up to `size` processes, each started when it is first needed and driven by a thread of its own."""

    def __init__(self, start: Callable[[], W], size: int) -> None:
        self._start, self._size = start, size
        self._queue: queue.SimpleQueue[_Job[W] | None] = queue.SimpleQueue()
        self._unfinished: set[_Job[W]] = set()
        self._threads: list[threading.Thread] = []
        self._lock, self._closed = threading.Lock(), False

    async def run(self, work: Callable[[W], T]) -> T:
        """Call `work` with a free worker, off the loop. Cancelling it ends that worker."""
        job = _Job(work)
        with self._lock:
            if self._closed:
                raise RewardError(_CLOSED)
            self._unfinished.add(job)
            self._queue.put(job)
            if len(self._threads) < min(self._size, len(self._unfinished)):
                self._threads.append(
                    threading.Thread(target=self._serve, name="rl-rewards-pool", daemon=True)
                )
                self._threads[-1].start()
        try:
            return await asyncio.wrap_future(job.future)
        except asyncio.CancelledError:
            job.abandon()
            raise

    def stop(self) -> None:
        """Tell the workers to end, without waiting for them."""
        with self._lock:
            self._closed = True
            for job in self._unfinished:
                job.abandon()
            for _ in self._threads:
                self._queue.put(None)

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join(2 * _EXIT_SECONDS)

    def _serve(self) -> None:
        held: list[W] = []  # This holds the thread's process, once it has one.
        while job := self._queue.get():
            wanted = job.future.set_running_or_notify_cancel()
            result = error = None
            try:
                result = self._attempt(job, held) if wanted else None
            except BaseException as raised:
                error = as_ordinary(raised)
            with self._lock:
                self._unfinished.discard(job)
            if error:
                job.future.set_exception(error)
            elif wanted:
                job.future.set_result(result)
            del job, result, error  # An idle thread must keep nothing alive.
        for worker in held:
            worker.close()

    def _attempt(self, job: _Job[W], held: list[W], may_retry: bool = True) -> Any:
        if job.abandoned:
            raise RewardError(_CLOSED)
        try:
            if not held:
                held.append(self._start())
            return job.run_on(held[0])
        except BaseException as error:
            if held:  # The process may be in the middle of a job, so it is not used again.
                held.pop().close()
            if may_retry and isinstance(error, WorkerDied):
                return self._attempt(job, held, may_retry=False)
            raise
