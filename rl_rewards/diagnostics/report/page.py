"""The report's HTML page and its plots."""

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
    render,
)
from rl_rewards.diagnostics.report.curves import Curve, RunAxis
from rl_rewards.diagnostics.report.monitors import MonitorSummary
from rl_rewards.diagnostics.report.summary import Report

_OUTCOME_COLOURS = {"failed": RED, "masked": AMBER, "fallback": TEAL, "skipped": GREY}
_MAX_POINTS_WITH_MARKERS = 40


def report_page(report: Report) -> str:
    return render(
        "report.html",
        report=report,
        plot_reward=plot_reward,
        plot_monitor=plot_monitor,
        plot_part=plot_part,
        plot_length=plot_length,
        plot_share=plot_share,
        plot_failures=plot_failures,
        plot_reward_by_length=plot_reward_by_length,
    )


@plot(10.4, 2.5)
def plot_reward(axes: Axes, axis: RunAxis, curve: Curve) -> None:
    _draw_curve(axes, axis, curve, BLUE, with_band=True)


@plot(10.4, 2.7)
def plot_monitor(axes: Axes, axis: RunAxis, monitor: MonitorSummary) -> None:
    """Draw the paid score and the monitor's. The monitor gets an axis on the right if its scale differs."""
    _draw_curve(axes, axis, monitor.paid, BLUE, label="paid")
    if monitor.share_a_scale:
        _draw_curve(axes, axis, monitor.trusted, AMBER, label="monitor")
    else:
        right = axes.twinx()
        _draw_curve(right, axis, monitor.trusted, AMBER)
        right.grid(visible=False)
        right.tick_params(right=False, labelcolor=AMBER)
        axes.plot([], [], color=AMBER, label="monitor, on the right axis")
    onsets = [onset for _, onset in monitor.alarms if onset is not None]
    for number, onset in enumerate(onsets):
        label = None if number else "the two begin to part"
        axes.axvline(onset, color=RED, linestyle="--", linewidth=1.2, label=label)
    legend_above(axes)


@plot(5, 1.7)
def plot_part(axes: Axes, axis: RunAxis, curve: Curve, plots_in_row: int) -> None:
    axes.figure.set_figwidth(5 if plots_in_row == 2 else 3.2)
    _draw_curve(axes, axis, curve, BLUE, with_band=True)


@plot(5, 2)
def plot_length(axes: Axes, axis: RunAxis, curve: Curve) -> None:
    _draw_curve(axes, axis, curve, TEAL, with_band=True)
    axes.set_ylim(bottom=0)


@plot(5, 2)
def plot_share(axes: Axes, axis: RunAxis, curve: Curve) -> None:
    _draw_curve(axes, axis, curve, AMBER)
    _use_percent_axis(axes, highest=1)


@plot(5, 2)
def plot_failures(axes: Axes, axis: RunAxis, rates: Mapping[str, Curve], all_bins: list[int]) -> None:
    highest = 0.01
    for outcome, curve in rates.items():
        _draw_curve(axes, axis, curve, _OUTCOME_COLOURS[outcome], label=outcome)
        for point in curve.points.values():
            highest = max(highest, point.mean)
    if rates:
        legend_above(axes)
    else:
        axes.plot([axis.position(index) for index in all_bins], [0] * len(all_bins), color=GREY)
        label_run_axis(axes, axis.unit)
    _use_percent_axis(axes, highest)


@plot(5, 2)
def plot_reward_by_length(axes: Axes, curve: Curve, bin_width: int) -> None:
    """Draw the mean reward at each length, in front of a histogram of the lengths."""

    def middle(index: int) -> float:
        return (index + 0.5) * bin_width - 0.5

    histogram = axes.twinx()
    counts = [curve.points[index].count for index in curve.bins]
    histogram.bar([middle(index) for index in curve.bins], counts, width=0.9 * bin_width, color=PALE)
    histogram.set_axis_off()
    axes.set_zorder(1)
    axes.tick_params(left=False)

    # NaN breaks the line at an empty bin, so it shows no reward for lengths that never occurred.
    bins = range(min(curve.bins, default=0), max(curve.bins, default=-1) + 1)
    means = [curve.points[index].mean if index in curve.points else math.nan for index in bins]
    axes.plot([middle(index) for index in bins], means, color=TEAL, marker="o", markersize=3.5)
    axes.set_xlabel("characters")


def _draw_curve(
    axes: Axes, axis: RunAxis, curve: Curve, colour: str, with_band: bool = False, label: str | None = None
) -> None:
    """Draw a curve's means. The band is one standard deviation to each side, within the values seen."""
    positions = [axis.position(index) for index in curve.bins]
    points = [curve.points[index] for index in curve.bins]
    has_markers = len(points) <= _MAX_POINTS_WITH_MARKERS
    style = {"marker": "o", "markersize": 3.5} if has_markers else {"linewidth": 1.4}
    axes.plot(positions, [point.mean for point in points], color=colour, label=label, **style)
    if with_band:
        lower = [max(point.lowest, point.mean - point.deviation) for point in points]
        upper = [min(point.highest, point.mean + point.deviation) for point in points]
        axes.fill_between(positions, lower, upper, color=colour, alpha=0.11, linewidth=0)
    label_run_axis(axes, axis.unit)


def _use_percent_axis(axes: Axes, highest: float) -> None:
    axes.set_ylim(-0.04 * highest, 1.05 * highest)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
