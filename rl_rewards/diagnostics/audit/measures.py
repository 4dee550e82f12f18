"""Measuring the reward on the user's own data: references, labels, preferences and groups.

The fields of the dataclasses here are keys in the JSON file.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.core.groups import is_flat, split_groups
from rl_rewards.core.sample import Sample, read, with_markup
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.core.tree import Node
from rl_rewards.data.log import group_in_run
from rl_rewards.diagnostics.audit.cheat_results import ScaledTrial
from rl_rewards.diagnostics.audit.problems import PLACEHOLDER, answers_to_try
from rl_rewards.diagnostics.audit.trials import Scored, Trial
from rl_rewards.diagnostics.examples import Example
from rl_rewards.diagnostics.ranking import Shares, chance_of_row, rank_across_prompts, rank_pairs, rank_row
from rl_rewards.diagnostics.stats import (
    ClusteredMean,
    GroupStats,
    Interval,
    Rate,
    fit_logistic,
    rate_by_prompt,
    rate_of,
)
from rl_rewards.rewards.finished import is_unfinished

MAX_EXAMPLES = 4


# References.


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
        answers = answers_to_try(trial.problem.reference)
        if not trial.right or not answers:
            continue
        if is_accepted.get(id(trial)):
            is_rejected.append(False)
            if PLACEHOLDER.fullmatch(answers[0]):
                placeholders.append(Placeholder(trial.problem.place, answers[0]))
        elif id(trial) in is_accepted or trial.right.score.status == "failed":
            is_rejected.append(True)
            rejected_rows.append(RejectedReference(trial.problem.place, Example.of(*trial.right)))
    rejected = rate_of(is_rejected)
    return ReferenceResult(rejected, rejected_rows, placeholders) if rejected else None


# Labels, which say whether each completion is correct.


class Labelled(NamedTuple):
    """A scored completion with its label."""

    prompt: int  # The completions of one prompt share this number, and are not independent.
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

    area = pooled_auc(completions) if right and wrong else None
    prompt_aucs = []
    for of_prompt in _split_by_prompt(completions):
        prompt_right, prompt_wrong = split_by_label(of_prompt)
        if prompt_right and prompt_wrong:
            prompt_aucs.append(rank_pairs(prompt_right, prompt_wrong).auc)
    accept_rate, reject_rate = _error_rates(completions, lambda value: value > threshold)

    ascending = sorted(completions, key=lambda completion: completion.value)
    false_accepts = [c for c in reversed(ascending) if not c.is_good and c.value > threshold]
    false_rejects = [c for c in ascending if c.is_good and c.value <= threshold]
    return LabelResult(
        auc=area.mean if area else None,
        auc_interval=area.interval() if area else None,
        auc_within_prompts=fmean(prompt_aucs) if prompt_aucs else None,
        threshold=threshold,
        false_accepts=accept_rate,
        false_rejects=reject_rate,
        calibrations=list(_fit_calibrations(reward_name, completions)),
        worst_accepts=[Example.of(c.sample, c.score) for c in false_accepts[:MAX_EXAMPLES]],
        worst_rejects=[Example.of(c.sample, c.score) for c in false_rejects[:MAX_EXAMPLES]],
    )


def pooled_auc(completions: Sequence[Labelled]) -> ClusteredMean:
    """Estimate the chance that a right completion outscores a wrong one, of any prompt."""
    labels = Counter(c.is_good for c in completions)
    counts = Counter((c.value, c.is_good) for c in completions)
    ascending = [(value, label, count) for (value, label), count in sorted(counts.items())]
    areas = {
        (value, label): shares.auc for value, label, shares in rank_across_prompts(ascending, labels, labels)
    }
    estimate = ClusteredMean()
    for c in completions:
        estimate.add(c.prompt, areas[c.value, c.is_good], 1 / labels[c.is_good], c.is_good)
    return estimate


def _error_rates(
    completions: Sequence[Labelled], is_accepted: Callable[[float], bool]
) -> tuple[Rate | None, Rate | None]:
    """Return the rates of false accepts and of false rejects."""
    prompts = [split_by_label(of_prompt) for of_prompt in _split_by_prompt(completions)]
    false_accepts = rate_by_prompt([is_accepted(value) for value in wrong] for _, wrong in prompts)
    false_rejects = rate_by_prompt([not is_accepted(value) for value in right] for right, _ in prompts)
    return false_accepts, false_rejects


def _split_by_prompt(completions: Sequence[Labelled]) -> list[list[Labelled]]:
    return [list(of_prompt) for _, of_prompt in itertools.groupby(completions, key=lambda c: c.prompt)]


def labelled_completions(trials: Iterable[Trial]) -> list[Labelled]:
    """Return the user's completions that have both a label and a score."""
    labelled = []
    for prompt, trial in enumerate(trials):
        for completion, (sample, score) in zip(trial.problem.completions, trial.completions, strict=True):
            if completion.correct is not None and score.value is not None:
                labelled.append(Labelled(prompt, completion.correct, score.value, sample, score))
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
            calibrated = [c._replace(value=scale * c.value + bias) for c in judged]
            yield Calibration(judge, scale, bias, *_error_rates(calibrated, lambda value: value > 0))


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
    accuracy_where_scored: Rate  # This leaves out the rows in which a reply has no score.


class _PreferenceRow(NamedTuple):
    place: str
    chosen: list[Scored]
    rejected: list[Scored]
    shares: Shares


def measure_preferences(trials: Sequence[Trial]) -> PreferenceResult | None:
    """Measure how often the reward prefers the replies that the rows prefer."""
    prompts = [list(_preference_rows(trial)) for trial in trials]
    accuracy = rate_by_prompt([bool(row.shares.won) for row in rows] for rows in prompts)
    where_scored = rate_by_prompt(
        [bool(row.shares.won) for row in rows if row.shares.scored] for rows in prompts
    )
    if accuracy is None or where_scored is None:
        return None

    rows = [row for of_prompt in prompts for row in of_prompt]
    lost = [
        (row.place, min(row.chosen, key=_value), max(row.rejected, key=_value))
        for row in rows
        if row.shares.scored and not row.shares.won and not row.shares.tied
    ]
    lost.sort(key=lambda row: _value(row[1]) - _value(row[2]))
    return PreferenceResult(
        accuracy=accuracy,
        chance=fmean(chance_of_row(len(row.chosen), len(row.rejected)) for row in rows),
        ties=sum(bool(row.shares.tied) for row in rows),
        worst=[
            LostRow(place, Example.of(*chosen), Example.of(*rejected))
            for place, chosen, rejected in lost[:MAX_EXAMPLES]
        ],
        accuracy_where_scored=where_scored,
    )


def _value(reply: Scored) -> float:
    return reply.score.value or 0.0


def _preference_rows(trial: Trial) -> Iterator[_PreferenceRow]:
    rows: dict[tuple[int, str], tuple[list[Scored], list[Scored]]] = {}
    for completion, reply in zip(trial.problem.completions, trial.completions, strict=True):
        if completion.chosen is not None:
            chosen, rejected = rows.setdefault((completion.row, completion.place), ([], []))
            (chosen if completion.chosen else rejected).append(reply)
    for (_, place), (chosen, rejected) in rows.items():
        if chosen and rejected:
            shares = rank_row([score.value for _, score in chosen], [score.value for _, score in rejected])
            yield _PreferenceRow(place, chosen, rejected, shares)


# Groups.


@dataclass(frozen=True)
class GroupResult:
    flat: Rate
    length_correlation: float | None  # This is the mean of Pearson's r over the `length_groups`.
    length_groups: int  # This counts the groups in which both length and score vary.
    unfinished_in_flat: float  # This share of the flat groups' replies was cut off, or is still thinking.
    reason_in_flat: str  # This is the commonest reason for the flat groups' scores.


def measure_groups(root: Node, trials: Sequence[Trial], group_size: int | None) -> GroupResult | None:
    """Measure how many groups of the user's completions are flat, and whether longer ones score higher."""
    completions = [completion for trial in trials for completion in trial.completions]
    prompts = [prompt for prompt, trial in enumerate(trials) for _ in trial.completions]
    groups = []
    in_flat: list[Scored] = []
    flat_by_prompt = defaultdict(list)  # In a log, one prompt has a group at each of several steps.
    for positions in split_groups((group_in_run(sample) for sample, _ in completions), group_size):
        group = GroupStats()
        for position in positions:
            sample, score = completions[position]
            if score.value is not None:
                group.add(len(read(sample).written), score.value)
        groups.append(group)
        if group.size > 1:
            flat_by_prompt[prompts[positions[0]]].append(group.is_flat)
            if group.is_flat:
                in_flat += [completions[position] for position in positions]

    flat = rate_by_prompt(flat_by_prompt.values())
    if flat is None:
        return None
    correlations = [group.length_correlation for group in groups if group.length_correlation is not None]
    prefill = next((node.prefill for node in root.walk() if node.prefill), None)
    unfinished = [is_unfinished(with_markup(sample, prefill, root.all_tags)) for sample, _ in in_flat]
    reasons = Counter(score.reason for _, score in in_flat if score.reason)
    commonest_reason = max(reasons, key=reasons.__getitem__, default="")
    correlation = fmean(correlations) if correlations else None
    return GroupResult(flat, correlation, len(correlations), fmean(unfinished or [0]), commonest_reason)
