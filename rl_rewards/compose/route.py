"""A different reward for each task in a mixed data set."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from rl_rewards.compose.base import decided_by, refuse_normalize_inside
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.errors import UsageError, excerpt, suggest
from rl_rewards.runtime.ranks import side_by_side

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 20


@settings
class Route(Reward):
    """Picks a reward by a column's value. A value with no route is skipped, with a warning."""

    column: str
    routes: Annotated[Mapping[Any, Reward], Field(min_length=1)]

    def __post_init__(self) -> None:
        refuse_normalize_inside(self)

    @property
    def _children(self) -> Mapping[str, Reward]:
        return {_label(value): reward for value, reward in self.routes.items()}

    @property
    def _route_columns(self) -> list[str]:
        return [self.column, *super()._route_columns]

    @cached_property
    def _unrouted(self) -> set[str]:
        return set()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        labels = [_label(self._value(sample)) for sample in samples]
        routes = self._children
        jobs = [
            (
                reward._run([s for s, label in zip(samples, labels, strict=True) if label == name]),
                reward._takes_turns,
            )
            for name, reward in routes.items()
        ]
        scores = dict(zip(routes, map(iter, await side_by_side(jobs)), strict=True))
        return [
            decided_by(label, {label: next(scores[label])}) if label in routes else self._skip(label)
            for label in labels
        ]

    def _value(self, sample: Sample) -> Any:
        if self.column not in sample.info:
            raise UsageError(f"Route needs the column '{self.column}'. {suggest(self.column, sample.info)}")
        return sample.info[self.column]

    def _skip(self, label: str) -> Score:
        reason = f"no route for {self.column} = {excerpt(label, 80)}"
        if reason not in self._unrouted and len(self._unrouted) < _MOST_WARNINGS:
            self._unrouted.add(reason)
            logger.warning("Skipping samples: %s. The routes are: %s.", reason, ", ".join(self._children))
        return Score(None, "skipped", reason)


def _label(value: Any) -> str:
    """Values match as text: 1, 1.0 and "1" are one task, stored by different file formats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = str(value).strip()  # a CSV file may have a space after each comma
    return text.lower() if text.lower() in ("true", "false") else text or '""'
