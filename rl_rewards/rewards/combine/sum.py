"""A weighted sum of rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, strongest
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError, suggest
from rl_rewards.rewards.combine.base import by_name, combination_traits, decided_by
from rl_rewards.runtime.loop import together


@settings
class Sum(Reward):
    """The weighted sum of several rewards, which run concurrently.

    A skipped part is left out. A failed part fails the sum, even with a weight of 0.

    Args:
        parts: The rewards, as a dict by name or as a list. Each one's score is kept in the score's `parts`.
        weights: A dict by name, or a list in the order of the parts. A weight that is not given is 1.

    Example:
        >>> from rl_rewards import Format, Sample, Sum, Verifier
        >>> reward = Sum({"correct": Verifier(), "format": Format()}, weights={"format": 0.1})
        >>> (score,) = reward.score([Sample("6 * 7?", "<think>Six sevens.</think> It is 42.", "42")])
        >>> score.value, score.parts["correct"].value
        (1.1, 1.0)
    """

    scope = "sample"

    parts: Mapping[str, Reward] | Sequence[Reward]
    weights: Mapping[str, float] | Sequence[float] | None = None

    def __post_init__(self) -> None:
        names = self._named
        if not names or "" in names:
            raise UsageError("Sum needs at least one part, and a name for each")
        if isinstance(self.weights, Mapping):
            for name in self.weights:
                if name not in names:
                    raise UsageError(
                        f"Sum has a weight for '{name}', but no such part. {suggest(name, names)}"
                    )
        elif self.weights is not None and len(self.weights) != len(names):
            raise UsageError(f"Sum has {len(self.weights)} weights for {len(names)} parts")
        self.validate()

    @property
    def traits(self) -> Traits:
        return combination_traits(parts=self._named, adds_parts=True)

    @property
    def _named(self) -> Mapping[str, Reward]:
        return self.parts if isinstance(self.parts, Mapping) else by_name(self.parts)

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        parts = self._named
        if isinstance(self.weights, Sequence):
            weights = dict(zip(parts, self.weights, strict=True))
        else:
            weights = dict.fromkeys(parts, 1.0) | dict(self.weights or {})
        scores_by_part = await together(part.ascore(samples) for part in parts.values())
        rows = zip(*scores_by_part, strict=True)
        return [_add(dict(zip(parts, row, strict=True)), weights) for row in rows]


def _add(parts: Mapping[str, Score], weights: Mapping[str, float]) -> Score:
    status = strongest(part.status for part in parts.values())
    if status != "ok":
        deciding = next(name for name, part in parts.items() if part.status == status)
        return decided_by(deciding, parts)

    terms, raw_terms, reasons = [], [], []
    for name, part in parts.items():
        if part.value is None:
            continue  # The part skipped this sample.
        terms.append(weights[name] * part.value)
        raw_terms.append(weights[name] * (part.value if part.raw is None else part.raw))
        reasons.append(
            f"{name} = {part.value:g} ({part.reason})" if part.reason else f"{name} = {part.value:g}"
        )
    score = Score.of(_total(terms), "; ".join(reasons), parts)
    if any(part.raw is not None for part in parts.values()):
        return replace(score, raw=_total(raw_terms))
    return score


def _total(terms: Sequence[float]) -> float:
    """Terms that cancel give exactly 0, so that a rounding error never becomes an advantage."""
    total = sum(terms)
    return 0.0 if abs(total) < 1e-15 * max(map(abs, terms)) else total
