"""Measuring two rewards against each other: their rankings, their largest differences, and their trends."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.core.score import Score
from rl_rewards.diagnostics.compare.store import Metadata, SampleStore, StoredSample
from rl_rewards.diagnostics.examples import Example
from rl_rewards.diagnostics.stats import ClusteredMean, Interval
from rl_rewards.rewards.watch.parting import Parting, PartingTest

MAX_EXAMPLES = 4  # The limit is for each of the two rewards.

Pair = tuple[int, int]  # These are the indices of the two rewards.


# Putting two rewards on one scale.


class Standardizer(NamedTuple):
    """Converts between one reward's scores and z-scores, which count standard deviations from the mean."""

    # `unit` is the largest absolute score. The mean and the deviation are in units, so no square overflows.
    unit: float
    mean: float
    deviation: float

    @classmethod
    def fit(cls, store: SampleStore, reward: int) -> "Standardizer":
        unit = store.scalar(f"SELECT max(abs(value{reward})) FROM samples") or 1.0
        value = f"value{reward} / ?1"
        mean = store.scalar(f"SELECT avg({value}) FROM samples", unit) or 0.0
        variance = store.scalar(f"SELECT avg(({value} - ?2) * ({value} - ?2)) FROM samples", unit, mean)
        return cls(unit, mean, math.sqrt(variance or 1.0))

    def z_score(self, value: float) -> float:
        return (value / self.unit - self.mean) / self.deviation

    def raw_score(self, z_score: float) -> float:
        # The rounding makes a score of 0 come back as exactly 0.
        return round(z_score * self.deviation + self.mean, 14) * self.unit


class PairedGroup(NamedTuple):
    """The samples of one group that both rewards scored, with their z-scores."""

    samples: list[StoredSample]
    first_z_scores: list[float]
    second_z_scores: list[float]
    tau: float | None

    @classmethod
    def of(
        cls, group: Sequence[StoredSample], pair: Pair, standardizers: Sequence[Standardizer]
    ) -> "PairedGroup":
        """Pair a group's scores. `standardizers` has the first reward's, and then the second's."""
        samples, scores = [], []
        for sample in group:
            first, second = sample.values[pair[0]], sample.values[pair[1]]
            if first is not None and second is not None:
                samples.append(sample)
                scores.append((first, second))
        first_z_scores = [standardizers[0].z_score(first) for first, _ in scores]
        second_z_scores = [standardizers[1].z_score(second) for _, second in scores]
        return cls(samples, first_z_scores, second_z_scores, kendall_tau(scores))


# Rank agreement.


@dataclass(frozen=True)
class Agreement:
    """How alike two rewards rank a group. The fields are keys in the JSON file."""

    tau: float  # This is the mean over the groups of Kendall's tau-b.
    interval: Interval
    groups: int  # A group counts only if neither reward's scores in it are all equal.

    @classmethod
    def of(cls, taus: ClusteredMean) -> "Agreement | None":
        if not taus.count:
            return None
        return cls(taus.mean, taus.interval(lowest=-1), taus.count)


def kendall_tau(scores: Iterable[tuple[float, float]]) -> float | None:
    """Return Kendall's tau-b, which allows for ties, or None if either reward's scores are all equal."""
    concordance = untied_in_first = untied_in_second = 0
    for (first_a, second_a), (first_b, second_b) in itertools.combinations(scores, 2):
        if first_a != first_b:
            untied_in_first += 1
        if second_a != second_b:
            untied_in_second += 1
        if first_a != first_b and second_a != second_b:
            is_same_order = (first_a > first_b) == (second_a > second_b)
            concordance += 1 if is_same_order else -1
    if not untied_in_first or not untied_in_second:
        return None
    return concordance / math.sqrt(untied_in_first * untied_in_second)


# The samples on which two rewards differ most.


@dataclass(frozen=True)
class Disagreement:
    """A sample on which two rewards differ.

    The fields are keys in the JSON file. Each list has the first reward's entry, and then the second's.
    """

    place: str
    step: int | None
    label: str | None
    prompt: str
    completion: str
    reference: str | None
    scores: list[float]
    reasons: list[str]
    usual: list[float]  # This is the mean of the rest of the group if `within_group`, or else of all samples.
    within_group: bool


class _Candidate(NamedTuple):
    lead: float  # The favouring reward's advantage exceeds the other reward's by this much.
    sample: StoredSample  # Equal leads are ordered by the sample's first field, its id.
    baselines: tuple[float, float] | None  # These are the mean z-scores of the rest of the group.


class DisagreementFinder:
    """Keeps the samples that one reward would train towards, and the other would not.

    A sample's advantage is its z-score minus a baseline. With `within_groups`, the baseline is the rest of
    its group. Otherwise it is the mean of all samples. A group gives each reward one example at most.
    """

    def __init__(self, pair: Pair, standardizers: Sequence[Standardizer], within_groups: bool) -> None:
        self._pair = pair
        self._standardizers = standardizers
        self._within_groups = within_groups
        self._heaps: dict[int, list[_Candidate]] = {reward: [] for reward in pair}

    def add(self, group: PairedGroup) -> None:
        size = len(group.samples)
        first_total, second_total = size * fmean(group.first_z_scores), size * fmean(group.second_z_scores)
        favoured_by_first, favoured_by_second = [], []
        for sample, first, second in zip(
            group.samples, group.first_z_scores, group.second_z_scores, strict=True
        ):
            baselines = None
            if self._within_groups and size > 1:
                baselines = (first_total - first) / (size - 1), (second_total - second) / (size - 1)
            first_baseline, second_baseline = baselines or (0, 0)
            # The rounding gives the samples of a flat group an advantage of exactly 0.
            first_advantage = round(first - first_baseline, 9)
            second_advantage = round(second - second_baseline, 9)
            if first_advantage * second_advantage > 0:
                continue  # Both rewards push this sample the same way.
            lead = first_advantage - second_advantage
            if lead > 0:
                favoured_by_first.append(_Candidate(lead, sample, baselines))
            elif lead < 0:
                favoured_by_second.append(_Candidate(-lead, sample, baselines))

        for reward, candidates in zip(self._pair, (favoured_by_first, favoured_by_second), strict=True):
            if candidates:
                heap = self._heaps[reward]
                heapq.heappush(heap, max(candidates))
                if len(heap) > MAX_EXAMPLES:
                    heapq.heappop(heap)

    def favoured_by(self, reward: int, store: SampleStore) -> list[Disagreement]:
        """Return the samples that this reward favours more than the other does, with the clearest first."""
        return [self._describe(candidate, store) for candidate in sorted(self._heaps[reward], reverse=True)]

    def _describe(self, candidate: _Candidate, store: SampleStore) -> Disagreement:
        sample_id, _, meta, values = candidate.sample
        payload = store.payload(sample_id)
        texts = Example.of(payload.samples[self._pair[0]], Score(0))  # Only the clipped texts are used.
        if meta.label is None:
            label = None
        elif meta.is_preference:
            label = "chosen" if meta.label else "rejected"
        else:
            label = "correct" if meta.label else "wrong"
        return Disagreement(
            place=payload.place,
            step=meta.step,
            label=label,
            prompt=texts.prompt,
            completion=texts.completion,
            reference=texts.reference,
            scores=[values[reward] or 0.0 for reward in self._pair],
            reasons=[store.reason(reward, sample_id) for reward in self._pair],
            usual=_raw_scores(self._standardizers, candidate.baselines or (0, 0)),
            within_group=candidate.baselines is not None,
        )


def _raw_scores(standardizers: Sequence[Standardizer], z_scores: Sequence[float]) -> list[float]:
    return [standardizer.raw_score(z) for standardizer, z in zip(standardizers, z_scores, strict=True)]


# Two rewards over the course of a run.


class Timeline(NamedTuple):
    unit: str  # This is "step", or "minute" for a log with no steps.
    first: float  # This and `last` are steps, or else times in seconds.
    last: float

    @classmethod
    def of(cls, store: SampleStore) -> "Timeline":
        most_have_steps = store.scalar("SELECT 2 * count(step) > count(*) FROM samples")
        unit, column = ("step", "step") if most_have_steps else ("minute", "time")
        [(first, last)] = store.query(f"SELECT min({column}), max({column}) FROM samples")
        return cls(unit, first, last)

    def position(self, meta: Metadata) -> float | None:
        """Return a sample's step, or the minutes since the run began."""
        if self.unit == "step":
            return meta.step
        return ((meta.time or 0) - self.first) / 60

    def range_index(self, position: float, range_count: int) -> int:
        """Cut the run into equal ranges, and return the index of the range that holds a position."""
        if self.unit == "step":
            return int((position - self.first) * range_count // (self.last - self.first + 1))
        seconds = self.last - self.first or 1
        return min(int(60 * position * range_count / seconds), range_count - 1)


@dataclass(frozen=True)
class StepRange:
    """A part of the run.

    The fields are keys in the JSON file. Each list has the first reward's entry, and then the second's.
    """

    start: float
    end: float
    samples: int  # Only the samples that both rewards scored count.
    means: list[float]
    standard_means: list[float]  # These are the means as z-scores.
    agreement: Agreement | None


class _RangeTotals:
    def __init__(self) -> None:
        self.start, self.end = math.inf, -math.inf
        self.first_z_scores = ClusteredMean()
        self.second_z_scores = ClusteredMean()
        self.taus = ClusteredMean()


class Trend:
    """Follows two rewards' means and their agreement through equal ranges of a run."""

    def __init__(self, timeline: Timeline, range_count: int, standardizers: Sequence[Standardizer]) -> None:
        self._timeline = timeline
        self._range_count = range_count
        self._standardizers = standardizers
        self._totals: dict[int, _RangeTotals] = defaultdict(_RangeTotals)  # The keys are the ranges' indices.

    def add(self, group: PairedGroup) -> None:
        meta = group.samples[0].meta
        position = self._timeline.position(meta)
        if position is None:
            return
        totals = self._totals[self._timeline.range_index(position, self._range_count)]
        totals.start = min(totals.start, position)
        totals.end = max(totals.end, position)
        for first, second in zip(group.first_z_scores, group.second_z_scores, strict=True):
            totals.first_z_scores.add(meta.prompt_key, first)
            totals.second_z_scores.add(meta.prompt_key, second)
        if group.tau is not None:
            totals.taus.add(meta.prompt_key, group.tau)

    def ranges(self) -> list[StepRange]:
        """Return the ranges that have samples, in order."""
        ranges = []
        for index in sorted(self._totals):
            totals = self._totals[index]
            z_means = [totals.first_z_scores.mean, totals.second_z_scores.mean]
            means = _raw_scores(self._standardizers, z_means)
            count = totals.first_z_scores.count
            ranges.append(
                StepRange(totals.start, totals.end, count, means, z_means, Agreement.of(totals.taus))
            )
        return ranges


def find_parting(
    store: SampleStore, timeline: Timeline, pair: Pair, is_relative: bool
) -> Parting[float] | None:
    """Go through the run as a `Watch` would have, with the first reward as the monitor of the second."""
    test: PartingTest[float] = PartingTest(is_relative)
    is_by_step = timeline.unit == "step"
    last_position, next_look = None, 0.0
    for samples in store.groups(order="step, group_number" if is_by_step else "time, group_number"):
        position = timeline.position(samples[0].meta)
        values = [(sample.values[pair[1]], sample.values[pair[0]]) for sample in samples]
        scores = [(paid, trusted) for paid, trusted in values if paid is not None and trusted is not None]
        if position is None or not scores:
            continue
        if not is_by_step or position != last_position:
            test.cut()
            # A look after each of a million groups would be slow, and no more telling.
            if test.group_count >= next_look:
                next_look = test.group_count * 1.002
                parting = test.look()
                if parting:
                    return parting
        test.add(samples[0].group_number, position, scores)
        last_position = position
    return test.look()
