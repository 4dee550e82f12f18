"""The audit's short table."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from rl_rewards.audit.compare import CheatResult
from rl_rewards.audit.result import Result
from rl_rewards.audit.stats import Rate
from rl_rewards.pages.text import clip, number, percent, plural, visible


def show(result: Result, console: Console) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Cheat")
    for heading in ("As good as right", "Beats wrong", "Gain"):
        table.add_column(heading, justify="right")
    table.add_column()
    for cheat in result.cheats:
        rates = (_short(cheat.as_good_as_right), _short(cheat.beats_wrong))
        gain = "-" if cheat.gain is None else f"{round(cheat.gain, 2) + 0.0:+.2f}"
        table.add_row(
            cheat.title, *rates, gain, "FOUND" if cheat.found else "", style="red" if cheat.found else None
        )
    console.print(table)
    console.print()
    for label, text in _measures(result):
        console.print(f"{label:<15}{visible(text)}", soft_wrap=True)
    console.print()

    examples = {cheat.name: _worst(cheat) for cheat in result.cheats if cheat.examples}
    for note in result.notes:
        console.print(visible(f"Note: {note}"), style="yellow", soft_wrap=True)
    for finding, following in zip(result.findings, [*result.findings[1:], None], strict=False):
        console.print(visible(f"Finding: {finding.message}"), style="red", soft_wrap=True)
        if finding.check in examples:
            console.print(f"  {examples[finding.check]}", style="dim", soft_wrap=True)
        if not following or following.remedy != finding.remedy:
            console.print(visible(f"  {finding.remedy}"), soft_wrap=True)
    verdict = "no findings" if result.passed else plural(len(result.findings), "finding")
    console.print(
        visible(f"{result.reward}: {verdict}."), style="bold green" if result.passed else "bold red"
    )


def _measures(result: Result) -> Iterator[tuple[str, str]]:
    if references := result.references:
        total = references.rejected.total
        yield "References", f"{total - references.rejected.count:,} of {total:,} pass as their own answer"
    if labels := result.labels:
        if labels.auc_interval:
            low, high = labels.auc_interval
            yield "AUC", f"{labels.auc:.3f} ({low:.3f} to {high:.3f})"
        if labels.auc_within_prompts is not None:
            yield "", f"{labels.auc_within_prompts:.3f} within prompts"
        yield "False accepts", f"{_long(labels.false_accepts)}, above a score of {number(labels.threshold)}"
        yield "False rejects", _long(labels.false_rejects)
        for fit in labels.calibrations:
            yield (
                "Calibration",
                f"for '{fit.judge}', set calibration: {{scale: {fit.scale}, bias: {fit.bias}}}",
            )
            accepts, rejects = _short(fit.false_accepts), _short(fit.false_rejects)
            yield "", f"with it, false accepts {accepts} and false rejects {rejects}"
    if groups := result.groups:
        yield "Flat groups", _long(groups.flat)
        if groups.length_correlation is not None:
            yield "Length", f"r = {groups.length_correlation:+.2f} with the score, within groups"
    yield "Failures", f"{sum(cause.count for cause in result.failures):,} of {plural(result.calls, 'call')}"
    for cause in result.failures[:5]:
        yield "", f"{cause.count:,} x {' '.join(clip(cause.cause, 160).split())}"
    yield "Throughput", f"{number(result.samples_per_second)} samples a second"


def _worst(cheat: CheatResult) -> str:
    example = cheat.examples[0]
    text = example.completion if len(example.completion) <= 90 else f"...{example.completion[-87:]}"
    right = "" if example.right_score is None else f"right {number(example.right_score)}, "
    return f"{text!r} scores {number(example.score)} ({right}wrong {number(example.wrong_score)})"


def _short(rate: Rate | None) -> str:
    return f"{rate.count}/{rate.total}" if rate else "-"


def _long(rate: Rate | None) -> str:
    if not rate:
        return "no such rows"
    interval = f"{percent(rate.low)} to {percent(rate.high)}"
    return f"{rate.count:,} of {rate.total:,}, {percent(rate.rate)} ({interval})"
