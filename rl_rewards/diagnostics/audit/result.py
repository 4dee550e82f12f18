"""An audit's result. Its fields are the JSON format, so they are only ever added to."""

from dataclasses import dataclass

from rl_rewards.diagnostics.audit import findings
from rl_rewards.diagnostics.audit.compare import CheatResult, judge_cheats
from rl_rewards.diagnostics.audit.completions import Groups, LabelFit, check_groups, check_labels
from rl_rewards.diagnostics.audit.findings import Finding
from rl_rewards.diagnostics.audit.problems import Selection
from rl_rewards.diagnostics.audit.references import ReferenceCheck, check_references
from rl_rewards.diagnostics.audit.trials import Trials
from rl_rewards.diagnostics.audit.yardstick import measure
from rl_rewards.diagnostics.pages.failures import Cause

AUDIT_VERSION = 1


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
    failures: list[Cause]


def conclude(
    trials: Trials, selection: Selection, seed: int, threshold: float | None, group_size: int | None
) -> Result:
    reward, each = trials.reward, trials.each
    measured = measure(trials.by_task())
    cheats = judge_cheats(measured)
    references = check_references(reward, each, measured)
    labels = check_labels(reward.__name__, each, threshold)
    groups = check_groups(each, group_size)
    remarks = [
        *findings.on_scoring(trials),
        *findings.on_cheats(cheats, measured),
        *findings.on_references(references, measured),
        *findings.on_placeholders(references),
        *findings.on_labels(labels, trials, threshold is not None),
        *findings.on_groups(groups),
    ]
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
        cheats=cheats,
        references=references,
        labels=labels,
        groups=groups,
        failures=trials.failures.by_count(),
    )
