"""The whole comparison. Its fields are the JSON's keys, which are only ever added to."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rl_rewards.diagnostics.compare.accuracy import (
    Accuracy,
    Basis,
    Difference,
    Standings,
    measure_accuracy,
    prefer_longer,
)
from rl_rewards.diagnostics.compare.agreement import (
    Agreement,
    BothScored,
    Disagreement,
    Disagreements,
    Pair,
    Scale,
)
from rl_rewards.diagnostics.compare.course import Course, Stretch, Timeline
from rl_rewards.diagnostics.compare.reading import InputReader
from rl_rewards.diagnostics.compare.rewardbench import Sections, section_scores
from rl_rewards.diagnostics.compare.sides import Side
from rl_rewards.diagnostics.compare.store import LARGEST_GROUP, Store
from rl_rewards.diagnostics.examples import FailureCause
from rl_rewards.diagnostics.pages.text import percent, plural
from rl_rewards.diagnostics.runs import GROUPING_NOTE
from rl_rewards.diagnostics.stats import ClusteredMean, Interval

COMPARE_VERSION = 1
STRETCHES = 20


@dataclass(frozen=True)
class RewardFigures:
    name: str
    config: str | None
    accuracy: float | None  # this and the next three are None without labels
    interval: Interval | None
    ties: float | None
    accuracy_where_scored: float | None
    prefers_longer: float | None
    scored: int
    skipped: int
    failures: int
    samples_per_second: float | None
    subsets: dict[str, Accuracy]
    rewardbench: Sections | None
    causes: list[FailureCause]


@dataclass(frozen=True)
class PairFigures:
    first: str
    second: str
    difference: float | None
    interval: Interval | None
    agreement: Agreement | None
    subsets: dict[str, Difference]
    steps: list[Stretch]
    fifths: list[Stretch]
    parting: list[str]
    first_favours: list[Disagreement]
    second_favours: list[Disagreement]


@dataclass(frozen=True)
class Subset:
    basis: Basis
    count: int


@dataclass(frozen=True)
class Measurements:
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
    labels_prefer_longer: float | None
    by: str | None
    subsets: dict[str, Subset]
    unit: str | None  # of a stretch's start and end
    rewards: list[RewardFigures]
    logged: RewardFigures | None
    pairs: list[PairFigures]
    notes: list[str]

    @property
    def sides(self) -> list[RewardFigures]:
        return [*self.rewards, *filter(None, [self.logged])]


def conclude(store: Store, reader: InputReader, sides: Sequence[Side]) -> Measurements:
    overall = measure_accuracy(store, len(sides))
    subsets = {
        name: standings
        for name, number in sorted(reader.subsets.items())
        if (standings := measure_accuracy(store, len(sides), number))
    }
    labels_longer, longer = prefer_longer(store, len(sides), has_labels=overall is not None)
    figures = [_reward(store, side, overall, subsets, longer[side.number]) for side in sides]
    timeline = Timeline.of(store) if reader.logged else None
    scales = [Scale.of(store, side.number) for side in sides]
    pairs = [
        _pair(store, first, second, scales, timeline, overall, subsets)
        for first, second in itertools.combinations(sides, 2)
    ]
    [(groups, samples)] = store.query("SELECT max(group_number) + 1, count(*) FROM samples")
    return Measurements(
        compare_version=COMPARE_VERSION,
        files=list(map(str, reader.files)),
        rows=reader.rows,
        limit=reader.options.limit,
        seed=reader.options.seed,
        groups=groups,
        samples=samples,
        basis=overall.basis if overall else None,
        count=overall.count if overall else 0,
        chance=overall.chance if overall else None,
        labels_prefer_longer=labels_longer,
        by=reader.options.by,
        subsets={name: Subset(each.basis, each.count) for name, each in subsets.items()},
        unit=timeline.unit if timeline else None,
        rewards=[each for each in figures if each.config],
        logged=next((each for each in figures if not each.config), None),
        pairs=pairs,
        notes=[
            *_notes_on_input(store, reader, overall, subsets, timeline),
            *_notes_on_rewards(sides, overall),
        ],
    )


def _reward(
    store: Store, side: Side, overall: Standings | None, subsets: dict[str, Standings], longer: float | None
) -> RewardFigures:
    own = overall.accuracies[side.number] if overall else None
    return RewardFigures(
        name=side.name,
        config=side.config,
        accuracy=own.accuracy if own else None,
        interval=own.interval if own else None,
        ties=own.ties if own else None,
        accuracy_where_scored=own.accuracy_where_scored if own else None,
        prefers_longer=longer,
        scored=side.scored,
        skipped=side.skipped,
        failures=side.failed,
        # Failing and skipping are quick, so they do not count.
        samples_per_second=side.scored / side.seconds if side.seconds else None,
        subsets={name: each.accuracies[side.number] for name, each in subsets.items()},
        rewardbench=section_scores(store, side.number),
        causes=side.failures.most_common(),
    )


def _pair(
    store: Store,
    first: Side,
    second: Side,
    scales: Sequence[Scale],
    timeline: Timeline | None,
    overall: Standings | None,
    subsets: dict[str, Standings],
) -> PairFigures:
    pair: Pair = first.number, second.number
    is_relative = first.is_relative or second.is_relative
    taus, examples = ClusteredMean(), Disagreements(pair, scales, within_groups=is_relative or not timeline)
    both = [scales[side] for side in pair]
    courses = [Course(timeline, count, both) for count in (STRETCHES, 5)] if timeline else []
    for members in store.groups():
        if (group := BothScored.of(members, pair, scales)).members:
            examples.add(group)
            for course in courses:
                course.add(group)
        if group.tau is not None:
            taus.add(members[0].facts.prompt, group.tau)
    steps, fifths = [course.stretches() for course in courses] or ([], [])
    return PairFigures(
        first=first.name,
        second=second.name,
        difference=overall.differences[pair].difference if overall else None,
        interval=overall.differences[pair].interval if overall else None,
        agreement=Agreement.of(taus),
        subsets={name: each.differences[pair] for name, each in subsets.items()},
        steps=steps,
        fifths=fifths,
        parting=[] if second.config else list(courses[1].parting(first.name, is_relative)),
        first_favours=examples.favoured(1, store),
        second_favours=examples.favoured(-1, store),
    )


def _notes_on_input(
    store: Store,
    reader: InputReader,
    overall: Standings | None,
    subsets: dict[str, Standings],
    timeline: Timeline | None,
) -> Iterator[str]:
    if reader.blank_rows:
        yield f"Left out {plural(reader.blank_rows, 'row')} with no replies."
    if not overall and store.value("SELECT count(label) FROM samples"):
        yield "All the labels are the same, so there is no accuracy."
    elif not overall and reader.options.by:
        yield "--by splits the accuracy, and there is none without labels."
    elif missing := [name for name in reader.subsets if name not in subsets]:
        yield f"--by: {plural(len(missing), 'subset')} left out, with no better and worse reply to compare."
    if timeline and timeline.unit != "step":
        yield "The log has no steps, so it goes by time." + (
            "" if reader.options.group_size else f" {GROUPING_NOTE}"
        )
    if store.has_cut_groups:
        yield f"A prompt has over {LARGEST_GROUP} completions, which are compared in groups of that many."


def _notes_on_rewards(sides: Sequence[Side], overall: Standings | None) -> Iterator[str]:
    for side in sides:
        if side.is_relative and overall and overall.basis == "pooled":
            yield f"{side.name} ranks within a group, so it needs right and wrong completions of one prompt."
        counts = {"failed on": side.failed, "skipped": side.skipped}
        unscored = " and ".join(f"{verb} {plural(n, 'sample')}" for verb, n in counts.items() if n)
        if not side.scored:
            yield f"{side.name} scored nothing: it {unscored}."
        elif unscored and not overall:
            yield f"{side.name} {unscored}, which the agreement leaves out."
        elif unscored and overall:
            rest = overall.accuracies[side.number].accuracy_where_scored
            others = "" if rest is None else f"; of the others it wins {percent(rest, precise=True)}"
            yield f"{side.name} {unscored}. A comparison that lacks a score counts as lost{others}."
