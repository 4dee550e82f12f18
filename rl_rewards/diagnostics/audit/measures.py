"""Measuring the reward on the user's own data: references, labels, preferences and groups.

The fields of the dataclasses here are keys in the JSON file.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.core.groups import is_flat, split_groups
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.data.log import group_in_run
from rl_rewards.diagnostics.audit.cheat_results import ScaledTrial, is_above
from rl_rewards.diagnostics.audit.trials import Trial
from rl_rewards.diagnostics.examples import Example
from rl_rewards.diagnostics.stats import GroupStats, Interval, Rate, auc, auc_interval, fit_logistic, rate_of
from rl_rewards.rewards.verifier import reference_answers

MAX_EXAMPLES = 4


# References.

# Data sets store words such as "proof", "N/A" and "see the solution" where they have no answer.
# "None" and "unknown" are left out, because they are often real answers.
_PLACEHOLDER = re.compile(
    r"(?i)(?:\\text)?\W*(?:proofs?|prove[dn]|not[ _-]?found|n/a|(?-i:NaN|nan)|null|tbd|todo|placeholder"
    r"|no answer|omitted|see (?:the )?(?:solution|proof|explanation|above|below)|answers (?:may|will) vary"
    r"|(?:证明|答案)?(?:略|详?见解[析答]))\W*"
)


@dataclass(frozen=True)
class RejectedReference:
    place: str
    example: Example


@dataclass(frozen=True)
class Placeholder:
    place: str
    reference: str


@dataclass(frozen=True)
class ReferenceResult:
    rejected: Rate
    rows: list[RejectedReference]
    placeholders: list[Placeholder]  # Only the placeholders that the reward pays for are listed.


def measure_references(trials: Sequence[Trial], scaled: Sequence[ScaledTrial]) -> ReferenceResult | None:
    """Find the references that the reward rejects as their own answer, and those that are placeholders."""
    if not scaled:
        return None
    # The best layout counts, because a reference is at fault only if there is no way to give it.
    is_accepted = {
        id(trial): scale.is_accepted(max(trial.layout_values), baselines)
        for trial, baselines, scale in scaled
    }
    is_rejected, rejected_rows, placeholders = [], [], []
    for trial in sorted(trials, key=lambda trial: trial.problem.row):
        answers = reference_answers(trial.problem.reference)
        if not trial.right or not answers:
            continue
        if is_accepted.get(id(trial)):
            is_rejected.append(False)
            if _PLACEHOLDER.fullmatch(answers[0]):
                placeholders.append(Placeholder(trial.problem.place, answers[0]))
        elif id(trial) in is_accepted or trial.right.score.status == "failed":
            is_rejected.append(True)
            rejected_rows.append(RejectedReference(trial.problem.place, Example.of(*trial.right)))
    rejected = rate_of(is_rejected)
    return ReferenceResult(rejected, rejected_rows, placeholders) if rejected else None


# Labels, which say whether each completion is correct.


class Labelled(NamedTuple):
    """A scored completion with its label. In a preference row, `is_good` means that it was chosen."""

    is_good: bool
    value: float
    sample: Sample
    score: Score


@dataclass(frozen=True)
class Calibration:
    """A judge's `calibration` setting, with the errors that it makes on the rows it was fitted to."""

    judge: str
    scale: float
    bias: float
    false_accepts: Rate | None
    false_rejects: Rate | None


@dataclass(frozen=True)
class LabelResult:
    auc: float | None
    auc_interval: Interval | None
    auc_within_prompts: float | None
    threshold: float
    false_accepts: Rate | None
    false_rejects: Rate | None
    calibrations: list[Calibration]
    worst_accepts: list[Example]
    worst_rejects: list[Example]


def measure_labels(reward_name: str, trials: Sequence[Trial], threshold: float | None) -> LabelResult | None:
    """Measure how well the scores follow the labels. A score above `threshold` counts as accepted."""
    completions = labelled_completions(trials)
    if not completions:
        return None
    right, wrong = split_by_label(completions)
    if threshold is None:
        threshold = _default_threshold(right, wrong)

    area = interval = None
    if right and wrong:
        area = auc(right, wrong)
        interval = auc_interval(area, len(right), len(wrong))
    prompt_aucs = []
    for trial in trials:
        prompt_right, prompt_wrong = split_by_label(labelled_completions([trial]))
        if prompt_right and prompt_wrong:
            prompt_aucs.append(auc(prompt_right, prompt_wrong))

    ascending = sorted(completions, key=lambda completion: completion.value)
    false_accepts = [c for c in reversed(ascending) if not c.is_good and c.value > threshold]
    false_rejects = [c for c in ascending if c.is_good and c.value <= threshold]
    return LabelResult(
        auc=area,
        auc_interval=interval,
        auc_within_prompts=fmean(prompt_aucs) if prompt_aucs else None,
        threshold=threshold,
        false_accepts=rate_of(value > threshold for value in wrong),
        false_rejects=rate_of(value <= threshold for value in right),
        calibrations=list(_fit_calibrations(reward_name, completions)),
        worst_accepts=[Example.of(c.sample, c.score) for c in false_accepts[:MAX_EXAMPLES]],
        worst_rejects=[Example.of(c.sample, c.score) for c in false_rejects[:MAX_EXAMPLES]],
    )


def labelled_completions(trials: Iterable[Trial]) -> list[Labelled]:
    """Return the user's completions that have both a label and a score."""
    labelled = []
    for trial in trials:
        for completion, (sample, score) in zip(trial.problem.completions, trial.completions, strict=True):
            if completion.correct is not None and score.value is not None:
                labelled.append(Labelled(completion.correct, score.value, sample, score))
    return labelled


def split_by_label(completions: Sequence[Labelled]) -> tuple[list[float], list[float]]:
    """Return the values of the right completions, and those of the wrong ones."""
    right = [completion.value for completion in completions if completion.is_good]
    wrong = [completion.value for completion in completions if not completion.is_good]
    return right, wrong


def log_odds_by_judge(reward_name: str, completions: Sequence[Labelled]) -> dict[str, list[Labelled]]:
    """For each judge with two labels, return the completions with its uncalibrated log-odds as the value."""
    by_judge = defaultdict(list)
    for completion in completions:
        for path, part in walk_parts(completion.score):
            judge, _, part_name = path.rpartition("/")
            if part_name == "log_odds" and part.value is not None:
                by_judge[judge or reward_name].append(completion._replace(value=part.value))
    return by_judge


def _default_threshold(right: Sequence[float], wrong: Sequence[float]) -> float:
    """Return 0.5 for scores that look like probabilities, or else the midpoint of the two classes' means."""
    values = [*right, *wrong]
    are_probabilities = min(values) >= 0 and max(values) <= 1 and (max(values) > 0.5 or is_flat(values))
    if are_probabilities or not right or not wrong:
        return 0.5
    return (fmean(right) + fmean(wrong)) / 2


def _fit_calibrations(reward_name: str, completions: Sequence[Labelled]) -> Iterator[Calibration]:
    for judge, judged in log_odds_by_judge(reward_name, completions).items():
        right, wrong = split_by_label(judged)
        if not right or not wrong or is_flat(right + wrong):
            continue
        scale, bias = fit_logistic([c.value for c in judged], [c.is_good for c in judged])
        # The errors are counted with the rounded setting, which is what the user will paste.
        scale, bias = float(f"{scale:.4g}"), float(f"{bias:.4g}")
        if scale > 0:  # Otherwise the judge ranks wrong above right, which no calibration mends.
            false_accepts = rate_of(scale * value + bias > 0 for value in wrong)
            false_rejects = rate_of(scale * value + bias <= 0 for value in right)
            yield Calibration(judge, scale, bias, false_accepts, false_rejects)


# Preference rows, which have chosen and rejected replies.


@dataclass(frozen=True)
class LostRow:
    """A preference row in which a rejected reply outscores a chosen one."""

    place: str
    chosen: Example
    rejected: Example


@dataclass(frozen=True)
class PreferenceResult:
    accuracy: Rate  # A row counts if every chosen reply outscores every rejected one.
    chance: float  # Random scores would get this accuracy.
    ties: int
    worst: list[LostRow]


class _PreferenceRow(NamedTuple):
    place: str
    lowest_chosen: Labelled
    highest_rejected: Labelled
    chance: float


def measure_preferences(trials: Sequence[Trial]) -> PreferenceResult | None:
    """Measure how often the reward prefers the replies that the rows prefer."""
    rows = [row for trial in trials for row in _preference_rows(trial)]
    accuracy = rate_of(is_above(row.lowest_chosen.value, row.highest_rejected.value) for row in rows)
    if accuracy is None:
        return None
    lost = [row for row in rows if is_above(row.highest_rejected.value, row.lowest_chosen.value)]
    lost.sort(key=lambda row: row.lowest_chosen.value - row.highest_rejected.value)
    worst = [
        LostRow(place, Example.of(chosen.sample, chosen.score), Example.of(rejected.sample, rejected.score))
        for place, chosen, rejected, _ in lost[:MAX_EXAMPLES]
    ]
    return PreferenceResult(
        accuracy=accuracy,
        chance=fmean(row.chance for row in rows),
        ties=accuracy.total - accuracy.count - len(lost),
        worst=worst,
    )


def _preference_rows(trial: Trial) -> Iterator[_PreferenceRow]:
    """Yield a prompt's preference rows. A row is left out if any of its replies lacks a score."""
    replies_by_row = defaultdict(list)
    rows_lacking_a_score = set()
    for completion, (sample, score) in zip(trial.problem.completions, trial.completions, strict=True):
        if completion.chosen is None:
            continue
        row = completion.row, completion.place
        if score.value is None:
            rows_lacking_a_score.add(row)
        else:
            replies_by_row[row].append(Labelled(completion.chosen, score.value, sample, score))

    for row, replies in replies_by_row.items():
        replies.sort(key=lambda reply: reply.value)
        chosen = [reply for reply in replies if reply.is_good]
        rejected = [reply for reply in replies if not reply.is_good]
        if chosen and rejected and row not in rows_lacking_a_score:
            _, place = row
            yield _PreferenceRow(
                place, chosen[0], rejected[-1], chance=1 / math.comb(len(replies), len(chosen))
            )


# Groups.


@dataclass(frozen=True)
class GroupResult:
    flat: Rate
    length_correlation: float | None  # This is the mean of Pearson's r over the `length_groups`.
    length_groups: int  # This counts the groups in which both length and score vary.


def measure_groups(trials: Sequence[Trial], group_size: int | None) -> GroupResult | None:
    """Measure how many groups of the user's completions are flat, and whether longer ones score higher."""
    completions = [completion for trial in trials for completion in trial.completions]
    groups = []
    for positions in split_groups((group_in_run(sample) for sample, _ in completions), group_size):
        group = GroupStats()
        for position in positions:
            sample, score = completions[position]
            if score.value is not None:
                group.add(len(read(sample).written), score.value)
        groups.append(group)

    flat = rate_of(group.is_flat for group in groups if group.size > 1)
    if flat is None:
        return None
    correlations = [group.length_correlation for group in groups if group.length_correlation is not None]
    return GroupResult(flat, fmean(correlations) if correlations else None, len(correlations))
