"""An audit's result. Its fields are the JSON format, so they are only ever added to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rl_rewards.core.audit_plan import Finding
from rl_rewards.diagnostics.audit import findings
from rl_rewards.diagnostics.audit.cheat_results import CheatResult, judge_cheats
from rl_rewards.diagnostics.audit.completions import Groups, LabelFit, check_groups, check_labels
from rl_rewards.diagnostics.audit.preferences import PreferenceFit, check_preferences
from rl_rewards.diagnostics.audit.problems import Selection
from rl_rewards.diagnostics.audit.references import ReferenceCheck, check_references
from rl_rewards.diagnostics.audit.trials import Trial, Trials, failures_among
from rl_rewards.diagnostics.audit.yardstick import Measured, measure
from rl_rewards.diagnostics.examples import FailureCause

AUDIT_VERSION = 1


@dataclass(frozen=True)
class RouteResult:
    route: str | None
    prompts: int
    cheats: list[CheatResult]


@dataclass(frozen=True)
class Result:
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
    references: ReferenceCheck | None
    labels: LabelFit | None
    groups: Groups | None
    failures: list[FailureCause]
    routes: list[RouteResult]
    preferences: PreferenceFit | None


def conclude(
    trials: Trials, selection: Selection, seed: int, threshold: float | None, group_size: int | None
) -> Result:
    reward, each = trials.reward, trials.each
    measured = measure(trials.by_task())
    remarks, routes = list(findings.on_run(trials)), []
    for route, members in trials.by_route().items():
        own = [prompt for prompt in measured if prompt.trial.problem.plans.route == route]
        cheats, said = _conclude_route(trials, members, own, threshold)
        remarks += findings.on_route(route, [*said, *trials.checked.get(route, ())])
        routes.append(RouteResult(route, len(members), cheats))
    groups = check_groups(each, group_size)
    remarks += findings.on_groups(groups)
    works = {cheat.name for route in routes for cheat in route.cheats if cheat.found}
    found = [remark for remark in remarks if isinstance(remark, Finding)]
    return Result(
        audit_version=AUDIT_VERSION,
        reward=reward.__name__,
        passed=not found,
        findings=found,
        notes=[remark for remark in remarks if isinstance(remark, str)],
        rows=selection.rows,
        prompts=len(each),
        seed=seed,
        calls=trials.calls,
        seconds=trials.seconds,
        samples_per_second=trials.calls / trials.seconds,
        cheats=[replace(cheat, found=cheat.name in works) for cheat in judge_cheats(measured)],
        references=check_references(reward, each, measured),
        labels=check_labels(reward.__name__, each, threshold),
        groups=groups,
        failures=failures_among(entry for trial in each for entry in trial.everything()),
        routes=routes,
        preferences=check_preferences(each),
    )


def _conclude_route(
    trials: Trials, members: Sequence[Trial], measured: Sequence[Measured], threshold: float | None
) -> tuple[list[CheatResult], list[Finding | str]]:
    name, constant = trials.reward.__name__, findings.constant_score(members)
    # A route that pays for nothing, beside others that work, most likely has references that are not answers.
    unpaid = constant is not None and constant <= 0 and findings.constant_score(trials.each) is None
    if unpaid := unpaid and not any(trial.problem.plans.each for trial in members):
        measured = []
    cheats, references = judge_cheats(measured), check_references(trials.reward, members, measured)
    return cheats, [
        *findings.on_scoring(trials.tree, members),
        *findings.on_constant(constant, unpaid),
        *findings.on_cheats(cheats, measured),
        *findings.on_references(references, measured),
        *findings.on_placeholders(references),
        *findings.on_planned_answers(measured),
        *findings.on_labels(check_labels(name, members, threshold), name, members, threshold is not None),
        *findings.on_preferences(check_preferences(members)),
    ]
