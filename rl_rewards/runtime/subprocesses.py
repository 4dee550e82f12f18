"""Calling a function in other processes, where it has a main thread and can be killed.

They are plain subprocesses: `multiprocessing` refuses a daemon parent, and would run the user's script again.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rl_rewards.errors import RewardError, describe
from rl_rewards.runtime.loop import in_thread
from rl_rewards.runtime.process import finalize

START_SECONDS = 600  # to import what the function needs

_SCRIPT = Path(__file__).with_name("subprocess_main.py")


class Subprocesses:
    """Starts a process for a call that finds none idle, and keeps up to `count`."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self._function, self._count = _pickled(function, "the function"), count
        self._idle: list[_Subprocess] = []
        self._all: set[_Subprocess] = set()

    def start(self) -> None:
        starting = [self._launch() for _ in range(self._count)]
        for process in starting:
            process.wait_until_ready()
        self._idle += starting

    async def call(self, argument: Any, timeout: float | None) -> Any:
        """The time to start a process does not count. One that times out or is cancelled is killed."""
        request = _pickled(argument, "a sample")
        process = self._take_idle()
        try:
            if process is None:
                process = await in_thread(self._launch)
                await in_thread(process.wait_until_ready)
            reply = await asyncio.wait_for(in_thread(process.ask, request), timeout)
        except BaseException:
            if process:
                self._end(process)
            raise
        if len(self._idle) < self._count:
            self._idle.append(process)
        else:
            self._end(process)
        return _result(*reply)

    def close(self) -> None:
        self._count = 0
        for process in list(self._all):
            self._end(process)

    def _take_idle(self) -> "_Subprocess | None":
        while self._idle:
            if (process := self._idle.pop()).is_alive:
                return process
            self._end(process)
        return None

    def _launch(self) -> "_Subprocess":
        process = _Subprocess(self._function)
        self._all.add(process)
        if not self._count:
            self._end(process)
            raise RewardError("the reward was closed during the call")
        return process

    def _end(self, process: "_Subprocess") -> None:
        self._all.discard(process)
        process.kill()


class _Subprocess:
    def __init__(self, function: bytes) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # Through runpy, or the script's folder would come first on the path. Its prints are not ours.
            command = [
                sys.executable,
                "-c",
                f"import runpy; runpy.run_path({str(_SCRIPT)!r}, None, '__main__')",
            ]
            self._process = subprocess.Popen(
                [*command, str(os.getpid()), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.kill = finalize(self, _kill, self._process)
        self._connection = Connection(ours.detach())
        files = {
            name: getattr(module, "__dict__", {}).get("__file__")
            for name, module in sys.modules.copy().items()
        }
        self._connection.send(
            (sys.path, {name: file for name, file in files.items() if file and "." not in name})
        )
        self._connection.send_bytes(function)

    @property
    def is_alive(self) -> bool:
        return not self._connection.poll()  # an idle one has nothing to say but its end

    def wait_until_ready(self) -> None:
        if not self._connection.poll(START_SECONDS):
            raise RewardError(f"a worker process took over {START_SECONDS} s to load the function")
        _result(*self.ask(None))

    def ask(self, request: bytes | None) -> tuple[Any, str | None]:
        try:
            if request is not None:
                self._connection.send_bytes(request)
            return self._connection.recv()
        except (EOFError, OSError):
            raise RewardError("the function's worker process died") from None


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _pickled(value: Any, what: str) -> bytes:
    import cloudpickle  # it sends the code of a notebook's or a script's functions

    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise RewardError(f"{what} cannot be sent to a worker process: {describe(error)}") from error


def _result(value: Any, traceback: str | None) -> Any:
    if traceback is not None:
        raise RewardError(value) from RuntimeError(f"in a worker process:\n{traceback}")
    return value
