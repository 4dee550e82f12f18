"""How a reward ranks better replies against worse ones. `audit` and `compare` both count by these rules.

A tie is no win, and nor is a comparison in which a reply has no score.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rl_rewards.core.groups import is_flat


def is_above(value: float, other: float) -> bool:
    """Tell whether one score exceeds another by more than rounding error."""
    return value > other and not is_flat((value, other))


class Shares(NamedTuple):
    """The shares of some comparisons that a reward won, that it tied, and in which it scored both replies."""

    won: float
    tied: float
    scored: float

    @property
    def auc(self) -> float:
        """The area under the ROC curve, in which a tie counts half."""
        return self.won + self.tied / 2


NO_SHARES = Shares(0, 0, 0)


def rank_pairs(better: Sequence[float | None], worse: Sequence[float | None]) -> Shares:
    """Compare each better reply with each worse one."""
    pairs = [(a, b) for a, b in itertools.product(better, worse) if a is not None and b is not None]
    won = sum(is_above(a, b) for a, b in pairs)
    tied = sum(is_flat(pair) for pair in pairs)
    total = len(better) * len(worse)
    return Shares(won / total, tied / total, len(pairs) / total)


def rank_row(chosen: Sequence[float | None], rejected: Sequence[float | None]) -> Shares:
    """Judge a preference row, which is won only if every chosen reply outscores every rejected one."""
    if None in chosen or None in rejected:
        return NO_SHARES
    lowest_chosen = min(value for value in chosen if value is not None)
    highest_rejected = max(value for value in rejected if value is not None)
    return rank_pairs([lowest_chosen], [highest_rejected])


def chance_of_row(chosen_count: int, rejected_count: int) -> float:
    """Return how often random scores win a preference row."""
    return 1 / math.comb(chosen_count + rejected_count, chosen_count)


def rank_across_prompts(
    ascending: Iterable[tuple[float, bool, int]], scored: Counter[bool], labelled: Counter[bool]
) -> Iterator[tuple[float, bool, Shares]]:
    """For each score and label, say how such a completion fares against all that have the other label.

    Args:
        ascending: Each score and label, with how many completions have both, from the lowest score up.
        scored: How many completions with each label have a score.
        labelled: How many completions have each label, with a score or without.
    """
    below: Counter[bool] = Counter()
    for tied in _split_into_ties(ascending):
        here: Counter[bool] = Counter()
        for _, label, count in tied:
            here[label] += count
        for value, label, _ in tied:
            other = not label
            won = below[other] if label else scored[other] - below[other] - here[other]
            total = labelled[other]
            yield value, label, Shares(won / total, here[other] / total, scored[other] / total)
        below += here


def _split_into_ties(ascending: Iterable[tuple[float, bool, int]]) -> Iterator[list[tuple[float, bool, int]]]:
    """Yield the runs of entries whose scores differ by rounding error at most."""
    tied: list[tuple[float, bool, int]] = []
    for entry in ascending:
        if tied and is_above(entry[0], tied[0][0]):
            yield tied
            tied = []
        tied.append(entry)
    yield tied
