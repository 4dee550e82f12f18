"""Scores relative to their group or batch, over all ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import mean, stdev
from typing import Literal

from pydantic import PositiveInt

from rl_rewards.compose.base import refuse_normalize_inside
from rl_rewards.core.groups import group_key, is_flat, split_groups
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.runtime.ranks import current_ranks


@settings
class Normalize(Reward):
    """Subtracts the mean of the group or batch; with `scale`, divides by the sample standard deviation.

    Flat and single groups give 0. Only ok scores count. The raw score stays in `parts["raw"]`.
    """

    reward: Reward
    by: Literal["group", "batch"] = "group"
    scale: bool = True
    group_size: PositiveInt | None = None

    def __post_init__(self) -> None:
        refuse_normalize_inside(self)

    @property
    def _children(self) -> Mapping[str, Reward]:
        return {"raw": self.reward}

    @property
    def _needs_groups(self) -> bool:
        return True

    @property
    def _takes_turns(self) -> bool:
        return True

    @property
    def _group_size(self) -> int | None:
        return self.group_size

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        raw = await self.reward._run(samples)
        ranks = current_ranks()
        gathered = await ranks.all_gather(
            [(group_key(s), score.value) for s, score in zip(samples, raw, strict=True)]
        )
        values = self._normalize([entry for entries in gathered for entry in entries])
        first = sum(map(len, gathered[: ranks.rank]))
        return [
            replace(score, value=values.get(position), parts={"raw": score})
            for position, score in enumerate(raw, first)
        ]

    def _normalize(self, batch: Sequence[tuple[str, float | None]]) -> dict[int, float]:
        keys = [key for key, _ in batch]
        groups = split_groups(keys, self.group_size) if self.by == "group" else [list(range(len(batch)))]
        normalized: dict[int, float] = {}
        for group in groups:
            ok = {position: value for position in group if (value := batch[position][1]) is not None}
            normalized.update(zip(ok, self._standardize(list(ok.values())), strict=True))
        return normalized

    def _standardize(self, values: list[float]) -> list[float]:
        if is_flat(values):
            return [0.0] * len(values)
        centre, spread = mean(values), stdev(values) if self.scale else 1.0
        return [(value - centre) / spread for value in values]
