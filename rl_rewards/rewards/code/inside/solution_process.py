"""The process that runs the policy's program.

The program can change anything in this process, so the test runner trusts nothing that it sends.
"""

import atexit
import builtins
import gc
import marshal
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from rl_rewards.rewards.code.inside.bridge.endpoint import Endpoint
from rl_rewards.rewards.code.inside.bridge.surroundings import ProgramSurroundings
from rl_rewards.rewards.code.inside.channel import Channel

_STANDARD_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_builtin_open = open


class SolutionProcess(Endpoint):
    """It is built once, before the fork, since each page that a child touches must be copied."""

    def __init__(self) -> None:
        super().__init__(holds_tests=False)
        self.connect(Channel(-1))
        self._module = _new_module("solution")
        self._streams = _open_streams()
        self._surroundings: ProgramSurroundings | None = None
        self.operations |= {
            "share surroundings": self._share_surroundings,
            "load": self._load_module,
            "call": self._call_function,
            "run": _run_script,
            "import": import_module,
            "catch up": lambda: None,
        }

    def main(self, channel: int, stdin: int, stdout: int, devnull: int) -> None:
        """Answer the test runner's requests until this process is killed."""
        for number, descriptor in enumerate((stdin, stdout, devnull)):
            os.dup2(descriptor, number)  # The inherited standard error goes to the trainer.
        vars(sys).update(self._streams, argv=["solution.py"])
        vars(builtins).update(self._streams, open=_open_file_or_stream)  # The names of `sys` are preloaded.
        sys.modules["solution"] = self._module
        self.translator.number_keys_from(os.getpid())
        self.channel.descriptor = channel
        self.channel.send_bytes(b"")  # This says that the process is confined.
        self.serve()

    def before_message(self) -> None:
        with suppress(Exception):
            self._streams[
                "stdout"
            ].flush()  # A test may read what the program printed as soon as the message arrives.
        if self._surroundings:
            self._surroundings.send_changes()

    def _share_surroundings(self, features: tuple[str, ...]) -> None:
        self._surroundings = ProgramSurroundings(self, self._module, features)

    def _load_module(self, code: tuple[Any, ...], names: Any, twin_names: Any) -> tuple[Any, ...]:
        """Run the prompt's helpers and the program. Return each of `names` that it has, with its value."""
        prelude, source, epilogue = code
        namespace, twins = vars(self._module), self.translator.twins
        with suppress(Exception):
            exec(prelude, namespace)
        twins.update((name, namespace[name]) for name in twin_names if name in namespace)
        with suppress(SystemExit):  # Whatever the program defined before it exited is still tested.
            exec(compile(source, "solution.py", "exec", dont_inherit=True), namespace)
        for name, statement in epilogue:
            with suppress(ImportError, KeyError):
                if name not in namespace:
                    imported: dict[str, Any] = {}
                    exec(statement, imported)
                    namespace[name] = imported[name]
        for name, from_prompt in twins.items():
            # The program's own version of a prompt's class takes its place, if it can hold the same data.
            if bool(getattr(namespace.get(name), "__dictoffset__", 0)) == bool(from_prompt.__dictoffset__):
                twins[name] = namespace.get(name, from_prompt)

        found = tuple((name, namespace[name]) for name in names if name in namespace)
        for name, value in found:
            if callable(value):
                # With the name as the key, the tests' proxies still work after this process is replaced.
                self.translator.export(value, key=name)
        return found

    def _call_function(self, name: str, marshalled_arguments: bytes) -> Any:
        """Call the method of that name on a new `Solution`, or else the function."""
        namespace = vars(self._module)
        method = getattr(namespace["Solution"](), name, None) if "Solution" in namespace else None
        if method is None and name not in namespace:
            raise AttributeError(f"the program does not define '{name}'")
        return (method or namespace[name])(*marshal.loads(marshalled_arguments))


def _run_script(source: str) -> None:
    """Run the program as `__main__`."""
    module = sys.modules["__main__"] = _new_module("__main__")
    try:
        exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise

    # The rest imitates the interpreter's shutdown, during which a program may still print.
    if threading.active_count() > 1:
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__):
        if stream and not getattr(stream, "closed", False):
            stream.flush()
    vars(module).clear()  # This flushes the files that the program left open.
    gc.collect()


def _new_module(name: str) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(__file__="solution.py", __builtins__=builtins)
    return module


def _open_streams() -> dict[str, Any]:
    """Return streams on the standard descriptors, under their names in `sys`."""
    streams = {}
    for number, name, mode in ((0, "stdin", "r"), (1, "stdout", "w"), (2, "stderr", "w")):
        stream = _builtin_open(number, mode, encoding="utf-8", errors="surrogateescape", closefd=False)
        streams[name] = streams[f"__{name}__"] = stream
    return streams


def _open_file_or_stream(file: Any, *arguments: Any, **options: Any) -> Any:
    """Stand in for `open`. Paths such as /dev/stdin lead through /proc, which the program cannot see."""
    if isinstance(file, str) and file in _STANDARD_STREAMS:
        file = os.dup(_STANDARD_STREAMS[file])
    return _builtin_open(file, *arguments, **options)
