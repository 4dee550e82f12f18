"""The comparison's plots. A reward is known by its colour, which the page explains."""

import math
from collections import Counter
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from rl_rewards.diagnostics.compare.course import Stretch
from rl_rewards.diagnostics.compare.result import Measurements
from rl_rewards.diagnostics.pages.render import (
    AMBER,
    BLUE,
    GREY,
    RED,
    TEAL,
    TEXT,
    label_run_axis,
    legend_above,
    plot,
)

_COLOURS = (BLUE, AMBER, TEAL, RED, "#7c3aed", "#db2777", "#65a30d", "#78350f")
_LABELS = {True: (TEAL, "labelled better"), False: (RED, "labelled worse"), None: (TEXT, "no label")}


def colour(side: int) -> str:
    return _COLOURS[side % len(_COLOURS)]


@plot(5, 2)
def accuracy(axes: Axes, result: Measurements) -> None:
    for row, side in enumerate(result.sides):
        axes.hlines(row, *side.interval or (), colour(row), linewidth=6, alpha=0.25)
        axes.plot(side.accuracy, row, "o", color=colour(row), markersize=6)
    _as_shares(axes, len(result.sides), result.chance, "random scores")


@plot(5, 2)
def longer(axes: Axes, result: Measurements) -> None:
    for row, side in enumerate(result.sides):
        axes.barh(row, side.prefers_longer or 0, height=0.45, color=colour(row))
    _as_shares(axes, len(result.sides), result.labels_prefer_longer, "the labels")


@plot(10.4, 2.6)
def scores(axes: Axes, points: Sequence[tuple[float, float, bool | None]]) -> None:
    """Equal points are drawn as one, whose area grows with their number."""
    for label, (shade, name) in _LABELS.items():
        if counts := Counter((first, second) for first, second, own in points if own == label):
            areas = [14 * math.sqrt(count) for count in counts.values()]
            axes.scatter(*zip(*counts, strict=True), areas, shade, alpha=0.45, linewidths=0)
            axes.scatter([], [], 20, shade, label=name)
    axes.margins(0.03, 0.12)
    if any(label is not None for *_, label in points):
        legend_above(axes)


@plot(5, 2.2)
def means(axes: Axes, stretches: Sequence[Stretch], unit: str, sides: tuple[int, int]) -> None:
    for position, side in enumerate(sides):
        values = [stretch.standard_means[position] for stretch in stretches]
        changes = [value - values[0] for value in values]
        axes.plot(_middles(stretches), changes, color=colour(side), marker="o", markersize=3.5)
    axes.set_ylabel("standard deviations")
    label_run_axis(axes, unit)


@plot(5, 2.2)
def agreement(axes: Axes, stretches: Sequence[Stretch], unit: str) -> None:
    # The line breaks where no group could be ranked by both.
    found = [(s.agreement.tau, *s.agreement.interval) if s.agreement else (math.nan,) * 3 for s in stretches]
    taus, lows, highs = zip(*found, strict=True)
    axes.plot(_middles(stretches), [0] * len(stretches), color=GREY, linewidth=1)
    axes.plot(_middles(stretches), taus, color=TEXT, marker="o", markersize=3.5)
    axes.fill_between(_middles(stretches), lows, highs, color=TEXT, alpha=0.11, linewidth=0)
    axes.set_ylim(-1.08, 1.08)
    label_run_axis(axes, unit)


def _middles(stretches: Sequence[Stretch]) -> list[float]:
    return [(stretch.start + stretch.end) / 2 for stretch in stretches]


def _as_shares(axes: Axes, rows: int, mark: float | None, name: str) -> None:
    axes.axvline(mark, color=TEXT, linewidth=1, linestyle="--", label=name)
    axes.set(xlim=(-0.015, 1.015), ylim=(rows - 0.4, -0.6), yticks=[])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(True, axis="x")
    legend_above(axes)
