"""A judge's possible verdicts, and their probabilities from those of its tokens."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from rl_rewards.errors import UsageError

Logprobs = Sequence[tuple[str, float]]  # of the tokens that may come next

_NUMERAL = re.compile(r"-?\d+(\.\d+)?")


def label_names(labels: Any) -> Any:
    """Most YAML loaders read an unquoted `yes:` as True."""
    if not isinstance(labels, Mapping):
        return labels
    return {
        ("yes" if key else "no") if isinstance(key, bool) else key: value for key, value in labels.items()
    }


def plain(text: str) -> str:
    # Some servers leave in the tokenizer's sign for a space.
    return text.replace("▁", " ").replace("Ġ", " ").strip().lower()


class Labels:
    """`split` gives the texts of a text's tokens, where the tokenizer is known.

    A *fork* is a text after which more than one label is still possible, as "1" on a scale to 10.
    `forks` has each in its plain form, with the way in which its label spells it.
    """

    def __init__(
        self, values: Mapping[str, float], split: Callable[[str], Sequence[str]] | None = None
    ) -> None:
        self.values = {label.strip(): value for label, value in values.items()}
        self._by_spelling = {plain(label): label for label in self.values}
        if "" in self._by_spelling or len(self._by_spelling) < len(values):
            raise UsageError("Judge: each label must be a word that differs from the rest in more than case")
        if len(set(values.values())) < 2:
            raise UsageError("Judge needs two or more labels with different values, such as {yes: 1, no: 0}")
        self.ascending = sorted(self.values, key=self.values.__getitem__)
        self.forks: dict[str, str] = {}
        self._openings: dict[str, str] = {}  # a text that is enough to tell its label, with that label
        self._tokens: set[str] = set()
        self._knows_tokens = split is not None
        for label in self.values:
            for spelling in (label, label.capitalize()):
                self._learn(label, split(spelling) if split else re.findall(r"[^\W\d]+|.", spelling))

    def spellings(self) -> list[str]:
        """The ways in which a model is likely to write the labels, and the tokens that they are read by."""
        words, cases = [*self.values, *sorted(self._tokens)], (str, str.lower, str.capitalize, str.upper)
        return list(dict.fromkeys(case(word) for word in words for case in cases))

    def reads(self, token: str) -> bool:
        """Whether the probability of this token can matter."""
        return (text := plain(token)) in self._by_spelling or text in self._tokens

    def spelled_by(self, text: str) -> str | None:
        return self._by_spelling.get(plain(text))

    def begun_by(self, token: str) -> list[str]:
        """The labels that may start with this token, the longest first."""
        if (text := plain(token)) in self.forks:
            return sorted(self._starting(text), key=len, reverse=True)
        return [label] if (label := self._by_spelling.get(text) or self._openings.get(text)) else []

    def probabilities(self, after: Mapping[str, Logprobs], written: str | None = None) -> dict[str, float]:
        """Each label's probability, summed over its spellings.

        `after` has what may follow "" and each fork. Where a fork is missing from it, its share goes to the
        label that is nearest in value to the one `written`.
        """
        sums = dict.fromkeys(self.ascending, 0.0)
        if not self.forks:  # The first token decides, as it does for yes and no.
            for token, logprob in after[""]:
                text = plain(token)
                label = self._by_spelling.get(text) or self._openings.get(text)
                if label:
                    sums[label] += math.exp(logprob)
            return sums
        for text, probability in self._ends(after):
            label = self._by_spelling.get(text) or self._openings.get(text)
            if text in after:
                label = self.spelled_by(text.rstrip("."))  # the point of "0." ended a sentence
            elif text in self.forks:
                label = self._guess(text, after[""], written) or label
            if label:
                sums[label] += probability
        return sums

    def open_forks(self, after: Mapping[str, Logprobs], least: float) -> list[str]:
        """Those of at least this probability whose continuation is not known."""
        ends = self._ends(after)
        return sorted({text for text, p in ends if p >= least and text in self.forks and text not in after})

    def _ends(
        self, after: Mapping[str, Logprobs], stem: str = "", share: float = 1
    ) -> Iterator[tuple[str, float]]:
        """Each text that the judge may write, as far as it is followed, with its probability."""
        left = 1.0
        for token, logprob in after[stem]:
            text, probability = plain(stem + token), math.exp(logprob)
            is_on_the_way = text in self.forks or text in self._by_spelling or text in self._openings
            if text == stem or not (is_on_the_way or token[:1].isalnum()):
                continue
            left -= probability
            if text in self.forks and text in after:
                yield from self._ends(after, text, share * probability)
            else:
                yield text, share * probability
        if stem:
            yield stem, share * max(left, 0)

    def _guess(self, fork: str, first: Logprobs, written: str | None) -> str | None:
        whole_numbers = any(re.fullmatch(r"\d\d+", plain(token)) for token, _ in first)
        if written is None or (whole_numbers and self.spelled_by(fork)):
            return None
        return min(self._starting(fork), key=lambda label: abs(self.values[label] - self.values[written]))

    def _starting(self, text: str) -> list[str]:
        return [label for spelling, label in self._by_spelling.items() if spelling.startswith(text)]

    def _learn(self, label: str, tokens: Sequence[str]) -> None:
        """A word is read as far as it takes to tell it from the rest, and a number to its end."""
        is_numeral = _NUMERAL.fullmatch(label)
        for token, written in zip(tokens, accumulate(tokens), strict=True):
            if not plain(token):
                continue
            if not plain(label).startswith(text := plain(written)):
                raise UsageError(f"the judge has no tokens that spell the label '{label}'; choose another")
            self._tokens.add(plain(token))
            if text == plain(label):
                return
            if not is_numeral and len(self._starting(text)) == 1:
                if self._knows_tokens:
                    self._openings[text] = label
                return
            self.forks.setdefault(text, written.strip())
            self._tokens.update("0123456789" if is_numeral else ())
