"""A script that calls one function for its parent, on its main thread. See `subprocesses.py`."""

import asyncio
import importlib.util
import inspect
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Awaitable, Mapping
from multiprocessing.connection import Connection
from typing import Any


class _LoadedFiles:
    """Finds, as a last resort, the modules that the parent loaded by their paths."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any) -> Any:
        return (
            importlib.util.spec_from_file_location(name, self._files[name]) if name in self._files else None
        )


def _watch(parent: int, worker: int) -> None:
    """In a process of its own, since stuck native code would stop a thread. It ends the whole group."""
    while os.getppid() == parent and not os.waitpid(worker, os.WNOHANG)[0]:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _serve(connection: Connection) -> None:
    sys.path[:], files = connection.recv()
    sys.meta_path.append(_LoadedFiles(files))
    function, loop = None, asyncio.new_event_loop()
    while True:
        request = connection.recv_bytes()
        try:
            if function is None:
                function, result = pickle.loads(request), None
            elif inspect.isawaitable(result := function(pickle.loads(request))):
                result = loop.run_until_complete(_awaited(result))
            connection.send((result, None))
        except BaseException as error:
            connection.send((f"{type(error).__name__}: {error}", traceback.format_exc()))


if __name__ == "__main__":
    parent, descriptor = map(int, sys.argv[1:])
    if worker := os.fork():
        os.close(descriptor)
        _watch(parent, worker)
    try:
        _serve(Connection(descriptor))
    except (EOFError, ConnectionError):
        os._exit(0)
