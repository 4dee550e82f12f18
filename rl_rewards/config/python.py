"""`type: python`: a user's own reward, named in a config."""

import inspect
from collections.abc import Mapping
from dataclasses import KW_ONLY, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_rewards.config.imports import import_named
from rl_rewards.core.reward import Reward
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import build
from rl_rewards.errors import UsageError, describe
from rl_rewards.rewards.combine.base import PassThrough, combination_traits
from rl_rewards.rewards.functions.reward import as_reward


@settings
class PythonReward(PassThrough):
    """`path` is `module:name` or `file.py:name`, for a reward, a `Reward` subclass or a function.

    A subclass or a factory is called with `args`. Only the path is pickled; each process imports it.
    """

    path: str
    args: Mapping[str, Any] | None = None
    folder: InputFile = field(default_factory=Path.cwd)
    _: KW_ONLY
    # The options of `as_reward`, for a function. They are typed `Any` because it checks them itself.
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
        # An audit takes wrappers such as `Log` out. Pickled as a path, this reward would bring them back.
        has_wrappers = any(node.traits.audited_as for node in build(self.reward).walk())
        return combination_traits(parts={"": self.reward}, audited_as=self.reward if has_wrappers else None)

    @cached_property
    def reward(self) -> Reward:  # type: ignore[override]
        target = import_named(self.path, self.folder)
        try:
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
