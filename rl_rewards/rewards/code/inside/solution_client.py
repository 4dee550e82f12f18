"""The test runner's connection to the solution process: it starts the process, times it, and distrusts it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from os import SEEK_SET, _exit, close, fstat, ftruncate, lseek, pread, pwrite, set_blocking, write
from select import select
from signal import SIGKILL, strsignal
from socket import recv_fds, socket
from time import thread_time
from typing import Any, NoReturn

from rl_rewards.rewards.code.inside import limits
from rl_rewards.rewards.code.inside.bridge import access
from rl_rewards.rewards.code.inside.bridge.endpoint import Endpoint, Message, ProgramStopped
from rl_rewards.rewards.code.inside.bridge.operators import Operators
from rl_rewards.rewards.code.inside.bridge.surroundings import TestSurroundings
from rl_rewards.rewards.code.inside.channel import Channel, MessageTooLarge
from rl_rewards.rewards.code.inside.clock import Clock
from rl_rewards.rewards.code.inside.job import Job
from rl_rewards.rewards.code.inside.limits import MAX_OUTPUT_BYTES, POLL_SECONDS


class SolutionClient(Endpoint):
    max_message_bytes = MAX_OUTPUT_BYTES

    def __init__(self, fork_server: socket, job: Job) -> None:
        super().__init__(holds_tests=True)
        self._fork_server = fork_server
        self._descriptors: list[int] = []
        self._pending: list[str] = []  # These are the requests that the program has yet to answer.
        self._expects_stop_iteration = "StopIteration" in job.get("features", ())
        self.clock = Clock(job["timeout"], job["total_timeout"])
        self.operators = Operators(self.translator, job["source"], job.get("asserting_lines", ()))
        self.surroundings: TestSurroundings | None = None
        self.running = False
        self.stop_reason: str | None = None  # Set if the program stopped during the current test.
        self.exit_status: int | None = None  # Set if the process ended by itself.
        self.last_remote_error: BaseException | None = None
        self.was_called = False

    def start(self, empty_scratch: bool = False) -> None:
        """Start a new solution process, in place of the current one if there is one."""
        self._hang_up()
        self._fork_server.send(b"start afresh" if empty_scratch else b"start")
        pid, self._descriptors, _, _ = recv_fds(self._fork_server, 32, 3)
        channel, self._stdin, self._stdout = self._descriptors
        try:
            Channel(channel).receive_bytes(0)  # The process sends one message once it is confined.
        except (EOFError, OSError):
            _exit_without_verdict()
        set_blocking(channel, False)
        self.connect(Channel(channel, self._wait_until_ready))
        self.clock.follow(int(pid))
        self.running = True
        self.exit_status = None
        self._output_offset = 0
        self.begin_test()

    def close(self) -> bool:
        """End the sample. Return whether the scratch folder overflowed."""
        self.clock.stop()
        self.running = False
        self._fork_server.send(b"clean up")
        overflowed = self._fork_server.recv(32) == b"overflowed"
        self._hang_up()
        return overflowed

    def begin_test(self) -> None:
        """Give the program a new allowance of time."""
        self.stop_reason = None
        self.clock.begin_test()

    def set_input(self, data: bytes) -> None:
        """Put `data` on the program's standard input."""
        ftruncate(self._stdin, 0)
        pwrite(self._stdin, data, 0)
        lseek(self._stdin, 0, SEEK_SET)

    def read_new_output(self) -> bytes:
        """Return what the program has printed since the last call."""
        size = fstat(self._stdout).st_size
        if size >= MAX_OUTPUT_BYTES:
            self._stop(limits.OUTPUT_LIMIT)
        start, self._output_offset = self._output_offset, size
        return pread(self._stdout, size - start, start) if size > start else b""

    # Using the program

    def request(self, operation: str, *operands: Any) -> Any:
        self._pending.append(operation)
        try:
            return super().request(operation, *operands)
        except ProgramStopped:
            raise
        except BaseException as error:
            self.last_remote_error = self._acceptable(error, operation, operands)
            if fstat(self._stdout).st_size >= MAX_OUTPUT_BYTES:
                self._stop(limits.OUTPUT_LIMIT)
        finally:
            self._pending.pop()
            self._after_message()
        raise self.last_remote_error

    def operate(self, target: Any, name: str, start: type | None, /, *arguments: Any, **keywords: Any) -> Any:
        self.was_called = True
        unguarded = partial(super().operate, target)
        return self.operators.apply(
            target, name, arguments, lambda name, *operands: unguarded(name, start, *operands, **keywords)
        )

    def catch_up(self) -> None:
        """Learn what the program's threads have changed since its last message."""
        if self.running and self.peer_has_threads:
            self.request("catch up")

    def before_message(self) -> None:
        if self.surroundings and self.running:
            self.surroundings.send_changes()

    def perform(self, operation: str, operands: list[Any]) -> Any:
        self._after_message()
        if operation != "set states":
            if operation == "getattr" and self.translator.is_exported(operands[0]):
                censored = access.censored_attribute(*operands)
                if censored is not ...:
                    return censored
            access.check_request(self.translator, operation, operands)
        return super().perform(operation, operands)

    def _acceptable(self, error: BaseException, operation: str, operands: tuple[Any, ...]) -> BaseException:
        """Return the program's exception, or one in its place if it would steer the tests."""
        is_next = operation == "invoke" and operands[1] == "__next__"
        # A StopIteration would quietly end a test's own loop.
        ends_loop = isinstance(error, StopIteration) and not (is_next or self._expects_stop_iteration)
        is_ordinary = isinstance(error, Exception | SystemExit) or self.translator.is_exported(error)
        return error if is_ordinary and not ends_loop else RuntimeError(type(error).__name__)

    def _after_message(self) -> None:
        if not self.running:
            return
        if self.peer_has_threads and self.translator.has_exports:
            self.conversations.listen()  # A thread of the program's may call back while no test is waiting.
        printed = self.read_new_output() if self.surroundings else b""
        if printed and sys.stdout is not sys.__stdout__:  # A test is capturing it.
            sys.stdout.write(printed.decode(errors="replace"))

    # Exchanging messages

    def write_message(self, kind: str, values: list[Any]) -> None:
        with self._stop_on_error():
            started = thread_time()
            super().write_message(kind, values)
            self.clock.excuse_copying(thread_time() - started)

    def read_message(self) -> tuple[str, Message]:
        with self._stop_on_error():
            data = self.channel.receive_bytes(self.max_message_bytes)
            self.clock.note_progress()
            started = thread_time()
            conversation, message = self.decode(data)
            self.clock.excuse_copying(thread_time() - started)
            if not message.values or (message.kind == "raise" and not _is_exception(message.values[0])):
                raise TypeError
        self._enforce_time_limits()
        return conversation, message

    @contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        """Treat any error in exchanging a message as the program's fault."""
        if not self.running:
            self._stop(f"{limits.EXCEPTION}: the program had ended")
        try:
            yield
        except (EOFError, ConnectionError):
            self._stop_after_disconnect()
        except MessageTooLarge:
            self._stop(limits.OUTPUT_LIMIT)
        except MemoryError:
            self._stop(limits.MEMORY_LIMIT)
        except Exception as error:
            self._stop(f"{limits.WRONG_ANSWER}: a value cannot be copied ({type(error).__name__})")

    def _stop_after_disconnect(self) -> NoReturn:
        """Ask the fork server how the process ended, and stop with that reason."""
        self._enforce_time_limits()
        self._fork_server.send(b"wait")
        reply = self._fork_server.recv(32)
        if reply == b"overflowed":
            self._stop(limits.SCRATCH_LIMIT)
        if reply == b"alive":
            self._stop(f"{limits.EXCEPTION}: the program closed the descriptor that it is called on")
        status = int(reply)
        if status == -SIGKILL:  # Neither a program nor a test can send this signal.
            _exit_without_verdict()
        self.exit_status = status
        cause = f"exit status {status}" if status >= 0 else strsignal(-status)
        self._stop(f"{limits.EXCEPTION}: the program ended ({cause})")

    def _wait_until_ready(self, writing: bool) -> None:
        """Wait until the channel can be written or read, and enforce the time limits meanwhile."""
        to_read = [] if writing else [self.channel.descriptor]
        to_write = [self.channel.descriptor] if writing else []
        while True:
            is_ready = any(select(to_read, to_write, [], POLL_SECONDS))
            if not is_ready or self.clock.is_poll_due():  # A program that keeps sending data is always ready.
                self._enforce_time_limits()
            if is_ready:
                return

    def _enforce_time_limits(self) -> None:
        if not self.running:  # Another thread has stopped it.
            raise ProgramStopped(self.stop_reason)
        if self._pending and (reason := self.clock.exceeded_limit()):
            self._stop(reason)

    def _stop(self, reason: str) -> NoReturn:
        self.running = False
        self.stop_reason = self.stop_reason or reason
        raise ProgramStopped(self.stop_reason)

    def _hang_up(self) -> None:
        self.running = False
        if self._descriptors:
            self.conversations.wait_for_listener()
        while self._descriptors:
            close(self._descriptors.pop())


def _is_exception(value: Any) -> bool:
    return issubclass(type(value), BaseException)


def _exit_without_verdict() -> NoReturn:
    """End the test runner. The trainer then blames the sandbox, and not the program."""
    write(2, b"the program's process could not start, or was killed from outside the sandbox\n")
    _exit(1)
