"""Cheap rewards first, costly ones for what is left."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, strongest
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.rewards.combine.base import by_name, combination_traits, decided_by


@settings
class Cascade(Reward):
    """Tries rewards in turn, so that a costly one sees only the samples that a cheap one did not pass.

    A sample gets the first score above the threshold, or else the last score that it was given. It goes on
    past a stage that skips it. A stage that fails it ends its turn: no later one stands in.

    Args:
        stages: The rewards, cheapest first, such as a `Verifier` and then a `Judge`.
        threshold: A score above this is final.

    Example:
        >>> from rl_rewards import Cascade, Verifier, as_reward
        >>> honest = as_reward(lambda sample: 0.2 if "not sure" in sample.final_text else 0.0)
        >>> reward = Cascade([Verifier(), honest])
        >>> reward(prompts=["2 + 2?"] * 3, completions=["4", "I am not sure.", "5"], answer=["4"] * 3)
        [1.0, 0.2, 0.0]
    """

    scope = "sample"

    stages: Annotated[Sequence[Reward], Field(min_length=1)]
    threshold: float = 0.5

    def __post_init__(self) -> None:
        self.validate()

    @property
    def traits(self) -> Traits:
        return combination_traits(parts=by_name(self.stages), divides="groups")

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        parts: list[dict[str, Score]] = [{} for _ in samples]
        undecided = list(range(len(samples)))
        for name, stage in by_name(self.stages).items():
            scores = await stage.ascore([samples[position] for position in undecided])
            for position, score in zip(undecided, scores, strict=True):
                parts[position][name] = score
            undecided = [position for position in undecided if self._needs_next_stage(parts[position][name])]
        return [_final_score(sample_parts) for sample_parts in parts]

    def _needs_next_stage(self, score: Score) -> bool:
        if score.value is None:
            return score.status == "skipped"
        return score.value <= self.threshold


def _final_score(parts: dict[str, Score]) -> Score:
    """Of the stages with the strongest outcome, the last one decides."""
    status = strongest(part.status for part in parts.values())
    deciding = next(name for name in reversed(parts) if parts[name].status == status)
    return decided_by(deciding, parts)
