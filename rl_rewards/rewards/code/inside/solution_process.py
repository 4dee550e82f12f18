"""The process that runs the policy's program.

The program can change anything in this process, so the test runner trusts nothing that it sends.
"""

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

from rl_rewards.rewards.code.inside.rpc import Channel, Endpoint

MAX_RECURSION_DEPTH = 50_000
_STANDARD_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_builtin_open = open


def main(channel: int, stdin: int, stdout: int, devnull: int) -> None:
    """Answer the test runner's requests until this process is killed."""
    os.dup2(devnull, 2)  # The inherited standard error goes to the trainer.
    SolutionProcess(channel, stdin, stdout, devnull).serve()


class SolutionProcess(Endpoint):
    def __init__(self, channel: int, stdin: int, stdout: int, devnull: int) -> None:
        super().__init__(Channel(channel))
        self._stream_descriptors = (stdin, stdout, devnull)
        self._module = ModuleType("solution")
        self._script: CodeType | None = None
        self.operations |= {
            "load": self._load_module,
            "get": self._get_global,
            "run": self._run_script,
            "deepcopy": copy.deepcopy,
            "await": lambda coroutine: _event_loop().run_until_complete(coroutine),
        }

    def serve(self) -> None:
        builtins.open = _open_file_or_stream
        self.channel.send("confined")
        while True:
            _, request = self.receive()
            self.handle_request(*request)
            del request  # The operands may be large, and would count against the next call's memory.

    def send(self, message: list[Any]) -> None:
        with suppress(Exception):
            sys.stdout.flush()  # A test may read what the program printed as soon as the message arrives.
        super().send(message)

    def _load_module(self, prelude: str, source: str) -> list[str]:
        """Run the prompt's helpers and then the program as the module `solution`. Return its names."""
        self._prepare_interpreter(self._module)
        namespace = vars(self._module)
        with suppress(Exception):
            exec(prelude, namespace)
        with suppress(SystemExit):  # Whatever the program defined before it exited is still tested.
            exec(compile(source, "solution.py", "exec", dont_inherit=True), namespace)
        for name, value in namespace.items():
            if callable(value):
                # With the name as the key, the tests' proxies still work after this process is replaced.
                self.export(value, key=name)
        return [name for name in namespace if not name.startswith("__")]

    def _get_global(self, name: str) -> Any:
        return vars(self._module)[name]

    def _run_script(self, source: str | None) -> None:
        """Run the program as `__main__`. If `source` is None, run the previous program again."""
        if source is not None:
            self._script = compile(source, "solution.py", "exec", dont_inherit=True)
        else:
            random.seed(0)  # A new process starts with this seed.
        assert self._script
        module = ModuleType("__main__")
        self._prepare_interpreter(module)
        try:
            exec(self._script, vars(module))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise

        # The rest imitates the interpreter's shutdown, during which a program may still print.
        while threads := _threads_to_join():
            threads[0].join()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.__stdout__):
            if stream and not getattr(stream, "closed", False):
                stream.flush()
        vars(module).clear()  # This flushes the files that the program left open.
        gc.collect()

    def _prepare_interpreter(self, module: ModuleType) -> None:
        """Open new standard streams, and set up `module` for the program to run in."""
        # The previous run's streams are dropped first, because a stream may close its descriptor as it dies.
        sys.stdin = sys.stdout = sys.stderr = None
        for number, name, mode in ((0, "stdin", "r"), (1, "stdout", "w"), (2, "stderr", "w")):
            os.dup2(self._stream_descriptors[number], number)
            stream = _builtin_open(number, mode, encoding="utf-8", errors="surrogateescape", closefd=False)
            vars(sys)[name] = stream
            vars(sys)[f"__{name}__"] = stream
            vars(builtins)[name] = stream  # The preloaded names include those of `sys`.
        module.__file__ = "solution.py"
        vars(module)["__builtins__"] = builtins
        sys.modules[module.__name__] = module
        sys.argv = [module.__file__]
        sys.setrecursionlimit(MAX_RECURSION_DEPTH)


def _threads_to_join() -> list[threading.Thread]:
    main_thread = threading.main_thread()
    return [thread for thread in threading.enumerate() if not thread.daemon and thread is not main_thread]


def _open_file_or_stream(file: Any, *arguments: Any, **options: Any) -> Any:
    """Stand in for `open`. Paths such as /dev/stdin lead through /proc, which the program cannot see."""
    if isinstance(file, str) and file in _STANDARD_STREAMS:
        file = os.dup(_STANDARD_STREAMS[file])
    return _builtin_open(file, *arguments, **options)


@functools.cache
def _event_loop() -> Any:
    import asyncio  # An import at the top of the file would make every fork slower.

    return asyncio.new_event_loop()
