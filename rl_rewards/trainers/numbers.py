"""From scores to the plain numbers of a trainer that can neither skip nor mask."""

import math
from collections.abc import Sequence
from typing import Any

from rl_rewards.compose.normalize import Normalize
from rl_rewards.compose.sum import Sum
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.errors import RewardError, UsageError, excerpt, suggest

# OpenRLHF and verl log these themselves, and a part of the same name would overwrite theirs.
_TRAINERS_KEYS = {"reward", "score", "return", "kl", "response_length", "total_length", "group_reward_std"}


class Numbers:
    """`skipped` is the value of a skipped sample. `scores_from` names the part that `scores` reports."""

    def __init__(self, reward: Reward, skipped: float | None = None, scores_from: str | None = None) -> None:
        self._reward, self._skipped, self._scores_from = reward, skipped, scores_from
        self._keys = {
            path: f"parts/{path}" if path in _TRAINERS_KEYS else path for path in reward._part_paths()
        }
        if skipped is not None and not math.isfinite(skipped):
            raise UsageError(f"the value of a skipped sample must be finite, not {skipped}")
        if scores_from is not None and scores_from not in self._keys:
            choices = suggest(scores_from, self._keys) if self._keys else "It has no parts."
            raise UsageError(
                f"'{reward.__name__}' has no part '{scores_from}' to take scores from. {choices}"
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

    def parts(self, scores: Sequence[Score]) -> dict[str, list[float]]:
        """The same keys every time; a part that gave no value shows 0."""
        found = [dict(walk_parts(score)) for score in scores]
        return {key: [_value(parts.get(path), 0.0) for parts in found] for path, key in self._keys.items()}

    def for_openrlhf(self, samples: Sequence[Sample], scores: Sequence[Score]) -> dict[str, Any]:
        rewards = self.rewards(samples, scores)
        return {
            "rewards": rewards,
            "scores": [self._for_filtering(*pair) for pair in zip(scores, rewards, strict=True)],
            "extra_logs": self.parts(scores),
        }

    def _for_filtering(self, score: Score, reward: float) -> float:
        raw = reward if score.value is None else _before_normalizing(self._reward, score)
        if self._scores_from is None:
            return raw
        return _value(dict(walk_parts(score)).get(self._scores_from), raw)

    def _explain(self, sample: Sample, score: Score, count: int) -> str:
        fix = (
            "This trainer cannot skip: give such samples a value, with --skipped (skipped= in an adapter)."
            if score.status == "skipped"
            else "This trainer cannot mask: to train through rare failures, use Tolerate with a fallback."
        )
        return (
            f"'{self._reward.__name__}' {score.status}: {score.reason or 'it does not apply'}\n"
            f"  samples:    {count}, of which this is the first\n"
            f"  prompt:     {excerpt(sample.prompt, 400)}\n"
            f"  completion: {excerpt(sample.completion, 400)}\n"
            f"  reference:  {excerpt(sample.reference)}\n{fix}"
        )


def _value(score: Score | None, otherwise: float) -> float:
    return otherwise if score is None or score.value is None else score.value


def _before_normalizing(reward: Reward, score: Score) -> float:
    """What the tree would have given with each `Normalize` taken out."""
    if score.value is None or not reward._needs_groups:
        return _value(score, 0.0)
    if isinstance(reward, Normalize):
        return _value(score.parts["raw"], 0.0)
    if any(part.status == "failed" for part in score.parts.values()):
        return score.value  # a fallback, which was never normalised
    if isinstance(reward, Sum):
        parts = reward._children.items()
        return sum(
            reward._weights[name] * _before_normalizing(part, score.parts[name]) for name, part in parts
        )
    return _before_normalizing(reward._children[""], score)
