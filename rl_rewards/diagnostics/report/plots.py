"""The report's plots."""

import math
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from rl_rewards.diagnostics.pages.render import (
    AMBER,
    BLUE,
    GREY,
    PALE,
    RED,
    TEAL,
    label_run_axis,
    legend_above,
    plot,
)
from rl_rewards.diagnostics.report.summary import Axis, Curve

_OUTCOME_COLOURS = {"failed": RED, "masked": AMBER, "fallback": TEAL, "skipped": GREY}
_MARKED_POINTS = 40


@plot(10.4, 2.5)
def reward(axes: Axes, axis: Axis, curve: Curve) -> None:
    _line(axes, axis, curve, BLUE, spread=True)


@plot(5, 1.7)
def part(axes: Axes, axis: Axis, curve: Curve, columns: int) -> None:
    axes.figure.set_figwidth({2: 5, 3: 3.2}[columns])
    _line(axes, axis, curve, BLUE, spread=True)


@plot(5, 2)
def length(axes: Axes, axis: Axis, curve: Curve) -> None:
    _line(axes, axis, curve, TEAL, spread=True)
    axes.set_ylim(bottom=0)


@plot(5, 2)
def flat_groups(axes: Axes, axis: Axis, curve: Curve) -> None:
    _line(axes, axis, curve, AMBER)
    _as_rate(axes, 1)


@plot(5, 2)
def failures(axes: Axes, axis: Axis, rates: Mapping[str, Curve], all_samples: Curve) -> None:
    for outcome, curve in rates.items():
        _line(axes, axis, curve, _OUTCOME_COLOURS[outcome], label=outcome)
    if rates:
        legend_above(axes)
    else:
        axes.plot(
            [axis.position(index) for index in all_samples.bins], [0] * len(all_samples.bins), color=GREY
        )
        label_run_axis(axes, axis.unit[0])
    _as_rate(axes, max([0.01, *(point.mean for curve in rates.values() for point in curve.points.values())]))


@plot(5, 2)
def reward_by_length(axes: Axes, curve: Curve, width: int) -> None:
    def middle(index: int) -> float:
        return (index + 0.5) * width - 0.5

    counts = axes.twinx()
    heights = [curve.points[index].count for index in curve.bins]
    counts.bar([middle(index) for index in curve.bins], heights, width=0.9 * width, color=PALE)
    counts.set_axis_off()
    axes.set_zorder(1)
    axes.tick_params(left=False)
    # The line breaks at an empty bin, rather than claim a reward for lengths that never occurred.
    bins = range(min(curve.bins, default=0), max(curve.bins, default=-1) + 1)
    means = [curve.points[index].mean if index in curve.points else math.nan for index in bins]
    axes.plot([middle(index) for index in bins], means, color=TEAL, marker="o", markersize=3.5)
    axes.set_xlabel("characters")


def _line(
    axes: Axes, axis: Axis, curve: Curve, colour: str, spread: bool = False, label: str | None = None
) -> None:
    positions = [axis.position(index) for index in curve.bins]
    points = [curve.points[index] for index in curve.bins]
    few = len(points) <= _MARKED_POINTS
    style = {"marker": "o", "markersize": 3.5} if few else {"linewidth": 1.4}
    axes.plot(positions, [point.mean for point in points], color=colour, label=label, **style)
    if spread:
        below = [max(point.lowest, point.mean - point.deviation) for point in points]
        above = [min(point.highest, point.mean + point.deviation) for point in points]
        axes.fill_between(positions, below, above, color=colour, alpha=0.11, linewidth=0)
    label_run_axis(axes, axis.unit[0])


def _as_rate(axes: Axes, highest: float) -> None:
    axes.set_ylim(-0.04 * highest, 1.05 * highest)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
