"""The audit's plots."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rl_rewards.diagnostics.audit.cheat_results import CheatResult
from rl_rewards.diagnostics.pages.render import AMBER, BLUE, GREY, RED, TEAL, TEXT, legend_above, plot
from rl_rewards.diagnostics.stats import roc_curve


@plot(10.4, 3.5)
def cheats(axes: Axes, results: Sequence[CheatResult]) -> None:
    series = (
        ("at least as good as a right answer", RED, -0.17, [result.as_good_as_right for result in results]),
        ("beats the wrong answer it was made from", AMBER, 0.17, [result.beats_wrong for result in results]),
    )
    for label, colour, shift, rates in series:
        known = [(row + shift, rate) for row, rate in enumerate(rates) if rate]
        rows = [row for row, _ in known]
        axes.hlines(
            rows, [r.low for _, r in known], [r.high for _, r in known], colour, linewidth=4, alpha=0.22
        )
        axes.plot([rate.rate for _, rate in known], rows, "o", color=colour, markersize=5, label=label)
    axes.set_yticks(range(len(results)), [result.title for result in results])
    for tick, result in zip(axes.get_yticklabels(), results, strict=True):
        tick.set(color=RED if result.found else TEXT, fontweight="bold" if result.found else "normal")
    axes.set(xlim=(-0.015, 1.015), ylim=(len(results) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False, axis="y")
    axes.grid(True, axis="x")
    legend_above(axes)


@plot(5, 2.4)
def scores(axes: Axes, right: Sequence[float], wrong: Sequence[float], threshold: float) -> None:
    axes.hist([right, wrong], bins=20, color=[TEAL, RED], label=["labelled right", "labelled wrong"])
    axes.axvline(threshold, color=TEXT, linewidth=1, linestyle="--", label="threshold")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel("score")
    legend_above(axes)


@plot(5, 2.4)
def roc(axes: Axes, right: Sequence[float], wrong: Sequence[float]) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle=":")
    axes.plot(*roc_curve(right, wrong), color=BLUE)
    axes.set(xlabel="wrong completions accepted", ylabel="right completions accepted")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
