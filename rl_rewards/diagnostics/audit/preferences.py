"""Does the reward prefer the replies that a preference file's rows prefer?"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.diagnostics.audit.completions import EXAMPLES
from rl_rewards.diagnostics.audit.trials import Trial
from rl_rewards.diagnostics.audit.yardstick import above
from rl_rewards.diagnostics.examples import Example
from rl_rewards.diagnostics.stats import Rate, rate_of


@dataclass(frozen=True)
class Reversal:
    place: str
    chosen: Example
    rejected: Example


@dataclass(frozen=True)
class PreferenceFit:
    accuracy: Rate  # rows on which every chosen reply outscores every rejected one
    chance: float  # the accuracy of random scores
    ties: int
    worst: list[Reversal]


class _Contest(NamedTuple):
    """A row's lowest chosen score against its highest rejected one."""

    chosen: float
    rejected: float
    chance: float
    replies: Reversal


def check_preferences(trials: Sequence[Trial]) -> PreferenceFit | None:
    contests = [contest for trial in trials for contest in _contests(trial)]
    if not (accuracy := rate_of(above(contest.chosen, contest.rejected) for contest in contests)):
        return None
    lost = sorted((c for c in contests if above(c.rejected, c.chosen)), key=lambda c: c.chosen - c.rejected)
    return PreferenceFit(
        accuracy=accuracy,
        chance=fmean(contest.chance for contest in contests),
        ties=accuracy.total - accuracy.count - len(lost),
        worst=[contest.replies for contest in lost[:EXAMPLES]],
    )


def _contests(trial: Trial) -> Iterator[_Contest]:
    """One for each preference row of this prompt whose replies were all scored."""
    rows = defaultdict(list)
    for completion, scored in zip(trial.problem.completions, trial.completions, strict=True):
        if completion.chosen is not None:
            rows[completion.row, completion.place].append((completion.chosen, scored))
    for (_, place), replies in rows.items():
        ranked = sorted(replies, key=lambda reply: reply[1].score.value or 0.0)
        chosen, rejected = ([scored for side, scored in ranked if side is wanted] for wanted in (True, False))
        if chosen and rejected and all(scored.score.value is not None for _, scored in ranked):
            low, high = chosen[0], rejected[-1]
            shown = Reversal(place, Example.of(*low), Example.of(*high))
            chance = 1 / math.comb(len(ranked), len(chosen))
            yield _Contest(low.score.value or 0.0, high.score.value or 0.0, chance, shown)
