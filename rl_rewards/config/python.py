"""`type: python`: a user's own reward, named in a config."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, field, fields
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_rewards.compose.base import PassThrough
from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import Tree
from rl_rewards.errors import UsageError, describe, suggest
from rl_rewards.functions.reward import as_reward


@settings
class PythonReward(PassThrough):
    """`path` is `module:name` or `file.py:name`, for a reward, a `Reward` subclass or a function.

    A subclass or a factory is called with `args`. Only the path is pickled; each process imports it.
    """

    path: str
    args: Mapping[str, Any] | None = None
    folder: InputFile = field(default_factory=Path.cwd)
    _: KW_ONLY
    # The options of `as_reward`, for a function. It checks them.
    style: Any = None
    timeout: Any = 600
    on_timeout: Any = None
    processes: Any = None
    concurrency: Any = None
    needs_reference: Any = None
    parts: Any = None
    batch: Any = None
    shape: Any = None

    def __post_init__(self) -> None:
        self.reference_column = self.reference_column or self.reward.reference_column

    @property
    def traits(self) -> Traits:
        # An audit's changes to the reward would not survive being pickled as a path.
        is_changed = any(node.traits.audited_as for node in Tree(self.reward))
        return Traits(parts={"": self.reward}, audited_as=self.reward if is_changed else None)

    @cached_property
    def reward(self) -> Reward:  # type: ignore[override]
        module_name, _, name = self.path.rpartition(":")
        if not module_name or not name:
            raise UsageError(f"path must look like module:name, not '{self.path}'")
        try:
            module = _import(module_name, self.folder)
            if not hasattr(module, name):
                public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
                raise UsageError(f"{module_name} has no '{name}'. {suggest(name, public)}")
            target = getattr(module, name)
            if inspect.isclass(target) or self.args is not None:
                target = target(**self.args or {})
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"could not load {self.path}: {describe(error)}") from error
        if not callable(target):
            raise UsageError(f"{self.path} is a {type(target).__name__}, not a reward or a function")
        options = {f.name: getattr(self, f.name) for f in fields(self) if f.type is Any}
        given = {name: value for name, value in options.items() if value != getattr(PythonReward, name)}
        if not isinstance(target, Reward):
            return as_reward(target, reference_column=self.reference_column, **given)
        if given:
            raise UsageError(f"{', '.join(given)} is for a function, but {self.path} is already a reward")
        return target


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
