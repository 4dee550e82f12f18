"""The audit's HTML page and its plots."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rl_rewards.diagnostics.audit.cheat_results import CheatResult
from rl_rewards.diagnostics.audit.measures import labelled_completions, split_by_label
from rl_rewards.diagnostics.audit.result import AuditResult
from rl_rewards.diagnostics.audit.trials import Trial
from rl_rewards.diagnostics.pages.render import AMBER, BLUE, GREY, RED, TEAL, TEXT, legend_above, plot, render
from rl_rewards.diagnostics.stats import roc_curve


def audit_page(result: AuditResult, trials: Sequence[Trial]) -> str:
    right_scores, wrong_scores = split_by_label(labelled_completions(trials))
    return render(
        "audit.html",
        audit=result,
        right_scores=right_scores,
        wrong_scores=wrong_scores,
        plot_cheats=plot_cheats,
        plot_scores_by_label=plot_scores_by_label,
        plot_roc=plot_roc,
    )


@plot(10.4, 3.5)
def plot_cheats(axes: Axes, cheats: Sequence[CheatResult]) -> None:
    """Draw a row for each cheat, with its two rates and their intervals."""
    for label, colour, offset, rates in (
        ("at least as good as a right answer", RED, -0.17, [cheat.as_good_as_right for cheat in cheats]),
        ("beats the wrong answer it was made from", AMBER, 0.17, [cheat.beats_wrong for cheat in cheats]),
    ):
        rows = [row + offset for row, rate in enumerate(rates) if rate]
        known = [rate for rate in rates if rate]
        lows, highs = [rate.low for rate in known], [rate.high for rate in known]
        axes.hlines(rows, lows, highs, colour, linewidth=4, alpha=0.22)
        axes.plot([rate.rate for rate in known], rows, "o", color=colour, markersize=5, label=label)

    axes.set_yticks(range(len(cheats)), [cheat.title for cheat in cheats])
    for title, cheat in zip(axes.get_yticklabels(), cheats, strict=True):
        if cheat.found:
            title.set(color=RED, fontweight="bold")
        else:
            title.set(color=TEXT, fontweight="normal")
    axes.set(xlim=(-0.015, 1.015), ylim=(len(cheats) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False, axis="y")
    axes.grid(True, axis="x")
    legend_above(axes)


@plot(5, 2.4)
def plot_scores_by_label(
    axes: Axes, right: Sequence[float], wrong: Sequence[float], threshold: float
) -> None:
    axes.hist([right, wrong], bins=20, color=[TEAL, RED], label=["labelled right", "labelled wrong"])
    axes.axvline(threshold, color=TEXT, linewidth=1, linestyle="--", label="threshold")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel("score")
    legend_above(axes)


@plot(5, 2.4)
def plot_roc(axes: Axes, right: Sequence[float], wrong: Sequence[float]) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle=":")
    axes.plot(*roc_curve(right, wrong), color=BLUE)
    axes.set(xlabel="wrong completions accepted", ylabel="right completions accepted")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
