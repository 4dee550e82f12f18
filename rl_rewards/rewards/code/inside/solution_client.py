"""The test runner's connection to the solution process: it starts the process, times it, and distrusts it."""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType, ModuleType
from typing import Any, NoReturn

from rl_rewards.rewards.code.inside import limits
from rl_rewards.rewards.code.inside.limits import MAX_OUTPUT_BYTES, POLL_SECONDS
from rl_rewards.rewards.code.inside.rpc import Channel, Endpoint, MessageTooLarge

# A program that gets a smaller share of a core is asleep, and not merely waiting for its turn.
_MIN_BUSY_SHARE = 0.01
# The program may not use the attributes of these types, because they lead to the tests' variables.
_OPAQUE_TYPES = (FrameType, CodeType, GeneratorType, CoroutineType, AsyncGeneratorType, ModuleType)


class ProgramStopped(BaseException):
    """The program cannot go on, by its own fault. This is not an `Exception`, which a test might catch."""


class SolutionClient(Endpoint):
    def __init__(self, fork_server: socket.socket, timeout: float) -> None:
        super().__init__(Channel(-1))
        self._fork_server = fork_server
        self._timeout = timeout
        self._descriptors: list[int] = []
        self.running = False
        self.stop_reason: str | None = None  # Set if the program stopped during the current test.
        self.exit_status: int | None = None  # Set if the process ended by itself.
        self.was_called = False

    def start(self) -> None:
        """Start a new solution process, in place of the current one if there is one."""
        for descriptor in self._descriptors:
            os.close(descriptor)
        self._fork_server.send(b"start")
        pid, self._descriptors, _, _ = socket.recv_fds(self._fork_server, 32, 3)
        channel, self._stdin, self._stdout = self._descriptors
        # `clock_getcpuclockid` builds the same id. The clock counts the CPU time of all the threads.
        self._cpu_clock = ~int(pid) << 3 | 2
        try:
            Channel(channel).receive()  # The process sends one message once it is confined.
        except (EOFError, OSError):
            _exit_without_verdict()
        os.set_blocking(channel, False)
        self.channel = Channel(channel, self._wait_until_ready)
        self.running = True
        self.exit_status = None
        self._output_offset = 0
        self.begin_test()

    def close(self) -> bool:
        """End the sample. Return whether the scratch folder overflowed."""
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._fork_server.send(b"clean up")
        overflowed = self._fork_server.recv(32) == b"overflowed"
        for descriptor in self._descriptors:
            os.close(descriptor)
        return overflowed

    def begin_test(self) -> None:
        """Give the program a new allowance of time."""
        self.stop_reason = None
        self._cpu_at_start = time.clock_gettime(self._cpu_clock) if self.running else 0.0
        self._cpu_at_last_poll = self._cpu_at_start
        self._last_poll = time.monotonic()
        self._polls = 0
        self._idle_polls = 0
        # These timers kill the test runner if a value from the program keeps the test itself busy.
        signal.setitimer(signal.ITIMER_PROF, 2 * self._timeout + 2)
        signal.setitimer(signal.ITIMER_REAL, 2 * limits.max_wall_seconds(self._timeout))

    def set_input(self, data: bytes) -> None:
        """Put `data` on the program's standard input, and empty its standard output."""
        for descriptor, content in ((self._stdin, data), (self._stdout, b"")):
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, content, 0)
            os.lseek(descriptor, 0, os.SEEK_SET)
        self._output_offset = 0

    def read_new_output(self) -> bytes:
        """Return what the program has printed since the last call."""
        size = os.fstat(self._stdout).st_size
        if size >= MAX_OUTPUT_BYTES:
            self._stop(limits.OUTPUT_LIMIT)
        start = self._output_offset
        self._output_offset = size
        return os.pread(self._stdout, size - start, start) if size > start else b""

    def send(self, message: list[Any]) -> None:
        if not self.running:
            self._stop(self.stop_reason or f"{limits.EXCEPTION}: the program had ended")
        if message[:2] == ["request", "call"]:
            self.was_called = True
        with self._stop_on_error():
            super().send(message)

    def receive(self, operands: tuple[Any, ...] = ()) -> tuple[str, Any]:
        with self._stop_on_error():
            kind, content = super().receive(operands)
        self._enforce_time_limits()
        if sys.stdout is not sys.__stdout__:  # A test is capturing what the program prints.
            sys.stdout.write(self.read_new_output().decode(errors="replace"))
        elif kind == "raise" and os.fstat(self._stdout).st_size >= MAX_OUTPUT_BYTES:
            self._stop(limits.OUTPUT_LIMIT)
        return kind, content

    def perform(self, operation: str, operands: list[Any]) -> Any:
        """Let the program use an object that a test passed to it, but not reach the object's internals."""
        if operation in ("getattr", "setattr"):
            target, name = operands[:2]
            if isinstance(target, _OPAQUE_TYPES) or (name.startswith("_") and name != "__name__"):
                raise AttributeError(name)
        return super().perform(operation, operands)

    @contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        """Treat any error in exchanging a message as the program's fault."""
        try:
            yield
        except (EOFError, ConnectionError):
            self._stop_after_disconnect()
        except MessageTooLarge:
            self._stop(limits.OUTPUT_LIMIT)
        except MemoryError:
            self._stop(limits.MEMORY_LIMIT)
        except Exception:
            self._stop(f"{limits.WRONG_ANSWER}: the program sent something that is not a value")

    def _stop_after_disconnect(self) -> NoReturn:
        """Ask the fork server how the process ended, and stop with that reason."""
        self._enforce_time_limits()
        self.running = False
        self._fork_server.send(b"wait")
        reply = self._fork_server.recv(32)
        if reply == b"overflowed":
            self._stop(limits.SCRATCH_LIMIT)
        if reply == b"alive":
            self._stop(f"{limits.EXCEPTION}: the program closed the descriptor that it is called on")
        status = int(reply)
        if status == -signal.SIGKILL:  # Neither a program nor a test can send this signal.
            _exit_without_verdict()
        self.exit_status = status
        cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        self._stop(f"{limits.EXCEPTION}: the program ended ({cause})")

    def _wait_until_ready(self, writing: bool) -> None:
        """Wait until the channel can be written or read, and enforce the time limits meanwhile."""
        to_read = [] if writing else [self.channel.descriptor]
        to_write = [self.channel.descriptor] if writing else []
        while not any(select.select(to_read, to_write, [], POLL_SECONDS)):
            self._enforce_time_limits()
        # A program that keeps sending data never lets `select` time out.
        if time.monotonic() - self._last_poll > POLL_SECONDS:
            self._enforce_time_limits()

    def _enforce_time_limits(self) -> None:
        cpu = time.clock_gettime(self._cpu_clock)
        if cpu - self._cpu_at_start > self._timeout:
            self._stop(f"{limits.TIME_LIMIT}: over {self._timeout:g} s of CPU")
        now = time.monotonic()
        if now - self._last_poll < POLL_SECONDS:
            return
        # Wall time is counted in polls, so that a pause of the whole machine is not held against the program.
        self._polls += 1
        if cpu - self._cpu_at_last_poll < _MIN_BUSY_SHARE * POLL_SECONDS:
            self._idle_polls += 1
        self._last_poll = now
        self._cpu_at_last_poll = cpu
        idle_seconds = self._idle_polls * POLL_SECONDS
        wall_seconds = self._polls * POLL_SECONDS
        if idle_seconds > 2 * self._timeout + 2 or wall_seconds > limits.max_wall_seconds(self._timeout):
            self._stop(f"{limits.TIME_LIMIT}: asleep or blocked")

    def _stop(self, reason: str) -> NoReturn:
        self.running = False
        self.stop_reason = reason
        raise ProgramStopped(reason)


def _exit_without_verdict() -> NoReturn:
    """End the test runner. The trainer then blames the sandbox, and not the program."""
    os.write(2, b"the program's process could not start, or was killed from outside the sandbox\n")
    os._exit(1)
