"""What a subclass of `Reward` writes: its settings, its declarations and its hooks."""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.runtime.process import fork_safe


@settings
class BaseReward(ABC):
    """All that the code which runs a tree knows of a reward. `Reward` adds the ways to call it."""

    _: dataclasses.KW_ONLY
    name: str | None = None
    reference_column: str | None = None
    prefill: str | None = None

    # Each may be a class attribute, an instance's, or a property.
    scope: ClassVar[Any] = "call"  # what `evaluate` gets: any "sample"s, one "call", or one whole "group"
    traits: ClassVar[Any]  # a `Traits`, if it has any to declare

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        fork_safe(cls)

    @abstractmethod
    async def evaluate(self, samples: Sequence[Sample]) -> Sequence[Score | float | None]:
        """For each sample in order a `Score`, a number, or None to skip it. An exception fails them all.

        It runs on an event loop that all rewards share, so it must not block.
        """

    def setup(self) -> None:  # noqa: B027
        """Load and connect, once, before the first `evaluate`. It may block."""

    def teardown(self) -> None:  # noqa: B027
        """Free what `setup` took."""

    def self_check(self) -> Iterable[Check]:
        """The rows that this reward adds to `rl-rewards check`. It is called after `setup`, and may block."""
        return ()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def __name__(self) -> str:
        class_name: Any = type(self).__name__  # mypy takes this for the property being defined
        return self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()

    @cached_property
    def _warned(self) -> set[str]:
        return set()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__!r}>"  # no settings: a URL can hold a secret

    def __getstate__(self) -> dict[str, Any]:
        cls = type(self)
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(cls, k, None), cached_property)}
