"""The examiner's view of the candidate: starting it, timing it, and distrusting what it sends."""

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
from rl_rewards.rewards.code.inside.bridge import Bridge
from rl_rewards.rewards.code.inside.limits import OUTPUT_BYTES, TICK_SECONDS
from rl_rewards.rewards.code.inside.wire import Oversized, Wire

_IDLE_SHARE = 0.01  # of a core. A program that uses less is asleep, not waiting its turn
# Their attributes lead to the tests' variables.
_REVEALING = (FrameType, CodeType, GeneratorType, CoroutineType, AsyncGeneratorType, ModuleType)


class Stopped(BaseException):
    """The program cannot go on, by its own doing. Not an `Exception`, which a test might catch."""


class Program(Bridge):
    def __init__(self, nursery: socket.socket, timeout: float) -> None:
        super().__init__(Wire(-1))
        self._nursery, self._timeout = nursery, timeout
        self.running = False
        self.stopped: str | None = None  # why, if that happened during this test
        self.status: int | None = None  # if it has ended by itself
        self.was_called = False
        self._descriptors: list[int] = []

    def start(self) -> None:
        """Replace the process, if there is one, with a fresh one."""
        for descriptor in self._descriptors:
            os.close(descriptor)
        self._nursery.send(b"start")
        pid, self._descriptors, _, _ = socket.recv_fds(self._nursery, 32, 3)
        channel, self._stdin, self._stdout = self._descriptors
        self._clock = ~int(pid) << 3 | 2  # as clock_getcpuclockid makes it: all of that process's threads
        try:
            Wire(channel).receive()
        except (EOFError, OSError):
            _give_up()
        os.set_blocking(channel, False)
        self.wire = Wire(channel, self._wait)
        self.running, self.status, self._shown = True, None, 0
        self.begin_test()

    def dismiss(self) -> bool:
        """End the sample. Returns whether the scratch folder overflowed."""
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._nursery.send(b"clear")
        overflowed = self._nursery.recv(32) == b"scratch"
        for descriptor in self._descriptors:
            os.close(descriptor)
        return overflowed

    def begin_test(self) -> None:
        self.stopped = None
        self._cpu_before = self._cpu_seen = time.clock_gettime(self._clock) if self.running else 0.0
        self._ticked, self._ticks, self._idle_ticks = time.monotonic(), 0, 0
        # These end the examiner, if what the program returned keeps the test itself busy.
        signal.setitimer(signal.ITIMER_PROF, 2 * self._timeout + 2)
        signal.setitimer(signal.ITIMER_REAL, 2 * limits.longest_wait(self._timeout))

    def set_input(self, data: bytes) -> None:
        for descriptor, content in ((self._stdin, data), (self._stdout, b"")):
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, content, 0)
            os.lseek(descriptor, 0, os.SEEK_SET)
        self._shown = 0

    def new_output(self) -> bytes:
        if (size := os.fstat(self._stdout).st_size) >= OUTPUT_BYTES:
            self._stop(limits.OUTPUT)
        start, self._shown = self._shown, size
        return os.pread(self._stdout, size - start, start) if size > start else b""

    def send(self, message: list[Any]) -> None:
        if not self.running:
            self._stop(self.stopped or f"{limits.EXCEPTION}: the program had ended")
        self.was_called |= message[:2] == ["ask", "call"]
        with self._distrusting():
            super().send(message)

    def receive(self, operands: tuple[Any, ...] = ()) -> tuple[str, Any]:
        with self._distrusting():
            message = super().receive(operands)
        self._watch()
        if sys.stdout is not sys.__stdout__:  # a test is capturing what is printed
            sys.stdout.write(self.new_output().decode(errors="replace"))
        elif message[0] == "raise" and os.fstat(self._stdout).st_size >= OUTPUT_BYTES:
            self._stop(limits.OUTPUT)
        return message

    def perform(self, operation: str, operands: list[Any]) -> Any:
        """The program may use what a test passed to it, but not look behind it."""
        if operation in ("getattr", "setattr"):
            target, name = operands[:2]
            if isinstance(target, _REVEALING) or (name.startswith("_") and name != "__name__"):
                raise AttributeError(name)
        return super().perform(operation, operands)

    @contextmanager
    def _distrusting(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self._find_out_why_it_ended()
        except Oversized:
            self._stop(limits.OUTPUT)
        except MemoryError:
            self._stop(limits.MEMORY)
        except Exception:
            self._stop(f"{limits.WRONG}: the program sent something that is not a value")

    def _find_out_why_it_ended(self) -> NoReturn:
        self._watch()
        self.running = False
        self._nursery.send(b"end")
        ending = self._nursery.recv(32)
        if ending == b"scratch":
            self._stop(limits.SCRATCH)
        if ending == b"alive":
            self._stop(f"{limits.EXCEPTION}: the program closed the descriptor that it is called on")
        if (status := int(ending)) == -signal.SIGKILL:  # which nothing in the sandbox can send
            _give_up()
        self.status = status
        how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        self._stop(f"{limits.EXCEPTION}: the program ended ({how})")

    def _wait(self, writing: bool) -> None:
        channel = [self.wire.descriptor]
        while not any(
            select.select([] if writing else channel, channel if writing else [], [], TICK_SECONDS)
        ):
            self._watch()
        if time.monotonic() - self._ticked > TICK_SECONDS:
            self._watch()

    def _watch(self) -> None:
        cpu = time.clock_gettime(self._clock)
        if cpu - self._cpu_before > self._timeout:
            self._stop(f"{limits.TIME}: over {self._timeout:g} s of CPU")
        if (now := time.monotonic()) - self._ticked < TICK_SECONDS:
            return
        # Ticks are counted, so time in which the whole machine stood still is not held against the program.
        self._ticks += 1
        self._idle_ticks += cpu - self._cpu_seen < _IDLE_SHARE * TICK_SECONDS
        self._ticked, self._cpu_seen = now, cpu
        asleep = self._idle_ticks * TICK_SECONDS > 2 * self._timeout + 2
        if asleep or self._ticks * TICK_SECONDS > limits.longest_wait(self._timeout):
            self._stop(f"{limits.TIME}: asleep or blocked")

    def _stop(self, why: str) -> NoReturn:
        self.running, self.stopped = False, why
        raise Stopped(why)


def _give_up() -> NoReturn:
    """The sandbox is at fault. The trainer sees an examiner that left no verdict."""
    os.write(2, b"the program's process could not start, or was killed from outside the sandbox\n")
    os._exit(1)
