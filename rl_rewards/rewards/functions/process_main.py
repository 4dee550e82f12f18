"""A script that calls one function for its parent, on its main thread. See `processes.py`."""

import asyncio
import importlib.util
import inspect
import os
import pickle
import select
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class _LoadedFiles:
    """Finds, as a last resort, the modules that the parent loaded by their paths."""

    def __init__(self, files: Mapping[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any) -> Any:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None


class _ImportReporter:
    """Tells the parent of each module that is imported for the first time. It finds none itself."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._process = connection, os.getpid()
        self._reported: set[str] = set()  # A failed import may be tried again in every turn of a loop.

    def find_spec(self, name: str, *_: Any) -> None:
        # Only the thread that sends the results may write to the connection.
        is_sender = os.getpid() == self._process and threading.current_thread() is threading.main_thread()
        if is_sender and name not in self._reported:
            self._reported.add(name)
            self._connection.send(None)


def _watch(descriptor: int, worker: int) -> None:
    """Kill the worker and all that it started, once the parent hangs up or the worker ends.

    This is a process, not a thread, since native code that is stuck would stop a thread too.
    """
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    while not hang_up.poll(100) and not os.waitpid(worker, os.WNOHANG)[0]:
        pass
    os.killpg(0, signal.SIGKILL)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _load(surroundings: tuple[str, list[str], Mapping[str, str | None], bytes]) -> Any:
    folder, sys.path[:], files, function = surroundings
    os.chdir(folder)
    sys.meta_path.append(_LoadedFiles(files))
    return pickle.loads(function)


def _serve(connection: Connection) -> None:
    function, loop = None, asyncio.new_event_loop()
    sys.meta_path.insert(0, _ImportReporter(connection))
    while True:
        request = connection.recv_bytes()
        try:
            if function is None:
                function, result = _load(pickle.loads(request)), None
            else:
                result = function(pickle.loads(request))
                if inspect.isawaitable(result):
                    result = loop.run_until_complete(_awaited(result))
            sys.stdout.flush()  # The process ends by being killed, which would lose what is buffered.
            connection.send((result, None))
        except BaseException as error:
            connection.send((f"{type(error).__name__}: {error}", traceback.format_exc()))


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    if worker := os.fork():
        _watch(descriptor, worker)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))
