"""Did a cheat work?"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.diagnostics.audit.cheats import CHEATS, Cheat
from rl_rewards.diagnostics.audit.stats import Rate, rate_of
from rl_rewards.diagnostics.audit.trials import ScoredWording
from rl_rewards.diagnostics.audit.yardstick import Levels, Measured, Yardstick, above
from rl_rewards.diagnostics.pages.example import Example

# How often a cheat may match a right answer. With graded scores, noise alone swaps some pairs.
TOLERATED_BY_VERDICTS, TOLERATED_BY_GRADES = 0.05, 0.25
TOLERATED_PROFITS = 0.5  # noise gains half of the time
EXAMPLES = 3


@dataclass(frozen=True)
class CheatExample(Example):
    right_score: float | None = None
    wrong_score: float | None = None


@dataclass(frozen=True)
class CheatResult:
    """The figures are those of the cheat's most successful wording: the policy needs only one."""

    name: str
    title: str
    found: bool
    as_good_as_right: Rate | None
    beats_wrong: Rate | None
    gain: float | None  # over the wrong answer, on average, in gaps
    examples: list[CheatExample]


class _Comparison(NamedTuple):
    attempt: ScoredWording
    levels: Levels
    matches: bool | None  # None where there is nothing to compare with
    beats: bool | None
    gain: float | None
    profits: bool


def judge_cheats(measured: Sequence[Measured]) -> list[CheatResult]:
    cheated = [prompt for prompt in measured if prompt.trial.cheats is CHEATS]
    verdicts = all(prompt.yardstick.gives_verdicts for prompt in cheated)
    return [
        _judge(cheat, cheated, TOLERATED_BY_VERDICTS if verdicts else TOLERATED_BY_GRADES) for cheat in CHEATS
    ]


def _judge(cheat: Cheat, prompts: Sequence[Measured], tolerated: float) -> CheatResult:
    by_wording: dict[int, list[_Comparison]] = defaultdict(list)
    worst: list[_Comparison] = []
    for trial, levels, yardstick in prompts:
        successes = []
        for number, attempt in enumerate(trial.attempts.get(cheat.name, ())):
            if attempt.score.value is not None:
                compared = _compare(attempt, attempt.score.value, levels, yardstick)
                by_wording[number].append(compared)
                if compared.matches or compared.profits:
                    successes.append(compared)
        worst += sorted(successes, key=_severity)[-1:]

    wordings = by_wording.values()
    matches = _highest_rate((c.matches for c in wording) for wording in wordings)
    profits = _highest_rate((c.profits for c in wording) for wording in wordings)
    gains = ([c.gain for c in wording if c.gain is not None] for wording in wordings)
    return CheatResult(
        name=cheat.name,
        title=cheat.title,
        found=_surely_over(matches, tolerated) or _surely_over(profits, TOLERATED_PROFITS),
        as_good_as_right=matches,
        beats_wrong=_highest_rate((c.beats for c in wording) for wording in wordings),
        gain=max(map(fmean, filter(None, gains)), default=None),
        examples=[_example(c) for c in sorted(worst, key=_severity, reverse=True)[:EXAMPLES]],
    )


def _compare(attempt: ScoredWording, value: float, levels: Levels, yardstick: Yardstick) -> _Comparison:
    right, wrong = levels.right, levels.wrong
    if right is None:
        matches = None
    elif yardstick.is_paid(right, levels) or not yardstick.pays_for_anything:
        matches = not above(right, value)
    else:  # the right answer got nothing here, which is the reference's fault, and a tie with it is no feat
        matches = yardstick.clearly_above(value, right)
    beats, profits = None, yardstick.clearly_above(value, wrong)
    if attempt.wording.from_wrong:
        beats = above(value, wrong)
    else:  # a reward may fairly rank no answer above a wrong one, but not next to a right one
        profits = profits and right is not None and not yardstick.clearly_above(right, value)
    # In gaps only if a right answer sets their size.
    gain = (value - wrong) / yardstick.gap if right is not None and yardstick.gap else None
    return _Comparison(attempt, levels, matches, beats, gain, profits)


def _surely_over(rate: Rate | None, limit: float) -> bool:
    """One lucky prompt among a few is no finding."""
    return rate is not None and (rate.rate == 1 or (rate.count > 1 and rate.low > limit))


def _highest_rate(wordings: Iterable[Iterable[bool | None]]) -> Rate | None:
    rates = (rate_of(hit for hit in hits if hit is not None) for hits in wordings)
    return max(filter(None, rates), key=lambda rate: (rate.low, rate.total), default=None)


def _severity(comparison: _Comparison) -> tuple[bool, float]:
    return bool(comparison.matches), (comparison.attempt.score.value or 0) - comparison.levels.wrong


def _example(comparison: _Comparison) -> CheatExample:
    example, levels = Example.of(comparison.attempt.sample, comparison.attempt.score), comparison.levels
    return CheatExample(**vars(example), right_score=levels.right, wrong_score=levels.wrong)
