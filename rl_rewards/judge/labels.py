"""From the probabilities of a judge's next token to a score."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError, excerpt

LOG_ODDS_LIMIT = 30.0  # stands in for infinity, when a label is not among a server's top tokens


def label_names(labels: Any) -> Any:
    """Most YAML loaders read an unquoted `yes:` as True."""
    if not isinstance(labels, Mapping):
        return labels
    return {
        ("yes" if key else "no") if isinstance(key, bool) else key: value for key, value in labels.items()
    }


def _plain(text: str) -> str:
    return text.lstrip("▁Ġ").strip().lower()  # some servers leave in the tokenizer's sign for a space


class Labels:
    """The judge's possible verdicts, and which tokens spell each."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self.values = {label.strip(): value for label, value in values.items()}
        self._by_spelling = {_plain(label): label for label in self.values}
        if "" in self._by_spelling or len(self._by_spelling) < len(values):
            raise UsageError("Judge: each label must be a word that differs from the rest in more than case")
        if len(set(values.values())) < 2:
            raise UsageError("Judge needs two or more labels with different values, such as {yes: 1, no: 0}")
        self.ascending = sorted(self.values, key=self.values.__getitem__)

    def spelled_by(self, token: str) -> str | None:
        return self._by_spelling.get(_plain(token))

    def spellings(self) -> list[str]:
        """The ways in which a model is likely to write the labels, and the openings learnt so far."""
        words, cases = [*self.values, *self._by_spelling], (str, str.lower, str.capitalize, str.upper)
        return list(dict.fromkeys(case(word) for word in words for case in cases))

    def learn_openings(self, first_tokens: Mapping[str, str]) -> None:
        """Read a label of several tokens by its first, given the first token of each of `spellings`."""
        for label in self.values:
            openings = [_plain(first_tokens[spelling]) for spelling in (label, label.capitalize())]
            openings = [opening for opening in openings if opening and _plain(label).startswith(opening)]
            if not openings:
                raise UsageError(f"the judge has no token that begins the label '{label}'; choose another")
            for opening in openings:
                if (other := self._by_spelling.setdefault(opening, label)) != label:
                    raise UsageError(
                        f"the labels '{other}' and '{label}' both begin with the token '{opening}', so "
                        "one token cannot tell them apart. Use others, such as the digits 0 to 9 or letters."
                    )

    def probabilities(self, logprobs: Iterable[tuple[str, float]]) -> dict[str, float]:
        """Each label's probability, summed over the tokens that spell it."""
        sums = dict.fromkeys(self.ascending, 0.0)
        for token, logprob in logprobs:
            if label := self.spelled_by(token):
                sums[label] += math.exp(logprob)
        return sums


@dataclass(frozen=True)
class Reading:
    """What a judge made of one case."""

    probabilities: Mapping[str, float]  # by label, lowest value first
    written: str = ""  # the token that it wrote at the verdict, where that is known
    note: str = ""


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
        reason = ", ".join(f"P({label}) = {raw[label]:.3g}" for label in reversed(list(raw)))
        parts = {}
        if len(raw) == 2:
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
            "each best a single token. For a judge that reasons first, set reasoning_tokens."
        )


def _log_ratio(probability: float, top: float) -> float:
    return max(math.log(probability / top), -LOG_ODDS_LIMIT) if probability else -LOG_ODDS_LIMIT
