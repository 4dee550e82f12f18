"""The comparison's HTML page and its plots. A plot shows a reward by its colour, which the page explains."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from rl_rewards.diagnostics.compare import tables
from rl_rewards.diagnostics.compare.agreement import Pair, StepRange
from rl_rewards.diagnostics.compare.result import CompareResult
from rl_rewards.diagnostics.compare.store import SampleStore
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
    render,
)

_MAX_SCATTER_POINTS = 600
_MAX_PLOTTED_SCORE = 1e150  # Matplotlib overflows on numbers near the largest float.

_REWARD_COLOURS = (BLUE, AMBER, TEAL, RED, "#7c3aed", "#db2777", "#65a30d", "#78350f")
_LABEL_STYLES = {True: (TEAL, "labelled better"), False: (RED, "labelled worse"), None: (TEXT, "no label")}


def comparison_page(result: CompareResult, store: SampleStore) -> str:
    return render(
        "compare.html",
        result=result,
        tables=tables,
        reward_colour=reward_colour,
        plot_accuracy=plot_accuracy,
        plot_length_bias=plot_length_bias,
        plot_scores=partial(plot_scores, store),
        plot_mean_trend=plot_mean_trend,
        plot_agreement_trend=plot_agreement_trend,
    )


def reward_colour(index: int) -> str:
    return _REWARD_COLOURS[index % len(_REWARD_COLOURS)]


@plot(5, 2)
def plot_accuracy(axes: Axes, result: CompareResult) -> None:
    for index, reward in enumerate(result.all_rewards):
        low, high = reward.interval or (0, 1)
        axes.hlines(index, low, high, reward_colour(index), linewidth=6, alpha=0.25)
        axes.plot(reward.accuracy, index, "o", color=reward_colour(index), markersize=6)
    _finish_share_plot(axes, len(result.all_rewards), result.chance, "random scores")


@plot(5, 2)
def plot_length_bias(axes: Axes, result: CompareResult) -> None:
    for index, reward in enumerate(result.all_rewards):
        axes.barh(index, reward.prefers_longer or 0, height=0.45, color=reward_colour(index))
    _finish_share_plot(axes, len(result.all_rewards), result.labels_prefer_longer, "the labels")


def _finish_share_plot(axes: Axes, row_count: int, baseline: float | None, baseline_name: str) -> None:
    """Give a plot with one row for each reward its axis of percentages, and a dashed line to compare with."""
    axes.axvline(baseline, color=TEXT, linewidth=1, linestyle="--", label=baseline_name)
    axes.set(xlim=(-0.015, 1.015), ylim=(row_count - 0.4, -0.6), yticks=[])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(True, axis="x")
    legend_above(axes)


@plot(10.4, 2.6)
def plot_scores(axes: Axes, store: SampleStore, pair: Pair) -> None:
    """Plot one reward's scores against another's. Equal points are drawn as one larger point."""
    first, second = pair
    # The groups are numbered in random order, so the first few are a fair sample.
    points = store.query(
        f"SELECT value{first}, value{second}, label FROM samples "
        f"WHERE max(abs(value{first}), abs(value{second})) < ? ORDER BY group_number LIMIT ?",
        _MAX_PLOTTED_SCORE,
        _MAX_SCATTER_POINTS,
    ).fetchall()
    for label, (colour, name) in _LABEL_STYLES.items():
        counts = Counter((x, y) for x, y, point_label in points if point_label == label)
        if counts:
            xs, ys = zip(*counts, strict=True)
            areas = [14 * math.sqrt(count) for count in counts.values()]
            axes.scatter(xs, ys, areas, colour, alpha=0.45, linewidths=0)
            axes.scatter([], [], 20, colour, label=name)  # This gives the legend a marker of a fixed size.
    axes.margins(0.03, 0.12)
    if any(label is not None for _, _, label in points):
        legend_above(axes)


@plot(5, 2.2)
def plot_mean_trend(axes: Axes, ranges: Sequence[StepRange], unit: str, pair: Pair) -> None:
    """Plot how far each reward's mean has moved since the start of the run."""
    for position, reward in enumerate(pair):
        means = [step_range.standard_means[position] for step_range in ranges]
        changes = [mean - means[0] for mean in means]
        axes.plot(_midpoints(ranges), changes, color=reward_colour(reward), marker="o", markersize=3.5)
    axes.set_ylabel("standard deviations")
    label_run_axis(axes, unit)


@plot(5, 2.2)
def plot_agreement_trend(axes: Axes, ranges: Sequence[StepRange], unit: str) -> None:
    # NaN breaks the line where there is no group that both rewards rank.
    agreements = [step_range.agreement for step_range in ranges]
    taus = [agreement.tau if agreement else math.nan for agreement in agreements]
    lows = [agreement.interval[0] if agreement else math.nan for agreement in agreements]
    highs = [agreement.interval[1] if agreement else math.nan for agreement in agreements]
    midpoints = _midpoints(ranges)
    axes.plot(midpoints, [0] * len(ranges), color=GREY, linewidth=1)
    axes.plot(midpoints, taus, color=TEXT, marker="o", markersize=3.5)
    axes.fill_between(midpoints, lows, highs, color=TEXT, alpha=0.11, linewidth=0)
    axes.set_ylim(-1.08, 1.08)
    label_run_axis(axes, unit)


def _midpoints(ranges: Sequence[StepRange]) -> list[float]:
    return [(step_range.start + step_range.end) / 2 for step_range in ranges]
