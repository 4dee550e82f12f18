"""Does each reference pass as its own answer?"""

from collections.abc import Sequence
from dataclasses import dataclass

from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import Tree
from rl_rewards.diagnostics.audit.stats import Rate, rate_of
from rl_rewards.diagnostics.audit.trials import Trial
from rl_rewards.diagnostics.audit.yardstick import Measured
from rl_rewards.diagnostics.pages.example import Example
from rl_rewards.rules.verifier import reference_answers


@dataclass(frozen=True)
class RejectedRow:
    place: str
    example: Example


@dataclass(frozen=True)
class ReferenceCheck:
    rejected: Rate
    rows: list[RejectedRow]


def check_references(
    reward: Reward, trials: Sequence[Trial], measured: Sequence[Measured]
) -> ReferenceCheck | None:
    if not measured or all(node.traits.needs_reference is False for node in Tree(reward)):
        return None
    # In any layout: a reference is at fault only if there is no way to give it.
    paid = {
        id(trial): yardstick.is_paid(max(trial.layout_values), levels)
        for trial, levels, yardstick in measured
    }
    outcomes, rows = [], []
    for trial in sorted(trials, key=lambda trial: trial.problem.row):
        if not trial.right or not reference_answers(trial.problem.reference):
            continue
        if id(trial) in paid or trial.right.score.status == "failed":
            outcomes.append(not paid.get(id(trial)))
            if outcomes[-1]:
                rows.append(RejectedRow(trial.problem.place, Example.of(*trial.right)))
    return ReferenceCheck(rejected, rows) if (rejected := rate_of(outcomes)) else None
