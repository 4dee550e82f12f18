"""A judge's labels: from the logprobs of tokens to each label's probability, and from those to a score."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError, excerpt

Logprobs = Sequence[tuple[str, float]]  # These are the tokens that may come next, each with its logprob.
NextTokens = Mapping[str, Logprobs]  # This has what may follow "", and each ambiguous prefix that is known.

MAX_LOG_ODDS = 30.0  # This stands in for infinity, when a label is not among a server's top tokens.
_MAX_LABELS_IN_REASON = 11  # Of a longer scale, a score's reason lists the likeliest labels.

_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def normalize(text: str) -> str:
    """Return the form in which tokens and labels are compared: in lower case, with no space around it."""
    # Some servers leave in the tokenizer's sign for a space.
    return text.replace("▁", " ").replace("Ġ", " ").strip().lower()


class Labels:
    """The verdicts that a judge may give, and how to recognise them in its tokens.

    A label may take several tokens. An *ambiguous prefix* is a text that does not yet tell the label, such
    as "1" on a scale to 10, so the token after it must be read too.

    Args:
        values: Each label's value.
        tokenize: Returns the texts of a text's tokens. Without it, a word or a digit counts as one token.

    Attributes:
        ascending: The labels, from the lowest value to the highest.
        ambiguous_prefixes: Each ambiguous prefix, normalized, with its spelling in the label.
    """

    def __init__(
        self, values: Mapping[str, float], tokenize: Callable[[str], Sequence[str]] | None = None
    ) -> None:
        self.values = {label.strip(): value for label, value in values.items()}
        self._by_spelling = {normalize(label): label for label in self.values}
        if "" in self._by_spelling or len(self._by_spelling) < len(values):
            raise UsageError("Judge: each label must be a word that differs from the rest in more than case")
        if len(set(values.values())) < 2:
            raise UsageError("Judge needs two or more labels with different values, such as {yes: 1, no: 0}")
        self.ascending = sorted(self.values, key=self.values.__getitem__)

        self.ambiguous_prefixes: dict[str, str] = {}
        self._by_unique_prefix: dict[str, str] = {}  # Each of these prefixes is enough to tell its label.
        self._tokens: set[str] = set()
        for label in self.values:
            for spelling in (label, label.capitalize()):
                tokens = tokenize(spelling) if tokenize else re.findall(r"[^\W\d]+|.", spelling)
                self._add_prefixes(label, tokens, has_real_tokens=tokenize is not None)
        self._by_text = self._by_unique_prefix | self._by_spelling

    def _add_prefixes(self, label: str, tokens: Sequence[str], has_real_tokens: bool) -> None:
        """Record a label's prefixes. A word is read until no other label fits, and a number to its end."""
        is_number = _NUMBER.fullmatch(label)
        written = ""
        for token in tokens:
            written += token
            if not normalize(token):
                continue
            prefix = normalize(written)
            if not normalize(label).startswith(prefix):
                raise UsageError(f"the judge has no tokens that spell the label '{label}'; choose another")
            self._tokens.add(normalize(token))
            if prefix == normalize(label):
                return
            if not is_number and len(self._labels_starting_with(prefix)) == 1:
                if has_real_tokens:
                    self._by_unique_prefix[prefix] = label
                return
            self.ambiguous_prefixes.setdefault(prefix, written.strip())
            if is_number:
                self._tokens.update("0123456789")

    def spellings(self) -> list[str]:
        """Return the labels and their tokens, in each case in which a model is likely to write them."""
        spellings = []
        for word in [*self.values, *sorted(self._tokens)]:
            spellings += [word, word.lower(), word.capitalize(), word.upper()]
        return list(dict.fromkeys(spellings))

    def is_relevant(self, token: str) -> bool:
        """Tell whether this token's probability can count for a label."""
        text = normalize(token)
        return text in self._by_spelling or text in self._tokens

    def spelled_by(self, text: str) -> str | None:
        """Return the label that a text spells in full, if any."""
        return self._by_spelling.get(normalize(text))

    def begun_by(self, token: str) -> list[str]:
        """Return the labels that may start with this token, the longest first."""
        text = normalize(token)
        if text in self.ambiguous_prefixes:
            return sorted(self._labels_starting_with(text), key=len, reverse=True)
        return [self._by_text[text]] if text in self._by_text else []

    def probabilities(self, next_tokens: NextTokens, written_label: str | None = None) -> dict[str, float]:
        """Return each label's probability, summed over its spellings.

        If it is not known what follows an ambiguous prefix, the prefix's probability goes to the label that
        is nearest in value to `written_label`.
        """
        sums = dict.fromkeys(self.ascending, 0.0)
        if not self.ambiguous_prefixes:  # The first token decides, as it does for yes and no.
            for token, logprob in next_tokens[""]:
                label = self._by_text.get(normalize(token))
                if label:
                    sums[label] += math.exp(logprob)
            return sums

        for text, probability in self._outcomes(next_tokens):
            label = self._by_text.get(text)
            if text in next_tokens:
                label = self.spelled_by(text.rstrip("."))  # The point of "0." ended a sentence.
            elif text in self.ambiguous_prefixes:
                label = self._nearest_label(text, written_label, next_tokens[""]) or label
            if label:
                sums[label] += probability
        return sums

    def unresolved_prefixes(self, next_tokens: NextTokens, min_probability: float) -> list[str]:
        """Return the ambiguous prefixes of at least this probability whose next token is not known."""
        if not self.ambiguous_prefixes:
            return []
        likely = {text for text, probability in self._outcomes(next_tokens) if probability >= min_probability}
        return sorted(text for text in likely if text in self.ambiguous_prefixes and text not in next_tokens)

    def _outcomes(
        self, next_tokens: NextTokens, prefix: str = "", prefix_probability: float = 1
    ) -> Iterator[tuple[str, float]]:
        """Yield each text that the judge may write, as far as its tokens are known, with its probability."""
        stop_probability = 1.0
        for token, logprob in next_tokens[prefix]:
            text = normalize(prefix + token)
            leads_to_label = text in self.ambiguous_prefixes or text in self._by_text
            if text == prefix or not (leads_to_label or token[:1].isalnum()):
                continue  # A space, a punctuation mark or the end of the turn leaves the prefix as it is.
            probability = math.exp(logprob)
            stop_probability -= probability
            if text in self.ambiguous_prefixes and text in next_tokens:
                yield from self._outcomes(next_tokens, text, prefix_probability * probability)
            else:
                yield text, prefix_probability * probability
        if prefix:
            yield prefix, prefix_probability * max(stop_probability, 0)

    def _nearest_label(self, prefix: str, written_label: str | None, first_tokens: Logprobs) -> str | None:
        """Return the label with this prefix that is nearest in value to the one that the judge wrote."""
        if written_label is None:
            return None
        has_multi_digit_tokens = any(re.fullmatch(r"\d\d+", normalize(token)) for token, _ in first_tokens)
        if has_multi_digit_tokens and self.spelled_by(prefix):
            return None  # This tokenizer writes 10 as one token, so its "1" means 1.
        written_value = self.values[written_label]
        candidates = self._labels_starting_with(prefix)
        return min(candidates, key=lambda label: abs(self.values[label] - written_value))

    def _labels_starting_with(self, prefix: str) -> list[str]:
        return [label for spelling, label in self._by_spelling.items() if spelling.startswith(prefix)]


class Verdict(NamedTuple):
    """A judge's answer to one prompt."""

    probabilities: Mapping[str, float]  # These are by label, with the lowest value first.
    written_token: str = ""  # The judge wrote this at the verdict's position, if that is known.
    note: str = ""  # This says how the prompt was cut.
    is_from_text: bool = False  # There were no logprobs, so one label has all the probability.

    def is_missing(self, min_probability: float) -> bool:
        """Tell whether the labels together are so unlikely that the judge gave no verdict."""
        total = sum(self.probabilities.values())
        return math.isnan(total) or total == 0 or total < min_probability


@dataclass(frozen=True)
class VerdictScorer:
    """Turns a verdict into a score, by the judge's settings. `scale` and `bias` are its calibration."""

    values: Mapping[str, float]
    is_hard: bool
    min_probability: float
    scale: float = 1.0
    bias: float = 0.0

    def score(self, verdict: Verdict) -> Score:
        probabilities = verdict.probabilities
        if verdict.is_missing(self.min_probability):
            return Score.failed(self._no_verdict_error(sum(probabilities.values()), verdict.written_token))

        is_calibrated = self.scale != 1 or self.bias != 0
        weights = self._calibrate(probabilities) if is_calibrated else probabilities
        if self.is_hard:
            top = max(weights.values())
            value = min(self.values[label] for label, weight in weights.items() if math.isclose(weight, top))
        else:
            value = sum([self.values[label] * weight for label, weight in weights.items()])
            value /= sum(weights.values())

        parts = {}
        if len(probabilities) == 2 and not verdict.is_from_text:
            low, high = probabilities.values()
            top = max(low, high)
            parts["log_odds"] = Score(_log_ratio(high, top) - _log_ratio(low, top))
        return Score(value, "ok", _reason(verdict), parts)

    def _calibrate(self, probabilities: Mapping[str, float]) -> dict[str, float]:
        """Return weights in which the log-odds z of the highest label over the lowest are scale * z + bias.

        A label in between gets a share of the bias, in proportion to its value.
        """
        top = max(probabilities.values())
        lowest = min(self.values.values())
        highest = max(self.values.values())
        logits = {}
        for label, probability in probabilities.items():
            bias = self.bias * (self.values[label] - lowest) / (highest - lowest)
            logits[label] = self.scale * _log_ratio(probability, top) + bias
        max_logit = max(logits.values())
        return {label: math.exp(logit - max_logit) for label, logit in logits.items()}

    def _no_verdict_error(self, total: float, written_token: str) -> RewardError:
        wrote = f"; it wrote {excerpt(written_token, 40)}" if written_token else ""
        return RewardError(
            f"the judge put a probability of {total:.2g} on the labels ({', '.join(self.values)}), below "
            f"min_label_probability={self.min_probability:g}{wrote}. The template must ask for these labels, "
            "and nothing before them. For a judge that reasons first, set reasoning_tokens."
        )


def _reason(verdict: Verdict) -> str:
    """Return a score's reason, such as "P(yes) = 0.6, P(no) = 0.2"."""
    probabilities = verdict.probabilities
    by_probability = sorted(probabilities, key=probabilities.__getitem__)
    if verdict.is_from_text:
        reason = f"the verdict is {by_probability[-1]}"
    else:
        likeliest = by_probability[-_MAX_LABELS_IN_REASON:]
        listed = [f"P({label}) = {probabilities[label]:.3g}" for label in probabilities if label in likeliest]
        reason = ", ".join(reversed(listed))
    return f"{reason}; {verdict.note}" if verdict.note else reason


def _log_ratio(probability: float, top: float) -> float:
    if not probability:
        return -MAX_LOG_ODDS
    return max(math.log(probability / top), -MAX_LOG_ODDS)
