"""Putting a comparison's result together.

The result's fields, at every depth, are the JSON file's keys: never rename or remove one.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rl_rewards.diagnostics.compare.accuracy import (
    Accuracies,
    Accuracy,
    AllRows,
    Basis,
    Difference,
    measure_accuracy,
    measure_length_bias,
)
from rl_rewards.diagnostics.compare.agreement import (
    Agreement,
    Disagreement,
    DisagreementFinder,
    PairedGroup,
    Standardizer,
    StepRange,
    Timeline,
    Trend,
    find_parting,
)
from rl_rewards.diagnostics.compare.reading import InputReader
from rl_rewards.diagnostics.compare.rewardbench import RewardBenchResult, measure_rewardbench
from rl_rewards.diagnostics.compare.scoring import ComparedReward
from rl_rewards.diagnostics.compare.store import MAX_GROUP_SIZE, SampleStore
from rl_rewards.diagnostics.examples import FailureCause
from rl_rewards.diagnostics.pages.text import percent, plural
from rl_rewards.diagnostics.runs import GROUPING_NOTE
from rl_rewards.diagnostics.stats import ClusteredMean, Interval

COMPARE_VERSION = 1
MAX_STEP_RANGES = 20


@dataclass(frozen=True)
class RewardResult:
    name: str
    config: str | None
    # These five are None if the input has no labels.
    accuracy: float | None
    interval: Interval | None
    ties: float | None
    accuracy_where_scored: float | None
    all_rows: Accuracy | None

    prefers_longer: float | None
    scored: int
    skipped: int
    failures: int
    samples_per_second: float | None
    subsets: dict[str, Accuracy]
    rewardbench: RewardBenchResult | None
    causes: list[FailureCause]


@dataclass(frozen=True)
class PairResult:
    first: str
    second: str
    difference: float | None
    interval: Interval | None
    all_rows: Difference | None
    agreement: Agreement | None
    subsets: dict[str, Difference]
    # These four are empty unless the input is a log.
    steps: list[StepRange]
    fifths: list[StepRange]
    parting: list[str]  # These are the signs that the logged reward was hacked.
    parted_at: float | None  # This is the step, or the minute, at which they began.

    first_favours: list[Disagreement]
    second_favours: list[Disagreement]


@dataclass(frozen=True)
class Subset:
    basis: Basis
    count: int
    all_rows: AllRows | None


@dataclass(frozen=True)
class CompareResult:
    compare_version: int
    files: list[str]
    rows: int
    limit: int | None
    seed: int
    groups: int
    samples: int
    basis: Basis | None
    count: int
    chance: float | None
    all_rows: AllRows | None
    labels_prefer_longer: float | None
    by: str | None
    subsets: dict[str, Subset]
    unit: str | None  # A `StepRange`'s start and end are in this unit.
    rewards: list[RewardResult]
    logged: RewardResult | None
    pairs: list[PairResult]
    notes: list[str]

    @property
    def all_rewards(self) -> list[RewardResult]:
        """The configs' results, and then the log's own."""
        return [*self.rewards, self.logged] if self.logged else self.rewards


def compare_result(
    store: SampleStore, reader: InputReader, rewards: Sequence[ComparedReward]
) -> CompareResult:
    """Measure each reward, and each pair of rewards, from the scores in the store."""
    is_relative = [reward.is_relative for reward in rewards]
    overall = measure_accuracy(store, is_relative)
    subsets = {}
    for name, number in sorted(reader.subset_numbers.items()):
        accuracies = measure_accuracy(store, is_relative, number)
        if accuracies:
            subsets[name] = accuracies
    labels_prefer_longer, prefers_longer = measure_length_bias(
        store, len(rewards), has_labels=overall is not None
    )
    results = [
        _reward_result(store, reward, overall, subsets, prefers_longer[reward.index]) for reward in rewards
    ]

    timeline = Timeline.of(store) if reader.logged_reward else None
    all_standardizers = [Standardizer.fit(store, reward.index) for reward in rewards]
    pairs = []
    for first, second in itertools.combinations(rewards, 2):
        standardizers = all_standardizers[first.index], all_standardizers[second.index]
        pairs.append(_pair_result(store, first, second, standardizers, timeline, overall, subsets))

    notes = list(_notes_on_input(store, reader, overall, subsets, timeline))
    for reward in rewards:
        notes += _notes_on_reward(reward, overall)
    [(groups, samples)] = store.query("SELECT max(group_number) + 1, count(*) FROM samples")
    return CompareResult(
        compare_version=COMPARE_VERSION,
        files=[str(path) for path in reader.files],
        rows=reader.rows,
        limit=reader.options.limit,
        seed=reader.options.seed,
        groups=groups,
        samples=samples,
        basis=overall.basis if overall else None,
        count=overall.count if overall else 0,
        chance=overall.chance if overall else None,
        all_rows=overall.all_rows if overall else None,
        labels_prefer_longer=labels_prefer_longer,
        by=reader.options.by,
        subsets={
            name: Subset(subset.basis, subset.count, subset.all_rows) for name, subset in subsets.items()
        },
        unit=timeline.unit if timeline else None,
        rewards=[result for result in results if result.config],
        logged=results[-1] if reader.logged_reward else None,
        pairs=pairs,
        notes=notes,
    )


def _reward_result(
    store: SampleStore,
    reward: ComparedReward,
    overall: Accuracies | None,
    subsets: dict[str, Accuracies],
    prefers_longer: float | None,
) -> RewardResult:
    accuracy = overall.by_reward[reward.index] if overall else None
    return RewardResult(
        name=reward.name,
        config=reward.config,
        accuracy=accuracy.accuracy if accuracy else None,
        interval=accuracy.interval if accuracy else None,
        ties=accuracy.ties if accuracy else None,
        accuracy_where_scored=accuracy.accuracy_where_scored if accuracy else None,
        all_rows=accuracy.all_rows if accuracy else None,
        prefers_longer=prefers_longer,
        scored=reward.scored,
        skipped=reward.skipped,
        failures=reward.failed,
        # Failing and skipping are quick, so those samples would inflate the speed.
        samples_per_second=reward.scored / reward.seconds if reward.seconds else None,
        subsets={name: subset.by_reward[reward.index] for name, subset in subsets.items()},
        rewardbench=measure_rewardbench(store, reward.index),
        causes=reward.failures.most_common(),
    )


def _pair_result(
    store: SampleStore,
    first: ComparedReward,
    second: ComparedReward,
    standardizers: Sequence[Standardizer],
    timeline: Timeline | None,
    overall: Accuracies | None,
    subsets: dict[str, Accuracies],
) -> PairResult:
    pair = first.index, second.index
    is_relative = first.is_relative or second.is_relative
    # A reward model's level differs by prompt, so a sample is measured against its group. In a log it is
    # measured against the whole run, if the rewards allow, because a hack may have taken over a whole group.
    disagreements = DisagreementFinder(pair, standardizers, within_groups=is_relative or timeline is None)
    trends = []
    if timeline:
        trends = [Trend(timeline, MAX_STEP_RANGES, standardizers), Trend(timeline, 5, standardizers)]
    taus = ClusteredMean()
    for samples in store.groups():
        group = PairedGroup.of(samples, pair, standardizers)
        if not group.samples:
            continue
        disagreements.add(group)
        for trend in trends:
            trend.add(group)
        if group.tau is not None:
            taus.add(samples[0].meta.prompt_key, group.tau)

    steps, fifths = [trend.ranges() for trend in trends] or ([], [])
    parting = None
    if timeline and second.config is None:  # The second reward is the log's own.
        parting = find_parting(store, timeline, pair, first.is_relative)
    return PairResult(
        first=first.name,
        second=second.name,
        difference=overall.differences[pair].difference if overall else None,
        interval=overall.differences[pair].interval if overall else None,
        all_rows=overall.differences[pair].all_rows if overall else None,
        agreement=Agreement.of(taus),
        subsets={name: subset.differences[pair] for name, subset in subsets.items()},
        steps=steps,
        fifths=fifths,
        parting=[parting.sign] if parting else [],
        parted_at=parting.onset if parting else None,
        first_favours=disagreements.favoured_by(first.index, store),
        second_favours=disagreements.favoured_by(second.index, store),
    )


def _notes_on_input(
    store: SampleStore,
    reader: InputReader,
    overall: Accuracies | None,
    subsets: dict[str, Accuracies],
    timeline: Timeline | None,
) -> Iterator[str]:
    if reader.blank_rows:
        yield f"Left out {plural(reader.blank_rows, 'row')} with no replies."

    unmeasured = len(reader.subset_numbers) - len(subsets)
    if not overall and store.scalar("SELECT count(label) FROM samples"):
        yield "All the labels are the same, so there is no accuracy."
    elif not overall and reader.options.by:
        yield "--by splits the accuracy, and there is none without labels."
    elif unmeasured:
        yield f"--by: {plural(unmeasured, 'subset')} left out, with no better and worse reply to compare."

    if timeline and timeline.unit != "step":
        note = "The log has no steps, so it goes by time."
        yield note if reader.options.group_size else f"{note} {GROUPING_NOTE}"
    if store.has_cut_groups:
        yield f"A prompt has over {MAX_GROUP_SIZE} completions, which are compared in groups of that many."


def _notes_on_reward(reward: ComparedReward, overall: Accuracies | None) -> Iterator[str]:
    name = reward.name
    if reward.is_relative and overall and overall.basis == "pooled":
        yield f"{name} ranks within a group, so it needs right and wrong completions of one prompt."

    clauses = []
    if reward.failed:
        clauses.append(f"failed on {plural(reward.failed, 'sample')}")
    if reward.skipped:
        clauses.append(f"skipped {plural(reward.skipped, 'sample')}")
    if not clauses:
        return
    failed_or_skipped = " and ".join(clauses)
    if not reward.scored:
        yield f"{name} scored nothing: it {failed_or_skipped}."
    elif not overall:
        yield f"{name} {failed_or_skipped}, which the agreement leaves out."
    else:
        accuracy = overall.by_reward[reward.index].accuracy_where_scored
        others = "" if accuracy is None else f"; of the others it wins {percent(accuracy, precise=True)}"
        yield f"{name} {failed_or_skipped}. A comparison that lacks a score counts as lost{others}."
