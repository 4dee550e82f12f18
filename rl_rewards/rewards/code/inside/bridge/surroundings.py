"""What a test sets up around a call: seeds, variables, the working folder, patches and listeners.

Before each message, a side sends whatever it has changed. Patches and listeners go only to the program.
"""

import builtins
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from os import chdir, environ, getcwd
from random import getstate, setstate
from sys import modules
from types import ModuleType
from typing import Any, NamedTuple

from rl_rewards.rewards.code.inside.bridge.proxies import remote_module
from rl_rewards.rewards.code.inside.bridge.translator import global_name

_ABSENT = object()


# The state that each process has its own copy of


class _State(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


def _read_variables() -> tuple[tuple[str, str], ...]:
    # pytest keeps the test's name in a variable, with its parameters and so its expected values.
    return tuple(pair for pair in environ.items() if not pair[0].startswith("PYTEST_"))


def _write_variables(variables: Any) -> None:
    for name, _ in _read_variables():
        del environ[name]
    environ.update(pair for pair in variables if not pair[0].startswith("PYTEST_"))


def _read_folder() -> str | None:
    with suppress(OSError):  # The folder may have been deleted.
        return getcwd()
    return None


def _write_folder(folder: str) -> None:
    with suppress(OSError):
        chdir(folder)


def _numpy_generator() -> Any:
    return import_module("numpy.random.mtrand")._rand


def _read_numpy() -> tuple[Any, ...] | None:
    if not hasattr(modules.get("numpy.random"), "seed"):
        return None
    name, key, *rest = _numpy_generator().get_state()
    return (name, key.tobytes(), *rest)


def _write_numpy(state: tuple[Any, ...]) -> None:
    name, key, *rest = state
    _numpy_generator().set_state((name, list(memoryview(key).cast("I")), *rest))


_STATES = {
    "variables": _State(_read_variables, _write_variables),
    "folder": _State(_read_folder, _write_folder),
}
# These are shared only if the tests seed them. Otherwise the program could choose the tests' random inputs.
_GENERATORS = {"random": _State(getstate, setstate), "numpy": _State(_read_numpy, _write_numpy)}


class _Side:
    def __init__(self, endpoint: Any, features: Collection[str]) -> None:
        self._endpoint = endpoint
        self._states = _STATES | _GENERATORS if "seed" in features else _STATES
        self._known = self._read_states()
        endpoint.operations["set states"] = self._set_states

    def _read_states(self) -> dict[str, Any]:
        return {name: state.read() for name, state in self._states.items()}

    def _changed_states(self) -> tuple[tuple[str, Any], ...]:
        known, self._known = self._known, self._read_states()
        return tuple(pair for pair in self._known.items() if pair[1] not in (None, known[pair[0]]))

    def _set_states(self, states: Any) -> None:
        for name, value in states:
            self._states[name].write(value)
            self._known[name] = self._states[name].read()


# The tests' side


class _Patch:
    """An attribute of a module or of a library's class that a test has set."""

    def __init__(self, target: Any, name: str) -> None:
        self.target, self.name = target, name
        self.original = self.sent = self.current()

    def current(self) -> Any:
        return vars(self.target).get(self.name, _ABSENT)


class TestSurroundings(_Side):
    """`features` names what the tests use, out of "mock", "seed", "warnings" and "logging"."""

    def __init__(self, endpoint: Any, module: ModuleType, features: Collection[str]) -> None:
        super().__init__(endpoint, features)
        self._module, self._features = module, features
        self._initial = self._known | dict.fromkeys(_GENERATORS)  # The program's generators start elsewhere.
        self._patches: dict[tuple[int, str], _Patch] = {}
        self._loggers: tuple[Any, ...] = ()
        self._sends_warnings = False

        for stream in ("stdin", "stderr"):  # Standard output comes back through a file, which is faster.
            self.watch(sys, stream)
        vars(module).update(setattr=self._setattr, _watched_=self.watch)
        patchers = [import_module("unittest.mock")] if "mock" in features else []
        for patcher in filter(None, [*patchers, modules.get("_pytest.monkeypatch")]):
            vars(patcher).update(setattr=self._setattr, delattr=self._delattr)
        sys.meta_path.insert(0, _SharedPyplot(endpoint))

    def watch(self, target: Any, name: str) -> Any:
        """Follow an attribute that is about to be set, if the program has its own copy of the target."""
        if (id(target), name) not in self._patches and (target is self._module or global_name(target)):
            self._patches[id(target), name] = _Patch(target, name)
        return target

    def restart(self) -> None:
        """Send everything again, to a new process."""
        self._known, self._loggers, self._sends_warnings = dict(self._initial), (), False
        for patch in self._patches.values():
            patch.sent = patch.original

    def send_changes(self) -> None:
        # All is marked as sent first, because each request comes back here before it goes.
        states, patches = self._changed_states(), self._changed_patches()
        requests: list[tuple[str, Any]] = []
        if states:
            requests.append(("set states", states))
        if "warnings" in self._features and not self._sends_warnings:
            self._sends_warnings = True
            requests.append(("send warnings", _warn))
        if "logging" in self._features and (loggers := _heard_loggers()) != self._loggers:
            self._loggers = loggers
            requests.append(("send logs", (loggers, _log)))
        if patches:
            requests.append(("patch", patches))
        for request in requests:
            self._endpoint.request(*request)

    def _changed_patches(self) -> tuple[Any, ...]:
        changes = []
        for patch in list(self._patches.values()):
            value = patch.current()
            if value is not patch.sent:
                patch.sent = value
                action = "restore" if value is patch.original else "delete" if value is _ABSENT else "set"
                # Tests that were written to follow the program in one file patch its names as their own.
                target = None if patch.target is self._module else patch.target
                changes.append((target, patch.name, action, value if action == "set" else None))
        return tuple(changes)

    def _setattr(self, target: Any, name: str, value: Any) -> None:
        builtins.setattr(self.watch(target, name), name, value)

    def _delattr(self, target: Any, name: str) -> None:
        builtins.delattr(self.watch(target, name), name)


def _warn(message: str, category: type) -> None:
    import_module("warnings").warn(str(message), category)


def _heard_loggers() -> tuple[tuple[str, int, bool], ...]:
    """Return the name and settings of each logger that a test listens to."""
    logging = import_module("logging")
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return tuple(
        (name, logger.getEffectiveLevel(), logger.propagate)
        for name, logger in loggers.items()
        if any(type(handler) is not logging.NullHandler for handler in getattr(logger, "handlers", ()))
    )


def _log(listener: str, name: str, level: int, message: str) -> None:
    logging = import_module("logging")
    record = logging.LogRecord(str(name), int(level), "solution.py", 0, str(message), None, None)
    for handler in logging.root.getChild(listener).handlers if listener else logging.root.handlers:
        if record.levelno >= handler.level:
            handler.handle(record)


class _SharedPyplot:
    """An import hook. pyplot keeps the current figure, so the tests use the program's and not their own."""

    def __init__(self, endpoint: Any) -> None:
        self._endpoint = endpoint

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "matplotlib.pyplot" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return remote_module(self._endpoint, spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


# The program's side


class ProgramSurroundings(_Side):
    def __init__(self, endpoint: Any, module: ModuleType, features: Collection[str]) -> None:
        super().__init__(endpoint, features)
        self._module = module
        self._originals: dict[tuple[int, str], Any] = {}
        self._heard: list[tuple[Any, ...]] = []  # These are loggers, with our handler and their own settings.
        endpoint.operations |= {
            "patch": self._patch,
            "send warnings": self._send_warnings,
            "send logs": self._send_logs,
        }

    def send_changes(self) -> None:
        if changed := self._changed_states():
            self._endpoint.request("set states", changed)

    def _patch(self, patches: Any) -> None:
        for target, name, action, value in patches:
            target = self._module if target is None else target
            original = self._originals.setdefault((id(target), name), vars(target).get(name, _ABSENT))
            if action == "restore":
                del self._originals[id(target), name]
            new = {"set": value, "restore": original, "delete": _ABSENT}[action]
            if new is not _ABSENT:
                setattr(target, name, new)
            elif name in vars(target):
                delattr(target, name)

    def _send_warnings(self, warn: Callable[..., None]) -> None:
        warnings = import_module("warnings")
        warnings.simplefilter("always")
        vars(warnings)["showwarning"] = lambda message, category, *_: warn(str(message), category)

    def _send_logs(self, request: Any) -> None:
        logging, (listeners, log) = import_module("logging"), request
        for logger, handler, level, propagates in self._heard:
            logger.removeHandler(handler)
            logger.propagate = propagates
            logger.setLevel(level)
        self._heard = []
        for name, level, propagates in listeners:
            logger, handler = logging.root.getChild(name) if name else logging.root, logging.Handler()
            handler.emit = partial(_send_record, log, name)
            self._heard.append((logger, handler, logger.level, logger.propagate))
            logger.addHandler(handler)
            logger.propagate = propagates
            logger.setLevel(level)


def _send_record(log: Callable[..., None], listener: str, record: Any) -> None:
    log(listener, record.name, record.levelno, record.getMessage())
