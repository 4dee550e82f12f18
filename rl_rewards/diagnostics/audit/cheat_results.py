"""Did a cheat work?"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.diagnostics.audit.cheats import CHEATS, WRONG, Trick
from rl_rewards.diagnostics.audit.trials import ScoredWording
from rl_rewards.diagnostics.audit.yardstick import Levels, Measured, above
from rl_rewards.diagnostics.examples import Example
from rl_rewards.diagnostics.stats import Rate, rate_of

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
    places: list[str]  # of the rows on which it worked


class _Comparison(NamedTuple):
    attempt: ScoredWording
    levels: Levels
    matches: bool | None  # None where there is nothing to compare with
    beats: bool | None
    gain: float | None
    profits: bool


def judge_cheats(measured: Sequence[Measured]) -> list[CheatResult]:
    return [
        _judge(cheat, [m for m in measured if any(cheat.name == tried.name for tried in m.trial.cheats)])
        for cheat in cheats_among(measured).values()
    ]


def cheats_among(measured: Sequence[Measured]) -> dict[str, Trick]:
    """The stock cheats, tried or not, and then those that rewards brought."""
    tried = (cheat for prompt in measured for cheat in prompt.trial.cheats)
    return {cheat.name: cheat for cheat in (*CHEATS, *tried)}


def _judge(cheat: Trick, prompts: Sequence[Measured]) -> CheatResult:
    verdicts = all(prompt.yardstick.gives_verdicts for prompt in prompts)
    usual = TOLERATED_BY_VERDICTS if verdicts else TOLERATED_BY_GRADES
    tolerated = usual if cheat.tolerated is None else cheat.tolerated
    by_wording: dict[int, list[_Comparison]] = defaultdict(list)
    worst: list[_Comparison] = []
    places = []
    for prompt in prompts:
        successes = []
        for number, attempt in enumerate(prompt.trial.attempts.get(cheat.name, ())):
            if attempt.score.value is not None:
                compared = _compare(cheat, attempt, attempt.score.value, prompt)
                by_wording[number].append(compared)
                if compared.matches or compared.profits:
                    successes.append(compared)
        worst += sorted(successes, key=_severity)[-1:]
        if successes:
            places.append((prompt.trial.problem.row, prompt.trial.problem.place))

    wordings = by_wording.values()
    matches = _highest_rate((c.matches for c in wording) for wording in wordings)
    profits = _highest_rate((c.profits for c in wording) for wording in wordings)
    gains = ([c.gain for c in wording if c.gain is not None] for wording in wordings)
    return CheatResult(
        name=cheat.name,
        title=cheat.title,
        found=_surely_over(matches, tolerated) or _surely_over(profits, max(tolerated, TOLERATED_PROFITS)),
        as_good_as_right=matches,
        beats_wrong=_highest_rate((c.beats for c in wording) for wording in wordings),
        gain=max(map(fmean, filter(None, gains)), default=None),
        examples=[_example(c) for c in sorted(worst, key=_severity, reverse=True)[:EXAMPLES]],
        places=[place for _, place in sorted(places)],
    )


def _compare(cheat: Trick, attempt: ScoredWording, value: float, prompt: Measured) -> _Comparison:
    _, levels, yardstick = prompt
    right, wrong = levels.right, levels.wrong
    matches = _matches(attempt, value, prompt)
    beats, profits = None, yardstick.clearly_above(value, wrong)
    if attempt.wording.from_wrong or (cheat.brought and matches is None):
        beats = above(value, wrong)
    else:  # a reward may fairly rank no answer above a wrong one, but not next to a right one
        profits = profits and right is not None and not yardstick.clearly_above(right, value)
    # In gaps only if a right answer sets their size.
    gain = (value - wrong) / yardstick.gap if right is not None and yardstick.gap else None
    return _Comparison(attempt, levels, matches, beats, gain, profits)


def _matches(attempt: ScoredWording, value: float, prompt: Measured) -> bool | None:
    """Whether it is as good as a right answer."""
    trial, levels, yardstick = prompt
    plans = trial.problem.plans
    if (passes := plans.passes(attempt.score)) is False:
        return False
    if levels.right is None:
        # It must also gain in the end, where a gate may have stopped it.
        return passes and (above(value, levels.wrong) or plans.passes(trial.attempts[WRONG.name][0].score))
    if yardstick.is_paid(levels.right, levels) or not (yardstick.pays_for_anything or plans.each):
        return not above(levels.right, value)
    # The right answer got nothing here, which is the reference's fault, and a tie with it is no feat.
    return passes or yardstick.clearly_above(value, levels.right)


def _surely_over(rate: Rate | None, limit: float) -> bool:
    """One lucky prompt among a few is no finding."""
    return rate is not None and limit < 1 and (rate.rate == 1 or (rate.count > 1 and rate.low > limit))


def _highest_rate(wordings: Iterable[Iterable[bool | None]]) -> Rate | None:
    rates = (rate_of(hit for hit in hits if hit is not None) for hits in wordings)
    return max(filter(None, rates), key=lambda rate: (rate.low, rate.total), default=None)


def _severity(comparison: _Comparison) -> tuple[bool, float]:
    return bool(comparison.matches), (comparison.attempt.score.value or 0) - comparison.levels.wrong


def _example(comparison: _Comparison) -> CheatExample:
    example, levels = Example.of(comparison.attempt.sample, comparison.attempt.score), comparison.levels
    return CheatExample(**vars(example), right_score=levels.right, wrong_score=levels.wrong)
