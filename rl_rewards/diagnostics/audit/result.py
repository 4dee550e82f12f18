"""Putting an audit's result together, and showing it on a terminal."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rl_rewards.core.audit_plan import Finding
from rl_rewards.diagnostics.audit.cheat_results import (
    CheatExample,
    CheatResult,
    ScaledTrial,
    judge_cheats,
    scale_trials,
)
from rl_rewards.diagnostics.audit.findings import group_remarks, judge_route, run_remarks
from rl_rewards.diagnostics.audit.measures import (
    GroupResult,
    LabelResult,
    PreferenceResult,
    ReferenceResult,
    measure_groups,
    measure_labels,
    measure_preferences,
    measure_references,
)
from rl_rewards.diagnostics.audit.replies import STOCK_CHEATS
from rl_rewards.diagnostics.audit.trials import AuditRun, failure_causes
from rl_rewards.diagnostics.examples import FailureCause
from rl_rewards.diagnostics.pages.text import Line, number, one_line, percent, plural, quote_ending
from rl_rewards.diagnostics.stats import Rate

AUDIT_VERSION = 1

_TABLE_ROW = "{:<28}{:>17}{:>13}{:>7}  {}"
_MAX_CAUSES_SHOWN = 5


@dataclass(frozen=True)
class RouteResult:
    route: str | None
    prompts: int
    cheats: list[CheatResult]


@dataclass(frozen=True)
class AuditResult:
    """The whole result. Its fields, at every depth, are the JSON file's keys: never rename or remove one."""

    audit_version: int
    reward: str
    passed: bool
    findings: list[Finding]
    notes: list[str]
    rows: int
    prompts: int
    seed: int
    calls: int
    seconds: float
    samples_per_second: float
    cheats: list[CheatResult]
    references: ReferenceResult | None
    labels: LabelResult | None
    groups: GroupResult | None
    failures: list[FailureCause]
    routes: list[RouteResult]
    preferences: PreferenceResult | None


def audit_result(
    run: AuditRun, rows: int, seed: int, threshold: float | None, group_size: int | None
) -> AuditResult:
    """Judge each route of a finished run, and measure all routes together."""
    scaled = scale_trials(run.by_task())
    remarks = list(run_remarks(run))
    routes = []
    judged: list[ScaledTrial] = []
    for route, trials in run.by_route().items():
        scaled_on_route = [prompt for prompt in scaled if prompt.trial.problem.plans.route == route]
        verdict = judge_route(run, route, trials, scaled_on_route, threshold)
        routes.append(RouteResult(route, len(trials), verdict.cheats))
        remarks += verdict.remarks
        judged += verdict.judged
    groups = measure_groups(run.root, run.trials, group_size)
    # If no route could be judged, flat groups are the reward's fault and not the data's.
    if groups and judged:
        remarks += group_remarks(groups)

    # A cheat counts as found if it works on any one route, however rare it is over all prompts.
    found_names = {cheat.name for route in routes for cheat in route.cheats if cheat.found}
    findings = [remark for remark in remarks if isinstance(remark, Finding)]
    return AuditResult(
        audit_version=AUDIT_VERSION,
        reward=run.root.reward.__name__,
        passed=not findings,
        findings=findings,
        notes=[remark for remark in remarks if isinstance(remark, str)],
        rows=rows,
        prompts=len(run.trials),
        seed=seed,
        calls=run.calls,
        seconds=run.seconds,
        samples_per_second=run.calls / run.seconds,
        cheats=[replace(cheat, found=cheat.name in found_names) for cheat in judge_cheats(judged)],
        references=measure_references(run.trials, judged) if run.may_read_reference else None,
        labels=measure_labels(run.root.reward.__name__, run.trials, threshold),
        groups=groups,
        failures=failure_causes(run.trials),
        routes=routes,
        preferences=measure_preferences(run.trials),
    )


# The terminal.


def terminal_lines(result: AuditResult) -> Iterator[Line]:
    for route in result.routes:
        yield from _cheat_table(route, is_only_route=len(result.routes) == 1)
    for label, text in _measurements(result):
        yield f"{label:<15}{text}", None
    yield "", None

    for note in result.notes:
        yield f"Note: {note}", "yellow"
    worst_examples = {}
    for route in result.routes:
        for cheat in route.cheats:
            if cheat.examples:
                worst_examples[route.route, cheat.name] = cheat.examples[0]
    for remedy, findings in itertools.groupby(result.findings, key=lambda finding: finding.remedy):
        for finding in findings:
            yield f"Finding: {finding.message}", "red"
            example = worst_examples.get((finding.route, finding.check))
            if example:
                yield f"  {_describe_example(example)}", "dim"
        yield f"  {remedy}", None

    if result.passed:
        yield f"{result.reward}: no findings.", "bold green"
    else:
        yield f"{result.reward}: {plural(len(result.findings), 'finding')}.", "bold red"


def _cheat_table(route: RouteResult, is_only_route: bool) -> Iterator[Line]:
    cheats = route.cheats
    has_routes = bool(route.route) or not is_only_route
    has_custom_cheats = len(cheats) > len(STOCK_CHEATS)
    if has_routes or has_custom_cheats:
        # The output is long already, so the cheats that were not measured are left out.
        cheats = [cheat for cheat in cheats if cheat.is_measured]
    if not any(cheat.is_measured for cheat in cheats):
        return

    if route.route:
        yield f"Route '{route.route}', {plural(route.prompts, 'prompt')}", "bold"
    yield _TABLE_ROW.format("Cheat", "As good as right", "Beats wrong", "Gain", "").rstrip(), "bold"
    for cheat in cheats:
        matches, beats = _fraction(cheat.as_good_as_right), _fraction(cheat.beats_wrong)
        gain = "-" if cheat.gain is None else f"{round(cheat.gain, 2) + 0.0:+.2f}"  # This avoids "-0.00".
        verdict, style = ("FOUND", "red") if cheat.found else ("", None)
        yield _TABLE_ROW.format(cheat.title, matches, beats, gain, verdict).rstrip(), style
    yield "", None


def _measurements(result: AuditResult) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line under the tables."""
    references, labels, preferences, groups = (
        result.references,
        result.labels,
        result.preferences,
        result.groups,
    )
    if references:
        total = references.rejected.total
        yield "References", f"{total - references.rejected.count:,} of {total:,} pass as their own answer"

    if labels:
        if labels.auc_interval:
            low, high = labels.auc_interval
            yield "AUC", f"{labels.auc:.3f} ({low:.3f} to {high:.3f})"
        if labels.auc_within_prompts is not None:
            yield "", f"{labels.auc_within_prompts:.3f} within prompts"
        threshold = number(labels.threshold)
        yield "False accepts", f"{_describe_rate(labels.false_accepts)}, above a score of {threshold}"
        yield "False rejects", _describe_rate(labels.false_rejects)
        for calibration in labels.calibrations:
            setting = f"calibration: {{scale: {calibration.scale}, bias: {calibration.bias}}}"
            yield "Calibration", f"for '{calibration.judge}', set {setting}"
            accepts, rejects = _fraction(calibration.false_accepts), _fraction(calibration.false_rejects)
            yield "", f"with it, false accepts {accepts} and false rejects {rejects}"

    if preferences:
        yield (
            "Chosen wins",
            f"{_describe_rate(preferences.accuracy)}; chance is {percent(preferences.chance)}",
        )
        if preferences.accuracy_where_scored.total < preferences.accuracy.total:
            yield "", f"{_describe_rate(preferences.accuracy_where_scored)} where every reply has a score"

    if groups:
        yield "Flat groups", _describe_rate(groups.flat)
        if groups.length_correlation is not None:
            within = plural(groups.length_groups, "group")
            yield "Length", f"r = {groups.length_correlation:+.2f} with the score, within {within}"

    failed = sum(cause.count for cause in result.failures)
    yield "Failures", f"{failed:,} of {plural(result.calls, 'call')}"
    for cause in result.failures[:_MAX_CAUSES_SHOWN]:
        yield "", f"{cause.count:,} x {one_line(cause.cause, 160)}"
    yield "Throughput", f"{number(result.samples_per_second)} samples a second"


def _describe_example(example: CheatExample) -> str:
    baselines = f"wrong {number(example.wrong_score)}"
    if example.right_score is not None:
        baselines = f"right {number(example.right_score)}, {baselines}"
    return f"{quote_ending(example.completion)} scores {number(example.score)} ({baselines})"


def _fraction(rate: Rate | None) -> str:
    return f"{rate.count}/{rate.total}" if rate else "-"


def _describe_rate(rate: Rate | None) -> str:
    if rate is None:
        return "no such rows"
    interval = f"{percent(rate.low)} to {percent(rate.high)}"
    return f"{rate.count:,} of {rate.total:,}, {percent(rate.rate)} ({interval})"
