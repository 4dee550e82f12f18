"""From the probabilities of a judge's labels to a score."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, excerpt

LOG_ODDS_LIMIT = 30.0  # stands in for infinity, when a label is not among a server's top tokens
_MAX_LISTED = 11  # labels in a reason; of a longer scale, the likeliest


class Reading(NamedTuple):
    """What a judge made of one case."""

    probabilities: Mapping[str, float]  # by label, lowest value first
    written: str = ""  # the token that it wrote at the verdict, where that is known
    note: str = ""
    from_text: bool = False  # so one label has all the probability


@dataclass(frozen=True)
class Scoring:
    values: Mapping[str, float]
    hard: bool
    min_probability: float
    scale: float = 1.0
    bias: float = 0.0

    def score(self, reading: Reading) -> Score:
        raw = reading.probabilities
        total = sum(raw.values())
        if not total >= self.min_probability or total == 0:  # also NaN
            return Score.failed(self._no_verdict(total, reading.written))
        top = max(raw.values())
        weights = self._calibrated(raw) if (self.scale, self.bias) != (1, 0) else raw
        listed = sorted(raw, key=raw.__getitem__)[-_MAX_LISTED:]
        reason = ", ".join(
            f"P({label}) = {raw[label]:.3g}" for label in reversed(list(raw)) if label in listed
        )
        parts = {}
        if reading.from_text:
            reason = f"the verdict is {listed[-1]}"
        elif len(raw) == 2:
            low, high = (_log_ratio(probability, top) for probability in raw.values())
            parts["log_odds"] = Score(high - low)
        return Score(self._value(weights), "ok", f"{reason}; {reading.note}".removesuffix("; "), parts)

    def _value(self, weights: Mapping[str, float]) -> float:
        if self.hard:
            top = max(weights.values())
            return min(self.values[label] for label, weight in weights.items() if math.isclose(weight, top))
        return sum(self.values[label] * weight for label, weight in weights.items()) / sum(weights.values())

    def _calibrated(self, raw: Mapping[str, float]) -> dict[str, float]:
        """Log-odds z of the highest label over the lowest become scale * z + bias; the rest lie between."""
        top, lowest, highest = max(raw.values()), min(self.values.values()), max(self.values.values())
        logits = {
            label: self.scale * _log_ratio(probability, top)
            + self.bias * (self.values[label] - lowest) / (highest - lowest)
            for label, probability in raw.items()
        }
        return {label: math.exp(logit - max(logits.values())) for label, logit in logits.items()}

    def _no_verdict(self, total: float, written: str) -> RewardError:
        wrote = f"; it wrote {excerpt(written, 40)}" if written else ""
        return RewardError(
            f"the judge put a probability of {total:.2g} on the labels ({', '.join(self.values)}), below "
            f"min_label_probability={self.min_probability:g}{wrote}. The template must ask for these labels, "
            "and nothing before them. For a judge that reasons first, set reasoning_tokens."
        )


def _log_ratio(probability: float, top: float) -> float:
    return max(math.log(probability / top), -LOG_ODDS_LIMIT) if probability else -LOG_ODDS_LIMIT
