"""Does each reference pass as its own answer, and is it an answer at all?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import build
from rl_rewards.diagnostics.audit.trials import Trial
from rl_rewards.diagnostics.audit.yardstick import Measured
from rl_rewards.diagnostics.examples import Example
from rl_rewards.diagnostics.stats import Rate, rate_of
from rl_rewards.rewards.verifier import reference_answers

# What data sets store where they have no answer. "None" and "unknown" are often real answers.
_PLACEHOLDER = re.compile(
    r"(?i)(?:\\text)?\W*(?:proofs?|prove[dn]|not[ _-]?found|n/a|(?-i:NaN|nan)|null|tbd|todo|placeholder"
    r"|no answer|omitted|see (?:the )?(?:solution|proof|explanation|above|below)|answers (?:may|will) vary"
    r"|(?:证明|答案)?(?:略|详?见解[析答]))\W*"
)


@dataclass(frozen=True)
class RejectedRow:
    place: str
    example: Example


@dataclass(frozen=True)
class Placeholder:
    place: str
    reference: str


@dataclass(frozen=True)
class ReferenceCheck:
    rejected: Rate
    rows: list[RejectedRow]
    placeholders: list[Placeholder]  # those that the reward pays for


def check_references(
    reward: Reward, trials: Sequence[Trial], measured: Sequence[Measured]
) -> ReferenceCheck | None:
    if not measured or all(node.traits.needs_reference is False for node in build(reward).walk()):
        return None
    # In any layout: a reference is at fault only if there is no way to give it.
    paid = {
        id(trial): yardstick.is_paid(max(trial.layout_values), levels)
        for trial, levels, yardstick in measured
    }
    outcomes, rows, placeholders = [], [], []
    for trial in sorted(trials, key=lambda trial: trial.problem.row):
        if not trial.right or not (answers := reference_answers(trial.problem.reference)):
            continue
        if paid.get(id(trial)) and _PLACEHOLDER.fullmatch(answers[0]):
            placeholders.append(Placeholder(trial.problem.place, answers[0]))
        if id(trial) in paid or trial.right.score.status == "failed":
            outcomes.append(not paid.get(id(trial)))
            if outcomes[-1]:
                rows.append(RejectedRow(trial.problem.place, Example.of(*trial.right)))
    return ReferenceCheck(rejected, rows, placeholders) if (rejected := rate_of(outcomes)) else None
