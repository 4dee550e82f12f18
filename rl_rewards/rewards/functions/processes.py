"""Calling a function in worker processes, where it has a main thread and can be killed."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rl_rewards.errors import RewardError, describe
from rl_rewards.runtime.loop import together
from rl_rewards.runtime.process import finalize
from rl_rewards.runtime.workers import WorkerDied, WorkerPool, WorkerProcess

START_SECONDS = 600  # A worker may take this long to import what the function needs.

# The script is run through runpy, because its folder would otherwise come first on the path.
_MAIN = (
    f"import runpy; runpy.run_path({str(Path(__file__).with_name('process_main.py'))!r}, None, '__main__')"
)


class FunctionProcesses:
    """Keeps `count` processes, and starts as many again if calls are made beside stalled ones."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self._count = count
        self._pool = WorkerPool(partial(_FunctionWorker, _pickled(function, "the function")), 2 * count)
        finalize(self, self._pool.stop)

    async def start(self) -> None:
        await together(self._pool.run(_FunctionWorker.wait_until_ready) for _ in range(self._count))

    async def call(self, argument: Any, timeout: float | None) -> Any:
        """Call the function. Starting a process and importing modules do not count towards the timeout.

        A process whose call times out or is cancelled is killed.
        """
        request = _pickled(argument, "a sample")
        return _result(*await self._pool.run(lambda worker: worker.ask(request, timeout)))

    def close(self) -> None:
        self._pool.close()


class _FunctionWorker(WorkerProcess):
    def __init__(self, function: bytes) -> None:
        super().__init__([sys.executable, "-c", _MAIN], os.environ, is_quiet=False)
        self._function: bytes | None = function  # It is dropped once it has been sent.

    def wait_until_ready(self) -> None:
        if self._function is None:
            return
        # A config may have loaded a module by its path, where the worker's own imports would not find it.
        module_files = {
            name: getattr(module, "__dict__", {}).get("__file__")
            for name, module in sys.modules.copy().items()
            if "." not in name
        }
        request = _pickled((os.getcwd(), sys.path, module_files, self._function), "the path")
        try:
            _result(*self._exchange(request, START_SECONDS))
        except asyncio.TimeoutError:
            raise RewardError(f"a worker took over {START_SECONDS} s to load the function") from None
        self._function = None

    def ask(self, request: bytes, timeout: float | None) -> tuple[Any, str | None]:
        self.wait_until_ready()
        return self._exchange(request, timeout)

    def _exchange(self, request: bytes, timeout: float | None) -> tuple[Any, str | None]:
        try:
            with Connection(os.dup(self.channel.fileno())) as connection:
                connection.send_bytes(request)
                # The worker sends None at each import, which restarts the timeout. Otherwise a function
                # that imports a large library would time out in each new worker, on right answers too.
                imports_end = time.monotonic() + START_SECONDS
                while connection.poll(timeout):
                    reply = connection.recv()
                    if reply is not None:
                        return reply
                    if time.monotonic() > imports_end:
                        break
        except (EOFError, OSError):
            raise WorkerDied("the function's worker process died") from None
        raise asyncio.TimeoutError


def _pickled(value: Any, what: str) -> bytes:
    import cloudpickle  # Unlike pickle, it sends the code of a notebook's or a script's functions.

    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise RewardError(f"{what} cannot be sent to a worker process: {describe(error)}") from error


def _result(value: Any, traceback: str | None) -> Any:
    if traceback is not None:
        raise RewardError(value) from RuntimeError(f"in a worker process:\n{traceback}")
    return value
