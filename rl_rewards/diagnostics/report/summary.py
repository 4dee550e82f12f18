"""Summarising a run's logs as the curves and figures that the report shows."""

import itertools
import math
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rl_rewards.data.scratch import scratch_database
from rl_rewards.diagnostics.examples import Example, FailureCause
from rl_rewards.diagnostics.report.curves import Curve, RunAxis, query_curves
from rl_rewards.diagnostics.report.monitors import MonitorStore, MonitorSummary
from rl_rewards.diagnostics.report.reading import LogReader, RunStore
from rl_rewards.diagnostics.runs import GENERATION_ORDER, GROUPING_NOTE, starts_new_group
from rl_rewards.diagnostics.stats import MAX_SCORE, GroupStats
from rl_rewards.errors import UsageError

MAX_REWARDS = 16
LENGTH_BINS = 24


@dataclass(frozen=True)
class RewardSummary:
    name: str
    axis: RunAxis
    ranks: int
    outcomes: Counter[str]  # The keys are the four statuses and "fallback".
    reward: Curve
    parts: dict[str, Curve]
    rates: dict[str, Curve]  # There is one for each outcome that occurs, except "ok".
    length: Curve
    truncated: Curve  # This covers only the samples that say whether they were cut off.
    length_bin_width: int
    by_length: Curve  # This is the reward in bins of `length_bin_width` characters, not in bins of the run.
    flat: Curve
    length_correlation: Curve
    causes: list[FailureCause]
    best: list[Example]
    worst: list[Example]
    notes: list[str]


@dataclass(frozen=True)
class Report:
    files: list[Path]
    cut_lines: int
    rewards: list[RewardSummary]  # Several `Log`s can share a file.
    monitors: list[MonitorSummary]  # There is one for each `Watch`.


def read_report(
    files: list[Path], group_size: int | None = None, on_progress: Callable[[int], None] = lambda rows: None
) -> Report:
    """Read the logs, and summarise each reward that wrote to them."""
    reader = LogReader(files)
    stores: dict[str, RunStore] = {}
    monitor_stores: dict[tuple[str, str], MonitorStore] = {}
    with ExitStack() as databases:

        def new_database() -> sqlite3.Connection:
            if len(stores) + len(monitor_stores) == MAX_REWARDS:
                raise UsageError(f"the logs are of over {MAX_REWARDS} rewards. Report on fewer files.")
            return databases.enter_context(scratch_database())

        for count, (sample, record) in enumerate(reader.records(), 1):
            if record.watched:
                names = record.watched.reward, record.reward
                if names not in monitor_stores:
                    monitor_stores[names] = MonitorStore(*names, new_database())
                monitor_stores[names].add(sample, record, record.watched)
            else:
                if record.title not in stores:
                    stores[record.title] = RunStore(new_database())
                stores[record.title].add(sample, record)
            if count % 1000 == 0:
                on_progress(count)
        rewards = [_summarize(name, store, group_size) for name, store in stores.items()]
        if not rewards:
            raise UsageError(f"there are no samples in {', '.join(map(str, files))} yet")
        # The monitors are drawn above the first reward's curve, so they share its axis.
        monitors = [store.summarize(rewards[0].axis) for store in monitor_stores.values()]
    return Report(files, reader.cut_lines, rewards, monitors)


def _summarize(name: str, store: RunStore, group_size: int | None) -> RewardSummary:
    store.flush()
    outcomes = Counter(dict(store.query("SELECT outcome, count(*) FROM samples GROUP BY outcome")))
    sample_count = outcomes.total()
    [(count_with_step, ranks, max_length)] = store.query(
        "SELECT count(step), count(DISTINCT rank), max(length) FROM samples"
    )
    column = "step" if 2 * count_with_step > sample_count else "time"
    [(first, last)] = store.query(f"SELECT min({column}), max({column}) FROM samples")
    axis = RunAxis(column, first, last)

    other_outcomes = [outcome for outcome in outcomes if outcome != "ok"]
    has_outcome = [f"outcome = '{outcome}'" for outcome in other_outcomes]
    measures = ["value", "length", "truncated", *has_outcome]
    reward, length, truncated, *rates = query_curves(store.database, "samples", axis.bin_sql, measures)
    parts = {}
    for path, number in store.part_numbers.items():
        [parts[path]] = query_curves(store.database, f"parts WHERE part = {number}", axis.bin_sql, ["value"])

    # The length bins end at twice the 99.5th percentile, and longer completions share the last bin.
    # Otherwise a few runaway completions would squeeze all others into the first bin.
    [(length_percentile,)] = store.query(
        "SELECT length FROM samples ORDER BY 1 DESC LIMIT 1 OFFSET ?", sample_count // 200
    )
    length_bin_width = min(max_length, 2 * length_percentile) // LENGTH_BINS + 1
    length_bin_sql = f"min(length / {length_bin_width}, {LENGTH_BINS - 1})"
    [by_length] = query_curves(store.database, "samples", length_bin_sql, ["value"])

    flat, length_correlation = Curve(), Curve()
    for bin_index, group in _groups(store, axis, group_size):
        if group.size > 1:
            flat.add(bin_index, group.is_flat)
        correlation = group.length_correlation
        if correlation is not None:
            length_correlation.add(bin_index, correlation)

    return RewardSummary(
        name=name,
        axis=axis,
        ranks=ranks,
        outcomes=outcomes,
        reward=reward,
        parts=parts,
        rates=dict(zip(other_outcomes, rates, strict=True)),
        length=length,
        truncated=truncated,
        length_bin_width=length_bin_width,
        by_length=by_length,
        flat=flat,
        length_correlation=length_correlation,
        causes=store.failures.most_common(),
        best=store.best.examples(),
        worst=store.worst.examples(),
        notes=list(_notes(store, axis, sample_count - count_with_step, group_size)),
    )


def _groups(
    store: RunStore, axis: RunAxis, group_size: int | None
) -> Iterator[tuple[int | None, GroupStats]]:
    """Yield each group's bin and statistics. Sorting brings together the samples from different ranks."""
    rows = store.query(
        f"SELECT step, repeat, group_key, {axis.bin_sql}, time, length, value FROM samples "
        f"ORDER BY step, repeat, group_key, {GENERATION_ORDER}"
    )
    for _, rows_of_prompt in itertools.groupby(rows, key=lambda row: row[:3]):
        group = GroupStats()
        size = 0  # Unlike `group.size`, this counts the samples that have no score too.
        last_bin, last_time = None, math.inf
        for step, _, _, bin_index, time, length, value in rows_of_prompt:
            if starts_new_group(size, group_size, step, pause=time - last_time):
                yield last_bin, group
                group, size = GroupStats(), 0
            size += 1
            last_bin, last_time = bin_index, time
            if value is not None:
                group.add(length, value)
        yield last_bin, group


def _notes(store: RunStore, axis: RunAxis, count_without_step: int, group_size: int | None) -> Iterator[str]:
    if store.was_normalized:
        yield "The reward is shown raw, as it was before Normalize, whose own mean is always 0."

    if axis.column == "time":
        note = "The log has no steps, so the plots go by time."
        yield note if group_size else f"{note} {GROUPING_NOTE}"
    elif count_without_step:
        yield (
            f"Samples with no step ({count_without_step:,}) count in the totals, "
            "but are not in the plots over steps."
        )

    [(repeated, first, last)] = store.query(
        "SELECT count(DISTINCT step), min(step), max(step) FROM samples WHERE repeat"
    )
    if repeated:
        subject = f"Step {first} was" if repeated == 1 else f"{repeated:,} steps from {first} to {last} were"
        yield f"{subject} run more than once, as after a restart. Every run of a step counts."

    if store.has_huge_scores:
        yield f"Scores beyond ±{MAX_SCORE:g} count as that in the figures and plots."
    if store.has_more_parts:
        yield f"Only the first {len(store.part_numbers)} parts are shown."
