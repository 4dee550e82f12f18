"""A different reward for each task in a mixed data set."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from rl_rewards.core.columns import column
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError, excerpt, suggest
from rl_rewards.rewards.combine.base import combination_traits, decided_by
from rl_rewards.runtime.loop import together

_DEFAULT = "default"  # This is the default's name among the parts.


@settings
class Route(Reward):
    """Picks a reward for each sample by a column's value, for a data set that mixes tasks.

    Args:
        column: The column that names the task. A dot reaches into an object, as in "extra_info.task".
        routes: The reward for each value. Values are compared as text, so 1 and "1" are the same.
        default: The reward for any other value, or "skip" to skip such samples. Without a default, another
            value is an error.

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
    default: Reward | Literal["skip"] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.default, Reward) and _DEFAULT in map(_label, self.routes):
            raise UsageError(f"Route has both a default and a route named '{_DEFAULT}'. Keep one.")
        self.validate()

    @property
    def traits(self) -> Traits:
        return combination_traits(
            parts=self._named, columns=[self.column], divides="batch", route=self._route
        )

    @property
    def _named(self) -> Mapping[str, Reward]:
        named = {_label(value): reward for value, reward in self.routes.items()}
        if isinstance(self.default, Reward):
            named[_DEFAULT] = self.default
        return named

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        routes = self._named
        chosen = [self._route_among(routes, sample) for sample in samples]
        # Every route is called, even with no samples, because the other ranks may be waiting in it.
        results = await together(
            reward.ascore([sample for sample, route in zip(samples, chosen, strict=True) if route == name])
            for name, reward in routes.items()
        )
        remaining = {name: iter(result) for name, result in zip(routes, results, strict=True)}

        scores = []
        for sample, route in zip(samples, chosen, strict=True):
            if route is None:
                scores.append(Score(None, "skipped", self._no_route(sample)))
            else:
                scores.append(decided_by(route, {route: next(remaining[route])}))
        return scores

    def _route(self, sample: Sample) -> str | None:
        return self._route_among(self._named, sample)

    def _route_among(self, routes: Mapping[str, Reward], sample: Sample) -> str | None:
        """Return the name of the sample's route, or None to skip the sample."""
        label = _label(column(sample.info, self.column))
        if label in routes:
            return label
        if self.default is None:
            raise UsageError(
                f"'{self.__name__}' has {self._no_route(sample)}. {suggest(label[:80], routes)} "
                'For other values, set default to a reward, or to "skip" to leave such samples out.'
            )
        return None if self.default == "skip" else _DEFAULT

    def _no_route(self, sample: Sample) -> str:
        return f"no route for {self.column} = {excerpt(_label(column(sample.info, self.column)), 80)}"


def _label(value: Any) -> str:
    """Values match as text: 1, 1.0 and "1" are one task, stored by different file formats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = str(value).strip()  # A CSV file may have a space after each comma.
    if text.lower() in ("true", "false"):
        return text.lower()
    return text or '""'
