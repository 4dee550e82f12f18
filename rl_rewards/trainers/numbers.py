"""From scores to the plain numbers of a trainer that can neither skip nor mask."""

import math
from collections.abc import Sequence
from typing import Any

from rl_rewards.core.outcomes import sample_lines
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.core.tree import Tree
from rl_rewards.errors import RewardError, UsageError, suggest
from rl_rewards.trainers.part_keys import SteadyParts


class Numbers:
    """`skipped` is the value of a skipped sample. `scores_from` names the part that `scores` reports."""

    def __init__(self, tree: Tree, skipped: float | None = None, scores_from: str | None = None) -> None:
        self._name, self._skipped, self._scores_from = tree.name, skipped, scores_from
        self.parts = SteadyParts(tree)
        if skipped is not None and not math.isfinite(skipped):
            raise UsageError(f"the value of a skipped sample must be finite, not {skipped}")
        known = self.parts.known
        if scores_from is not None and scores_from not in known.paths:
            choices = suggest(scores_from, known.paths) if known.paths else "It has no parts."
            declare = " Declare a part of your own with parts=[...]." if known.can_learn else ""
            raise UsageError(
                f"'{tree.name}' has no part '{scores_from}' to take scores from. {choices}{declare}"
            )

    def rewards(self, samples: Sequence[Sample], scores: Sequence[Score]) -> list[float]:
        """One finite number a sample, or `RewardError` with the cause."""
        values = [self._skipped if score.status == "skipped" else score.value for score in scores]
        missing = [position for position, value in enumerate(values) if value is None]
        if missing:
            first = min(missing, key=lambda position: scores[position].status != "failed")
            message = self._explain(samples[first], scores[first], len(missing))
            raise RewardError(message) from scores[first].error
        return [value for value in values if value is not None]

    def for_openrlhf(self, samples: Sequence[Sample], scores: Sequence[Score]) -> dict[str, Any]:
        rewards = self.rewards(samples, scores)
        return {
            "rewards": rewards,
            "scores": [self._for_filtering(*pair) for pair in zip(scores, rewards, strict=True)],
            "extra_logs": self.parts.values(scores),
        }

    def _for_filtering(self, score: Score, reward: float) -> float:
        part = dict(walk_parts(score)).get(self._scores_from) if self._scores_from else None
        if part and part.value is not None:
            return part.value
        return reward if score.raw_value is None else score.raw_value

    def _explain(self, sample: Sample, score: Score, count: int) -> str:
        fix = (
            "This trainer cannot skip: give such samples a value, with --skipped (skipped= in an adapter)."
            if score.status == "skipped"
            else "This trainer cannot mask: to train through rare failures, use Tolerate with a fallback."
        )
        return (
            f"'{self._name}' {score.status}: {score.reason or 'it does not apply'}\n"
            f"  samples:    {count}, of which this is the first\n"
            f"{sample_lines(sample)}\n{fix}"
        )
