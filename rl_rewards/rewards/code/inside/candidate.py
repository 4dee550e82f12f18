"""The child that runs the policy's program. Nothing that it says is trusted."""

import atexit
import builtins
import copy
import functools
import gc
import os
import random
import sys
import threading
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any

from rl_rewards.rewards.code.inside.bridge import Bridge
from rl_rewards.rewards.code.inside.wire import Wire

RECURSION_LIMIT = 50_000
_open = open
_STANDARD_FILES = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}


def _open_standard_files_too(file: Any, *arguments: Any, **options: Any) -> Any:
    """Their names lead through /proc, which the program cannot see."""
    if isinstance(file, str) and file in _STANDARD_FILES:
        file = os.dup(_STANDARD_FILES[file])
    return _open(file, *arguments, **options)


@functools.cache
def _event_loop() -> Any:
    import asyncio  # here, since it would make every fork dearer

    return asyncio.new_event_loop()


class Candidate(Bridge):
    def __init__(self, channel: int, stdin: int, stdout: int, null: int) -> None:
        super().__init__(Wire(channel))
        self._standard = (stdin, stdout, null)
        self._module = ModuleType("solution")
        self._code: CodeType | None = None
        self.operations |= {"load": self._load, "get": self._get, "run": self._run, "deepcopy": copy.deepcopy}
        self.operations["await"] = lambda coroutine: _event_loop().run_until_complete(coroutine)

    def serve(self) -> None:
        builtins.open = _open_standard_files_too
        self.wire.send("confined")
        while True:
            self.answer(*self.receive()[1])

    def send(self, message: list[Any]) -> None:
        with suppress(Exception):
            sys.stdout.flush()
        super().send(message)

    def _load(self, prelude: str, source: str) -> list[str]:
        """Import the program, after what the prompt defines. Returns the names that it has."""
        self._begin(self._module)
        names = vars(self._module)
        with suppress(Exception):
            exec(prelude, names)
        with suppress(SystemExit):  # what it has defined by then is still put to the tests
            exec(compile(source, "solution.py", "exec", dont_inherit=True), names)
        for name, value in names.items():
            if callable(value):
                self.lend(value, name)  # by name, so that the tests' handles outlive a restart
        return [name for name in names if not name.startswith("__")]

    def _get(self, name: str) -> Any:
        return vars(self._module)[name]

    def _run(self, source: str | None) -> None:
        """Run the program as a script, and end as the interpreter would. None runs the last one again."""
        if source is not None:
            self._code = compile(source, "solution.py", "exec", dont_inherit=True)
        else:
            random.seed(0)  # as it is in a fresh process
        assert self._code
        module = ModuleType("__main__")
        self._begin(module)
        try:
            exec(self._code, vars(module))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        while others := [
            t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()
        ]:
            others[0].join()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.__stdout__):
            if stream and not getattr(stream, "closed", False):
                stream.flush()
        vars(module).clear()  # which flushes the files that it left open
        gc.collect()

    def _begin(self, module: ModuleType) -> None:
        # The last run's streams go first: one of them may close its descriptor as it dies.
        sys.stdin = sys.stdout = sys.stderr = None
        for number, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
            os.dup2(self._standard[number], number)
            stream = _open(number, mode, encoding="utf-8", errors="surrogateescape", closefd=False)
            vars(sys)[name] = vars(sys)[f"__{name}__"] = vars(builtins)[name] = stream
        module.__file__ = "solution.py"
        vars(module)["__builtins__"] = builtins
        sys.modules[module.__name__] = module
        sys.argv = [module.__file__]
        sys.setrecursionlimit(RECURSION_LIMIT)
