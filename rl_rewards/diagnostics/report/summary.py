"""From a tally to the curves and figures on the page."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rl_rewards.diagnostics.examples import Example, FailureCause
from rl_rewards.diagnostics.report.tally import Tally
from rl_rewards.diagnostics.runs import GENERATION_ORDER, GROUPING_NOTE, starts_new_group
from rl_rewards.diagnostics.stats import MAX_SCORE, GroupStats

MAX_POINTS = 200
LENGTH_BINS = 24


@dataclass(frozen=True)
class Axis:
    """Where a sample lies in the run. Long runs are cut into bins, each a point on a curve."""

    column: str  # "step", or "time" for a log with no steps
    first: float
    last: float

    @property
    def width(self) -> float:
        span = self.last - self.first
        return math.ceil((span + 1) / MAX_POINTS) if self.column == "step" else span / (MAX_POINTS - 0.5) or 1

    @property
    def bin_sql(self) -> str:
        return f"CAST(({self.column} - {self.first!r}) / {self.width!r} AS INTEGER)"

    @property
    def unit(self) -> tuple[str, int]:
        if self.column == "step":
            return "step", 1
        units = (("hours", 3600), ("minutes", 60))
        return next((unit for unit in units if self.last - self.first > 3 * unit[1]), ("seconds", 1))

    def position(self, index: int) -> float:
        if self.column == "time":
            return index * self.width / self.unit[1]
        start = self.first + index * self.width
        return (start + min(start + self.width - 1, self.last)) / 2


@dataclass
class Point:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def deviation(self) -> float:
        return math.sqrt(max(0.0, self.squares / self.count - self.mean * self.mean))


_POINT_SQL = "count({0}), total({0}), total(({0}) * ({0})), min({0}), max({0})"


@dataclass
class Curve:
    """A point for each bin that has data. The samples that have no step are under None."""

    points: dict[int | None, Point] = field(default_factory=lambda: defaultdict(Point))

    def add(self, index: int | None, value: float) -> None:
        self.points[index].count += 1
        self.points[index].total += value

    @property
    def bins(self) -> list[int]:
        return sorted(index for index in self.points if index is not None)

    @property
    def count(self) -> int:
        return sum(point.count for point in self.points.values())

    @property
    def mean(self) -> float | None:
        return self._mean(self.points)

    @property
    def ends(self) -> tuple[float | None, float | None]:
        """The means over the first and the last fifth. A single point has no start."""
        bins = self.bins
        fifth = max(1, len(bins) // 5)
        return (self._mean(bins[:fifth]), self._mean(bins[-fifth:])) if len(bins) > 1 else (None, self.mean)

    def _mean(self, bins: Iterable[int | None]) -> float | None:
        points = [self.points[index] for index in bins]
        return sum(p.total for p in points) / sum(p.count for p in points) if points else None


@dataclass(frozen=True)
class RewardSummary:
    name: str
    axis: Axis
    ranks: int
    outcomes: Counter[str]  # the four statuses, and "fallback"
    reward: Curve
    parts: dict[str, Curve]
    rates: dict[str, Curve]  # of each outcome but ok that occurs
    length: Curve
    length_width: int
    by_length: Curve  # reward in bins of `length_width` characters
    flat: Curve
    length_correlation: Curve
    causes: list[FailureCause]
    best: list[Example]
    worst: list[Example]
    notes: list[str]


def summarize(name: str, tally: Tally, group_size: int | None) -> RewardSummary:
    tally.flush()
    outcomes = Counter(dict(tally.query("SELECT outcome, count(*) FROM samples GROUP BY outcome")))
    [(stepped, ranks, longest)] = tally.query(
        "SELECT count(step), count(DISTINCT rank), max(length) FROM samples"
    )
    column = "step" if 2 * stepped > outcomes.total() else "time"
    [(first, last)] = tally.query(f"SELECT min({column}), max({column}) FROM samples")
    axis = Axis(column, first, last)

    unusual = [outcome for outcome in outcomes if outcome != "ok"]
    tests = [f"outcome = '{outcome}'" for outcome in unusual]
    reward, length, *rates = _curves(tally, "samples", axis.bin_sql, ["value", "length", *tests])
    parts = {
        path: _curves(tally, f"parts WHERE part = {number}", axis.bin_sql, ["value"])[0]
        for path, number in tally.parts.items()
    }
    # A few runaway completions share the last bin, so that they do not squeeze the rest into the first.
    [(usual,)] = tally.query(
        "SELECT length FROM samples ORDER BY 1 DESC LIMIT 1 OFFSET ?", outcomes.total() // 200
    )
    length_width = min(longest, 2 * usual) // LENGTH_BINS + 1
    [by_length] = _curves(tally, "samples", f"min(length / {length_width}, {LENGTH_BINS - 1})", ["value"])

    flat, correlation = Curve(), Curve()
    for index, group in _groups(tally, axis, group_size):
        if group.size > 1:
            flat.add(index, group.is_flat)
        if (r := group.length_correlation) is not None:
            correlation.add(index, r)
    return RewardSummary(
        name=name,
        axis=axis,
        ranks=ranks,
        outcomes=outcomes,
        reward=reward,
        parts=parts,
        rates=dict(zip(unusual, rates, strict=True)),
        length=length,
        length_width=length_width,
        by_length=by_length,
        flat=flat,
        length_correlation=correlation,
        causes=tally.failures.most_common(),
        best=tally.best.examples(),
        worst=tally.worst.examples(),
        notes=list(_notes(tally, axis, outcomes.total() - stepped, group_size)),
    )


def _curves(tally: Tally, source: str, bin_sql: str, expressions: list[str]) -> list[Curve]:
    curves = [Curve() for _ in expressions]
    columns = ", ".join(_POINT_SQL.format(expression) for expression in expressions)
    for index, *figures in tally.query(f"SELECT {bin_sql}, {columns} FROM {source} GROUP BY 1"):
        for number, curve in enumerate(curves):
            if (point := Point(*figures[5 * number : 5 * number + 5])).count:
                curve.points[index] = point
    return curves


def _groups(tally: Tally, axis: Axis, size: int | None) -> Iterator[tuple[int | None, GroupStats]]:
    """Each group with its bin. Sorting brings together the members that different ranks scored."""
    rows = tally.query(
        f"SELECT step, repeat, group_key, {axis.bin_sql}, time, length, value FROM samples "
        f"ORDER BY step, repeat, group_key, {GENERATION_ORDER}"
    )
    for _, members in itertools.groupby(rows, key=lambda row: row[:3]):
        group, seen, last_index, last_time = GroupStats(), 0, None, math.inf
        for step, _, _, index, time, length, value in members:
            if starts_new_group(seen, size, step, time - last_time):
                yield last_index, group
                group, seen = GroupStats(), 0
            seen, last_index, last_time = seen + 1, index, time
            if value is not None:
                group.add(length, value)
        yield last_index, group


def _notes(tally: Tally, axis: Axis, stepless: int, group_size: int | None) -> Iterator[str]:
    if tally.normalized:
        yield "The reward is shown raw, as it was before Normalize, whose own mean is always 0."
    if axis.column == "time":
        yield "The log has no steps, so the plots go by time." + ("" if group_size else f" {GROUPING_NOTE}")
    elif stepless:
        yield f"Samples with no step ({stepless:,}) count in the totals, but are not in the plots over steps."
    [(repeated, first, last)] = tally.query(
        "SELECT count(DISTINCT step), min(step), max(step) FROM samples WHERE repeat"
    )
    if repeated:
        which = f"Step {first} was" if repeated == 1 else f"{repeated:,} steps from {first} to {last} were"
        yield f"{which} run more than once, as after a restart. Every run of a step counts."
    if tally.has_huge_scores:
        yield f"Scores beyond ±{MAX_SCORE:g} count as that in the figures and plots."
    if tally.has_more_parts:
        yield f"Only the first {len(tally.parts)} parts are shown."
