"""The report's curves: means in bins of a run."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

MAX_POINTS = 200

_UNIT_SIZES = {"step": 1, "seconds": 1, "minutes": 60, "hours": 3600}


@dataclass(frozen=True)
class RunAxis:
    """The x axis of the plots. It cuts the run into bins, and each bin is one point of a curve."""

    column: str  # This is "step", or "time" for a log with no steps.
    first: float
    last: float

    @property
    def bin_width(self) -> float:
        """The width of a bin, in steps or in seconds."""
        span = self.last - self.first
        if self.column == "step":
            return math.ceil((span + 1) / MAX_POINTS)
        # The half bin keeps the last sample from getting a bin of its own.
        width = span / (MAX_POINTS - 0.5)
        return width if width > 0 else 1

    @property
    def bin_sql(self) -> str:
        """The SQL expression for the index of a row's bin."""
        return f"CAST(({self.column} - {self.first!r}) / {self.bin_width!r} AS INTEGER)"

    @property
    def unit(self) -> str:
        if self.column == "step":
            return "step"
        for unit in ("hours", "minutes"):
            if self.last - self.first > 3 * _UNIT_SIZES[unit]:
                return unit
        return "seconds"

    @property
    def duration(self) -> float:
        """The length of the run, in `unit`s."""
        return (self.last - self.first) / _UNIT_SIZES[self.unit]

    def place_of(self, step: int | None, time: float) -> float | None:
        """Return where a moment of the run is drawn, in `unit`s."""
        return step if self.column == "step" else (time - self.first) / _UNIT_SIZES[self.unit]

    def position(self, bin_index: int) -> float:
        """Return where a bin is drawn, in `unit`s."""
        if self.column == "time":
            return bin_index * self.bin_width / _UNIT_SIZES[self.unit]
        first_step = self.first + bin_index * self.bin_width
        last_step = min(first_step + self.bin_width - 1, self.last)
        return (first_step + last_step) / 2


@dataclass
class Point:
    """The totals of the values in one bin."""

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


@dataclass
class Curve:
    """A point for each bin that has data. The samples that have no step are in the bin None."""

    points: dict[int | None, Point] = field(default_factory=lambda: defaultdict(Point))

    def add(self, bin_index: int | None, value: float) -> None:
        """Count a value towards its bin's mean. The spread of such values is not tracked."""
        self.points[bin_index].count += 1
        self.points[bin_index].total += value

    @property
    def bins(self) -> list[int]:
        return sorted(index for index in self.points if index is not None)

    @property
    def count(self) -> int:
        return sum(point.count for point in self.points.values())

    @property
    def mean(self) -> float | None:
        return self._mean_over(self.points)

    @property
    def ends(self) -> tuple[float | None, float | None]:
        """The means over the first and the last fifth of the run. A single point counts as the last."""
        bins = self.bins
        if len(bins) <= 1:
            return None, self.mean
        fifth = max(1, len(bins) // 5)
        return self._mean_over(bins[:fifth]), self._mean_over(bins[-fifth:])

    def _mean_over(self, bins: Iterable[int | None]) -> float | None:
        points = [self.points[index] for index in bins]
        if not points:
            return None
        return sum(point.total for point in points) / sum(point.count for point in points)


def query_curves(
    database: sqlite3.Connection, table: str, bin_sql: str, expressions: list[str]
) -> list[Curve]:
    """Return a curve for each SQL expression. They share one query, so the table is sorted only once."""
    # Each expression gets one column for each field of a `Point`.
    columns = ", ".join(
        f"count({x}), total({x}), total(({x}) * ({x})), min({x}), max({x})" for x in expressions
    )
    width = len(fields(Point))
    curves = [Curve() for _ in expressions]
    for bin_index, *cells in database.execute(f"SELECT {bin_sql}, {columns} FROM {table} GROUP BY 1"):
        for position, curve in enumerate(curves):
            point = Point(*cells[position * width : (position + 1) * width])
            if point.count:
                curve.points[bin_index] = point
    return curves
