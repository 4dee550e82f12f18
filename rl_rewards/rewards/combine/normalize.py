"""Scores relative to their group or batch, over all ranks."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import mean, stdev
from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from rl_rewards.core.groups import is_flat
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.rewards.combine.base import combination_traits


@settings
class Normalize(Reward):
    """Scores each sample against the others for its prompt, by subtracting their mean.

    In a trainer that covers the samples on all ranks. Only "ok" scores count, and a group of equal scores,
    or of one sample, gives 0. The score before normalising stays in `parts["raw"]`. It needs all samples, so
    it cannot sit inside `Gate`, `Cascade`, `Route` or `RayPool`.

    Args:
        reward: The reward whose scores are normalised.
        by: "group" compares the samples of one prompt. "batch" compares all of a step, request or file.
        scale: True also divides by the sample standard deviation.
        group_size: Each group is split into groups of this size, in order. That is for a prompt that comes
            twice in one batch.
        min_std: With `scale`, the smallest divisor. Without this floor, scores that differ only by
            noise would be spread as widely as right and wrong answers are.

    Example:
        >>> from rl_rewards import Normalize, Verifier
        >>> reward = Normalize(Verifier(), scale=False)
        >>> reward(prompts=["2 + 2?"] * 4, completions=["4", "5", "5", "3"], answer=["4"] * 4)
        [0.75, -0.25, -0.25, -0.25]
    """

    scope = "sample"

    reward: Reward
    by: Literal["group", "batch"] = "group"
    scale: bool = True
    group_size: PositiveInt | None = None
    min_std: NonNegativeFloat = 1e-4

    def __post_init__(self) -> None:
        group_size: int | Literal["batch"] | None = "batch" if self.by == "batch" else self.group_size
        self._standardize = _Standardize(group_size, self.scale, self.min_std)
        self.validate()

    @property
    def traits(self) -> Traits:
        return combination_traits(
            parts={"raw": self.reward}, group_size=self.group_size, whole_batch=True, audited_as=self.reward
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        raw_scores = await self.reward.ascore(samples)
        # Each rank has scored its own samples, so only the numbers need to travel.
        numbers = [
            Sample("", "", reference=raw.value, group=sample.group_key)
            for sample, raw in zip(samples, raw_scores, strict=True)
        ]
        scores = []
        for raw, standard in zip(raw_scores, await self._standardize.ascore(numbers), strict=True):
            if standard.status == "failed":
                scores.append(standard)
            else:
                scores.append(replace(raw, value=standard.value, parts={"raw": raw}, raw=raw.raw_value))
        return scores


class _Standardize(Reward):
    """The arithmetic of `Normalize`. It is a reward so that its scope gathers each group from all ranks.

    Each sample stands for one score: its `reference` is the value, or None where there is none.
    """

    scope = "group"

    def __init__(self, group_size: int | Literal["batch"] | None, scale: bool, min_std: float) -> None:
        self.group_size, self.scale, self.min_std = group_size, scale, min_std

    @property
    def traits(self) -> Traits:
        return combination_traits(group_size=self.group_size, parts=())

    async def evaluate(self, samples: Sequence[Sample]) -> list[float | None]:
        values = [sample.reference for sample in samples]
        ok = [value for value in values if value is not None]
        if is_flat(ok):
            return [None if value is None else 0.0 for value in values]
        centre = mean(ok)
        spread = max(stdev(ok), self.min_std) if self.scale else 1.0
        return [None if value is None else (value - centre) / spread for value in values]
