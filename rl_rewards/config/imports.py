"""Finding a user's own code by the name that a config gives it."""

import importlib
import importlib.util
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_rewards.core.groups import digest
from rl_rewards.errors import UsageError, describe, suggest
from rl_rewards.runtime.process import fork_safe


def import_named(path: str, folder: Path) -> Any:
    """`path` is `module:name` or `file.py:name`."""
    module_name, _, name = path.rpartition(":")
    if not module_name or not name:
        raise UsageError(f"path must look like module:name, not '{path}'")
    try:
        module = _import(module_name, folder)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"could not load {path}: {describe(error)}") from error
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise UsageError(f"{module_name} has no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


@fork_safe
@dataclass(frozen=True)
class NamedFunction:
    """A setting that is a function. Only the path is pickled; each process imports it."""

    path: str
    folder: Path

    def __post_init__(self) -> None:
        if not callable(self._function):
            raise UsageError(f"{self.path} is a {type(self._function).__name__}, not a function")

    @cached_property
    def _function(self) -> Any:
        return import_named(self.path, self.folder)

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedFunction, (self.path, self.folder)


def _import(name: str, folder: Path) -> ModuleType:
    """Import from beside the config, else from the working directory, else as usual."""
    relative = name if name.endswith(".py") else name.replace(".", "/") + ".py"
    file = next((base / relative for base in (folder, Path.cwd()) if (base / relative).is_file()), None)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # for its own imports; last, so that it hides no installed package
    if file is None:
        return importlib.import_module(name)
    file = file.resolve()
    if not name.endswith(".py") and _origin(name) == file:
        return importlib.import_module(name)
    # The plain name leads elsewhere, as when two configs each have a rewards.py.
    unique = f"{file.stem}_{digest(str(file))}"
    if unique not in sys.modules:
        spec = importlib.util.spec_from_file_location(unique, file)
        assert spec and spec.loader
        sys.modules[unique] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[unique])
        except BaseException:
            del sys.modules[unique]
            raise
    return sys.modules[unique]


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None
