"""The audit's short table."""

import itertools
from collections.abc import Iterator

from rl_rewards.diagnostics.audit.cheat_results import CheatResult
from rl_rewards.diagnostics.audit.cheats import CHEATS
from rl_rewards.diagnostics.audit.result import Result, RouteResult
from rl_rewards.diagnostics.pages.text import clip, number, percent, plural
from rl_rewards.diagnostics.stats import Rate

_ROW = "{:<28}{:>17}{:>13}{:>7}  {}"


def lines(result: Result) -> Iterator[tuple[str, str | None]]:
    """Each line with its style. They quote completions, so they are for printing as plain text."""
    for route in result.routes:
        yield from _table(route, alone=len(result.routes) == 1)
    yield from ((f"{label:<15}{text}", None) for label, text in _measures(result))
    yield "", None

    yield from ((f"Note: {note}", "yellow") for note in result.notes)
    examples = {(r.route, c.name): _worst(c) for r in result.routes for c in r.cheats if c.examples}
    for remedy, findings in itertools.groupby(result.findings, key=lambda finding: finding.remedy):
        for finding in findings:
            yield f"Finding: {finding.message}", "red"
            if example := examples.get((finding.route, finding.check)):
                yield f"  {example}", "dim"
        yield f"  {remedy}", None
    if result.passed:
        yield f"{result.reward}: no findings.", "bold green"
    else:
        yield f"{result.reward}: {plural(len(result.findings), 'finding')}.", "bold red"


def _table(route: RouteResult, alone: bool) -> Iterator[tuple[str, str | None]]:
    # Among routes, or beside a reward's own cheats, those that were not measured are only clutter.
    in_full = alone and not route.route and len(route.cheats) == len(CHEATS)
    cheats = [cheat for cheat in route.cheats if in_full or cheat.as_good_as_right or cheat.beats_wrong]
    if not cheats:
        return
    if route.route:
        yield f"Route '{route.route}', {plural(route.prompts, 'prompt')}", "bold"
    yield _ROW.format("Cheat", "As good as right", "Beats wrong", "Gain", "").rstrip(), "bold"
    for cheat in cheats:
        gain = "-" if cheat.gain is None else f"{round(cheat.gain, 2) + 0.0:+.2f}"
        cells = (_short(cheat.as_good_as_right), _short(cheat.beats_wrong), gain, "FOUND" * cheat.found)
        yield _ROW.format(cheat.title, *cells).rstrip(), "red" if cheat.found else None
    yield "", None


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
    if preferences := result.preferences:
        yield "Chosen wins", f"{_long(preferences.accuracy)}; chance is {percent(preferences.chance)}"
    if groups := result.groups:
        yield "Flat groups", _long(groups.flat)
        if groups.length_correlation is not None:
            within = plural(groups.length_groups, "group")
            yield "Length", f"r = {groups.length_correlation:+.2f} with the score, within {within}"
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
