"""A user's own rewards and functions, imported by the path that a config gives."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import build
from rl_rewards.errors import UsageError, describe, suggest
from rl_rewards.rewards.combine.base import PassThrough, combination_traits
from rl_rewards.rewards.functions.reward import as_reward
from rl_rewards.rewards.functions.styles import Parameters
from rl_rewards.runtime.process import fork_safe


@settings
class PythonReward(PassThrough):
    """The reward for `type: python`.

    `path` is `module:name` or `file.py:name`, and names a reward, a `Reward` subclass or a function.
    A subclass or a factory is called with `args`. A pickle holds only the path, and each process imports it.
    """

    path: str
    args: Mapping[str, Any] | None = None
    folder: InputFile = field(default_factory=Path.cwd)
    _: KW_ONLY
    # The fields typed `Any` are options for a function. `as_reward` gets them, and checks them itself.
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
        # An audit removes wrappers such as `Log`. Unpickling this reward would import them again,
        # so the audit works on the imported reward instead.
        has_wrappers = any(node.traits.audited_as for node in build(self.reward).walk())
        return combination_traits(parts={"": self.reward}, audited_as=self.reward if has_wrappers else None)

    @cached_property
    def reward(self) -> Reward:  # type: ignore[override]
        target = _import_object(self.path, self.folder)
        if self.args is not None and inspect.isfunction(target) and _needs_sample(target, self.args):
            raise UsageError(
                f"args is for a class, or a function that builds a reward, but {self.path} scores a sample. "
                "Bind its arguments with functools.partial in its file, and name the result in path."
            )
        if inspect.isclass(target) or self.args is not None:
            try:
                target = target(**(self.args or {}))
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(f"could not load {self.path}: {describe(error)}") from error
        if not callable(target):
            raise UsageError(f"{self.path} is a {type(target).__name__}, not a reward or a function")

        options = {}
        for setting in fields(self):
            if setting.type is Any and getattr(self, setting.name) != setting.default:
                options[setting.name] = getattr(self, setting.name)
        if not isinstance(target, Reward):
            return as_reward(target, reference_column=self.reference_column, **options)
        if options:
            raise UsageError(
                f"{', '.join(options)} is for a function, but {self.path} is already a reward. "
                "If it has the decorator, give the option there, as in @as_reward(timeout=5)."
            )
        return target


@fork_safe
@dataclass(frozen=True)
class NamedFunction:
    """A setting whose value is a function. A pickle holds only the path, and each process imports it."""

    path: str
    folder: Path

    def __post_init__(self) -> None:
        if not callable(self._function):
            raise UsageError(f"{self.path} is a {type(self._function).__name__}, not a function")

    @cached_property
    def _function(self) -> Any:
        return _import_object(self.path, self.folder)

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedFunction, (self.path, self.folder)


def source_file(named: PythonReward | NamedFunction) -> Path | None:
    """Return the file of the module that a path names, or None if the module has none."""
    module = _import_module(named.path.rpartition(":")[0], named.folder)
    file = getattr(module, "__file__", None)
    return Path(file) if file else None


def _needs_sample(function: Any, args: Mapping[str, Any]) -> bool:
    """Tell whether a function still lacks what it scores, in any of the styles, once it has `args`."""
    missing = set(Parameters(function).required) - set(args)
    return bool(missing & {"sample", "completions", "solution_str"})


def _import_object(path: str, folder: Path) -> Any:
    """Return the object at `module:name` or `file.py:name`."""
    module_name, _, name = path.rpartition(":")
    if not module_name or not name:
        raise UsageError(f"path must look like file.py:name or module:name, not '{path}'")
    try:
        module = _import_module(module_name, folder)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"could not load {path}: {describe(error)}") from error
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{module_name} has no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


def _import_module(name: str, folder: Path) -> ModuleType:
    """Import a module from `folder`, or else from the working directory, or else from Python's path."""
    # The module may import its neighbours. The folder goes last, so that it hides no installed package.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    is_file_name = name.endswith(".py")
    relative = name if is_file_name else name.replace(".", "/") + ".py"
    files = [base / relative for base in (folder, Path.cwd()) if (base / relative).is_file()]
    if not files:
        return importlib.import_module(name)
    file = files[0].resolve()
    if not is_file_name and _file_of_module(name) == file:
        return importlib.import_module(name)

    # A plain import would not find this file, as when two configs each have a rewards.py.
    unique_name = f"{file.stem}_{digest(str(file))}"
    if unique_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(unique_name, file)
        assert spec and spec.loader
        sys.modules[unique_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[unique_name])
        except BaseException:
            del sys.modules[unique_name]
            raise
    return sys.modules[unique_name]


def _file_of_module(name: str) -> Path | None:
    """Return the file that `import name` would load."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None
