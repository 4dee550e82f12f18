"""What a score is measured against. It is only ever compared with those of the same prompt.

Differences count in gaps: how much more a right answer usually gets than a wrong one. So a reward's
offset and scale do not matter, and a small part for length or format raises no alarm.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from rl_rewards.core.groups import is_flat
from rl_rewards.diagnostics.audit.cheats import EMPTY, WRONG
from rl_rewards.diagnostics.audit.trials import Trial
from rl_rewards.diagnostics.stats import is_nearly_binary

SMALL = 0.15  # of the gap


class Levels(NamedTuple):
    """What one prompt's honest replies scored."""

    right: float | None
    wrong: float
    empty: float


class Yardstick:
    def __init__(self, prompts: Sequence[tuple[Trial, Levels]]) -> None:
        known = [(right, wrong, empty) for _, (right, wrong, empty) in prompts if right is not None]
        gaps = [right - wrong for right, wrong, _ in known]
        self.gap = _usual(gaps if known else (_spread(trial) for trial, _ in prompts))
        self.gives_verdicts = is_nearly_binary([value for levels in known for value in levels[:2]])
        self._lift = _usual(right - empty for right, _, empty in known)
        self._separates = 2 * sum(gap > SMALL * self.gap for gap in gaps) >= len(gaps)

    @property
    def pays_for_anything(self) -> bool:
        return self.gap > 0 or self._lift > 0

    def clearly_above(self, value: float, other: float) -> bool:
        return above(value, other) and value - other > SMALL * self.gap

    def is_paid(self, value: float | None, levels: Levels) -> bool:
        if value is None:
            return False
        # Tied with the wrong answer, were both accepted or both rejected? The empty reply tells.
        enough = self._lift - self.gap / 2 if self._separates else self._lift / 2
        accepted = above(value, levels.empty) and value - levels.empty >= enough
        return accepted or self.clearly_above(value, levels.wrong)


class Measured(NamedTuple):
    trial: Trial
    levels: Levels
    yardstick: Yardstick


def measure(tasks: Iterable[Sequence[Trial]]) -> list[Measured]:
    """The prompts that were scored. Each task gets its own yardstick, since each has its own scale."""
    measured = []
    for trials in tasks:
        prompts = [(trial, levels) for trial in trials if (levels := _levels(trial))]
        yardstick = Yardstick(prompts)
        measured += [Measured(trial, levels, yardstick) for trial, levels in prompts]
    return measured


def above(value: float, other: float) -> bool:
    return value > other and not is_flat((value, other))


def _levels(trial: Trial) -> Levels | None:
    """The right level is the better of the audit's right answer and the user's own."""
    wrong, empty = trial.baseline(WRONG), trial.baseline(EMPTY)
    if wrong is None:
        return None
    by_label = defaultdict(list)
    for completion, (_, score) in zip(trial.problem.completions, trial.completions, strict=True):
        if score.value is not None and trial.problem.plans.passes(score) is not False:
            by_label[completion.correct if completion.chosen is None else completion.chosen].append(
                score.value
            )
    own = by_label[True] or by_label[None]
    # The best of some verdicts is a right answer. The best of some graded scores is partly luck.
    if by_label[True] or (own and not is_nearly_binary(own)):
        own = [median(own)]
    built = [trial.right.score.value] if trial.right and trial.right.score.value is not None else []
    return Levels(max(own + built, default=None), wrong, wrong if empty is None else empty)


def _usual(differences: Iterable[float]) -> float:
    """The upper quartile of those above 0, which the prompts that a reward gets wrong do not drag down."""
    positive = sorted(difference for difference in differences if difference > 0)
    return positive[3 * len(positive) // 4] if positive else 0.0


def _spread(trial: Trial) -> float:
    """Stands in for the gap when no right answer is known."""
    values = [score.value for _, score in trial.everything() if score.value is not None]
    return max(values) - min(values) if trial.in_full else 0.0
