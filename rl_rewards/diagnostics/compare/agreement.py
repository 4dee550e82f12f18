"""Whether two rewards rank a group alike, and the samples on which they differ most."""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.core.score import Score
from rl_rewards.diagnostics.compare.store import Member, Store
from rl_rewards.diagnostics.examples import Example
from rl_rewards.diagnostics.stats import ClusteredMean, Interval

EXAMPLES = 4  # in each direction

Pair = tuple[int, int]


@dataclass(frozen=True)
class Agreement:
    tau: float  # Kendall's tau-b within a group, averaged
    interval: Interval
    groups: int  # those in which both rewards tell some replies apart

    @classmethod
    def of(cls, taus: ClusteredMean) -> "Agreement | None":
        return cls(taus.mean, taus.interval(lowest=-1), taus.count) if taus.count else None


@dataclass(frozen=True)
class Disagreement:
    """Each list holds the first reward's entry, then the second's."""

    place: str
    step: int | None
    label: str | None
    prompt: str
    completion: str
    reference: str | None
    scores: list[float]
    reasons: list[str]
    usual: list[float]  # what it stands out from: the mean of the rest of its group, or of all samples
    within_group: bool


class Scale(NamedTuple):
    """Puts a reward's scores in standard deviations from their mean."""

    peak: float  # the rest are in units of this, so that no square overflows
    mean: float
    deviation: float

    @classmethod
    def of(cls, store: Store, side: int) -> "Scale":
        peak = store.value(f"SELECT max(abs(value{side})) FROM samples") or 1.0
        value = f"value{side} / ?1"
        mean = store.value(f"SELECT avg({value}) FROM samples", peak) or 0.0
        variance = store.value(f"SELECT avg(({value} - ?2) * ({value} - ?2)) FROM samples", peak, mean)
        return cls(peak, mean, math.sqrt(variance or 1.0))

    def standard(self, value: float) -> float:
        return (value / self.peak - self.mean) / self.deviation

    def raw(self, standard: float) -> float:
        return round(standard * self.deviation + self.mean, 14) * self.peak


class BothScored(NamedTuple):
    """The members of a group that both rewards scored, in standard deviations."""

    members: list[Member]
    firsts: list[float]
    seconds: list[float]
    tau: float | None

    @classmethod
    def of(cls, group: Sequence[Member], pair: Pair, scales: Sequence[Scale]) -> "BothScored":
        found = [(member, member.values[pair[0]], member.values[pair[1]]) for member in group]
        both = [(member, a, b) for member, a, b in found if a is not None and b is not None]
        return cls(
            [member for member, _, _ in both],
            [scales[pair[0]].standard(a) for _, a, _ in both],
            [scales[pair[1]].standard(b) for _, _, b in both],
            kendall_tau([(a, b) for _, a, b in both]),
        )


def kendall_tau(scores: Iterable[tuple[float, float]]) -> float | None:
    """Tau-b, which allows for ties. None if either side is flat."""
    agreed = first_decides = second_decides = 0
    for (a1, b1), (a2, b2) in itertools.combinations(scores, 2):
        first, second = (a1 > a2) - (a1 < a2), (b1 > b2) - (b1 < b2)
        agreed += first * second
        first_decides += first != 0
        second_decides += second != 0
    return agreed / math.sqrt(first_decides * second_decides) if first_decides and second_decides else None


class Disagreements:
    """The samples that the two rewards do not push the same way: at most one a group, in each direction.

    They are measured from the rest of their group, since a reward model's level differs by prompt. Not so
    in a log, where a hack may have taken over a whole group.
    """

    def __init__(self, pair: Pair, scales: Sequence[Scale], within_groups: bool) -> None:
        self._pair, self._scales, self._within_groups = pair, scales, within_groups
        self._kept: dict[int, list[tuple[float, int, Member, list[float] | None]]] = {1: [], -1: []}

    def add(self, group: BothScored) -> None:
        size, means = len(group.members), (fmean(group.firsts), fmean(group.seconds))
        found = []
        for member, *own in zip(group.members, group.firsts, group.seconds, strict=True):
            usual = None
            if self._within_groups and size > 1:
                usual = [(size * mean - value) / (size - 1) for mean, value in zip(means, own, strict=True)]
            first, second = (round(value - rest, 9) for value, rest in zip(own, usual or (0, 0), strict=True))
            if first * second <= 0:
                found.append((first - second, member, usual))
        for sign, kept in self._kept.items():
            if leads := [(sign * gap, m.id, m, usual) for gap, m, usual in found if sign * gap > 0]:
                (heapq.heappush if len(kept) < EXAMPLES else heapq.heappushpop)(kept, max(leads))

    def favoured(self, sign: int, store: Store) -> list[Disagreement]:
        """By the first reward, or with -1 by the second."""
        return [self._shown(store, member, usual) for *_, member, usual in sorted(self._kept[sign])[::-1]]

    def _shown(self, store: Store, member: Member, usual: list[float] | None) -> Disagreement:
        texts, facts = store.texts(member.id), member.facts
        example = Example.of(texts.readings[self._pair[0]], Score(0))
        words = ("rejected", "chosen") if facts.is_preference else ("wrong", "correct")
        return Disagreement(
            place=texts.place,
            step=facts.step,
            label=None if facts.label is None else words[facts.label],
            prompt=example.prompt,
            completion=example.completion,
            reference=example.reference,
            scores=[member.values[side] or 0.0 for side in self._pair],
            reasons=[store.reason(side, member.id) for side in self._pair],
            usual=[self._scales[side].raw(z) for side, z in zip(self._pair, usual or (0, 0), strict=True)],
            within_group=usual is not None,
        )
