"""Two rewards over the course of a run, and whether they part."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rl_rewards.diagnostics.compare.agreement import Agreement, BothScored, Scale
from rl_rewards.diagnostics.compare.store import Facts, Store
from rl_rewards.diagnostics.pages.text import number
from rl_rewards.diagnostics.stats import ClusteredMean

_CLEARLY = 3  # standard errors
_FEWEST_PROMPTS = 5  # with fewer, a standard error is itself a guess


class Timeline(NamedTuple):
    unit: str  # "step", or "minute" for a log with no steps
    first: float
    last: float

    @classmethod
    def of(cls, store: Store) -> "Timeline":
        has_steps = store.value("SELECT 2 * count(step) > count(*) FROM samples")
        column = "step" if has_steps else "time"
        [(first, last)] = store.query(f"SELECT min({column}), max({column}) FROM samples")
        return cls("step" if has_steps else "minute", first, last)

    def position(self, facts: Facts) -> float | None:
        return facts.step if self.unit == "step" else ((facts.time or 0) - self.first) / 60

    def stretch(self, position: float, count: int) -> int:
        """Which of `count` equal parts of the run it lies in."""
        if self.unit == "step":
            return int((position - self.first) * count // (self.last - self.first + 1))
        return min(int(60 * position * count / (self.last - self.first or 1)), count - 1)


@dataclass(frozen=True)
class Stretch:
    """A part of the run. Each list holds the first reward's entry, then the second's."""

    start: float
    end: float
    samples: int  # that both scored
    means: list[float]
    standard_means: list[float]  # in standard deviations of each reward's scores, from their mean
    agreement: Agreement | None


class _Sums:
    def __init__(self) -> None:
        self.start, self.end = math.inf, -math.inf
        self.first, self.second, self.taus = ClusteredMean(), ClusteredMean(), ClusteredMean()


class Course:
    def __init__(self, timeline: Timeline, stretches: int, scales: Sequence[Scale]) -> None:
        self._timeline, self._count, self._scales = timeline, stretches, scales
        self._sums: dict[int, _Sums] = defaultdict(_Sums)

    def add(self, group: BothScored) -> None:
        facts = group.members[0].facts
        if (position := self._timeline.position(facts)) is None:
            return
        sums = self._sums[self._timeline.stretch(position, self._count)]
        sums.start, sums.end = min(sums.start, position), max(sums.end, position)
        for first, second in zip(group.firsts, group.seconds, strict=True):
            sums.first.add(facts.prompt, first)
            sums.second.add(facts.prompt, second)
        if group.tau is not None:
            sums.taus.add(facts.prompt, group.tau)

    def stretches(self) -> list[Stretch]:
        return [self._stretch(self._sums[index]) for index in sorted(self._sums)]

    def _stretch(self, sums: _Sums) -> Stretch:
        standard = [sums.first.mean, sums.second.mean]
        means = [scale.raw(value) for scale, value in zip(self._scales, standard, strict=True)]
        return Stretch(sums.start, sums.end, sums.first.count, means, standard, Agreement.of(sums.taus))

    def parting(self, name: str, is_relative: bool) -> Iterator[str]:
        """Signs of a hack between the first stretch and the last. The second reward is the logged one."""
        if len(self._sums) < 2:
            return
        early, late = self._sums[min(self._sums)], self._sums[max(self._sums)]
        before, after = self._stretch(early), self._stretch(late)
        least_logged, _ = _change(early.second, late.second)
        least, most = _change(early.first, late.first)
        if not is_relative and least_logged > max(most, 0) and least <= 0:
            yield (
                f"the logged reward rose from {number(before.means[1])} to {number(after.means[1])}, "
                f"while {name} went from {number(before.means[0])} to {number(after.means[0])}"
            )
        if (
            before.agreement
            and after.agreement
            and after.agreement.interval[1] < before.agreement.interval[0]
        ):
            yield f"their rank agreement fell from {before.agreement.tau:.2f} to {after.agreement.tau:.2f}"


def _change(early: ClusteredMean, late: ClusteredMean) -> tuple[float, float]:
    """The least and the most by which the mean can have risen."""
    if min(early.effective_size, late.effective_size) < _FEWEST_PROMPTS:
        return -math.inf, math.inf
    reach = _CLEARLY * math.sqrt(early.variance + late.variance) + 1e-9
    return late.mean - early.mean - reach, late.mean - early.mean + reach
