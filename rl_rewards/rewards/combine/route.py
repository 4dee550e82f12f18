"""A different reward for each task in a mixed data set."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from rl_rewards.core.columns import ABSENT, column
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import Tree
from rl_rewards.errors import UsageError, excerpt, suggest
from rl_rewards.rewards.combine.base import decided_by
from rl_rewards.runtime.loop import together

logger = logging.getLogger(__name__)

_DEFAULT = "default"  # its name among the parts
_MAX_WARNINGS = 20


@settings
class Route(Reward):
    """Picks a reward for each sample by a column's value, for a data set that mixes tasks.

    Args:
        column: The column that names the task. A dot reaches into an object, as in "extra_info.task".
        routes: The reward for each value. Values are compared as text, so 1 and "1" are the same.
        default: The reward for any other value. Without one such samples are skipped, with a warning.

    Example:
        >>> from rl_rewards import Format, Route, Verifier
        >>> reward = Route("task", {"math": Verifier(), "haiku": Format(pattern="frog")})
        >>> prompts, replies = ["2 + 2?", "Write of a pond."], ["4", "A heron waits."]
        >>> reward(prompts=prompts, completions=replies, task=["math", "haiku"], answer=["4", None])
        [1.0, 0.0]
    """

    scope = "sample"

    column: str
    routes: Annotated[Mapping[Any, Reward], Field(min_length=1)]
    default: Reward | None = None

    def __post_init__(self) -> None:
        if self.default is not None and _DEFAULT in map(_label, self.routes):
            raise UsageError(f"Route has both a default and a route named '{_DEFAULT}'. Keep one.")
        Tree(self)  # it refuses a reward inside that needs more than it would get

    @property
    def traits(self) -> Traits:
        return Traits(parts=self._named, columns=[self.column], divides="batch", route=self._route)

    @property
    def _named(self) -> Mapping[str, Reward]:
        named = {_label(value): reward for value, reward in self.routes.items()}
        return named if self.default is None else named | {_DEFAULT: self.default}

    @cached_property
    def _unrouted(self) -> set[str]:
        return set()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        routes = self._named
        labels = [_label(self._value(sample)) for sample in samples]
        if self.default is not None:
            labels = [label if label in routes else _DEFAULT for label in labels]
        results = await together(
            reward.ascore([s for s, label in zip(samples, labels, strict=True) if label == name])
            for name, reward in routes.items()
        )
        scores = dict(zip(routes, map(iter, results), strict=True))
        return [
            decided_by(label, {label: next(scores[label])}) if label in routes else self._skip(label)
            for label in labels
        ]

    def _route(self, sample: Sample) -> str | None:
        if (label := _label(self._value(sample))) in self._named:
            return label
        return None if self.default is None else _DEFAULT

    def _value(self, sample: Sample) -> Any:
        if (value := column(sample.info, self.column)) is ABSENT:
            raise UsageError(f"Route needs the column '{self.column}'. {suggest(self.column, sample.info)}")
        return value

    def _skip(self, label: str) -> Score:
        reason = f"no route for {self.column} = {excerpt(label, 80)}"
        if reason not in self._unrouted and len(self._unrouted) < _MAX_WARNINGS:
            self._unrouted.add(reason)
            logger.warning("Skipping samples: %s. The routes are: %s.", reason, ", ".join(self._named))
        return Score(None, "skipped", reason)


def _label(value: Any) -> str:
    """Values match as text: 1, 1.0 and "1" are one task, stored by different file formats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = str(value).strip()  # a CSV file may have a space after each comma
    return text.lower() if text.lower() in ("true", "false") else text or '""'
