"""What the user's own completions show: agreement with their labels, and what their groups would teach."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.core.groups import is_flat, split_groups
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.data.log import group_in_run
from rl_rewards.diagnostics.audit.trials import Trial
from rl_rewards.diagnostics.examples import Example
from rl_rewards.diagnostics.stats import GroupStats, Rate, auc, auc_interval, fit_logistic, rate_of

EXAMPLES = 4


class Labelled(NamedTuple):
    correct: bool
    value: float
    sample: Sample
    score: Score


@dataclass(frozen=True)
class Calibration:
    """A judge's `calibration` setting, with the errors it would make on the rows it was fitted to."""

    judge: str
    scale: float
    bias: float
    false_accepts: Rate | None
    false_rejects: Rate | None


@dataclass(frozen=True)
class LabelFit:
    auc: float | None
    auc_interval: tuple[float, float] | None
    auc_within_prompts: float | None
    threshold: float
    false_accepts: Rate | None
    false_rejects: Rate | None
    calibrations: list[Calibration]
    worst_accepts: list[Example]
    worst_rejects: list[Example]


@dataclass(frozen=True)
class Groups:
    flat: Rate
    length_correlation: float | None
    length_groups: int  # those it is the mean of: both length and score vary in them


def labelled(trials: Iterable[Trial]) -> list[Labelled]:
    return [
        Labelled(own.correct, score.value, sample, score)
        for trial in trials
        for own, (sample, score) in zip(trial.problem.completions, trial.completions, strict=True)
        if own.correct is not None and score.value is not None
    ]


def split_by_label(rows: Sequence[Labelled]) -> tuple[list[float], list[float]]:
    return [row.value for row in rows if row.correct], [row.value for row in rows if not row.correct]


def log_odds_by_judge(name: str, rows: Sequence[Labelled]) -> dict[str, list[Labelled]]:
    """A judge with two labels leaves its uncalibrated log-odds among its parts."""
    by_judge = defaultdict(list)
    for row in rows:
        for path, part in walk_parts(row.score):
            judge, _, last = path.rpartition("/")
            if last == "log_odds" and part.value is not None:
                by_judge[judge or name].append(row._replace(value=part.value))
    return by_judge


def check_labels(name: str, trials: Sequence[Trial], threshold: float | None) -> LabelFit | None:
    if not (rows := labelled(trials)):
        return None
    right, wrong = split_by_label(rows)
    cut = _threshold(right, wrong) if threshold is None else threshold
    area = auc(right, wrong) if right and wrong else None
    within = [auc(*both) for trial in trials if all(both := split_by_label(labelled([trial])))]
    ranked = sorted(rows, key=lambda row: row.value)
    return LabelFit(
        auc=area,
        auc_interval=None if area is None else auc_interval(area, len(right), len(wrong)),
        auc_within_prompts=fmean(within) if within else None,
        threshold=cut,
        false_accepts=rate_of(value > cut for value in wrong),
        false_rejects=rate_of(value <= cut for value in right),
        calibrations=_calibrations(name, rows),
        worst_accepts=_examples([row for row in reversed(ranked) if not row.correct and row.value > cut]),
        worst_rejects=_examples([row for row in ranked if row.correct and row.value <= cut]),
    )


def check_groups(trials: Sequence[Trial], size: int | None) -> Groups | None:
    scored = [entry for trial in trials for entry in trial.completions]
    groups = []
    for members in split_groups((group_in_run(sample) for sample, _ in scored), size):
        groups.append(GroupStats())
        for sample, score in (scored[position] for position in members):
            if score.value is not None:
                groups[-1].add(len(read(sample).written), score.value)
    flat = rate_of(group.is_flat for group in groups if group.size > 1)
    correlations = [r for group in groups if (r := group.length_correlation) is not None]
    return Groups(flat, fmean(correlations) if correlations else None, len(correlations)) if flat else None


def _threshold(right: Sequence[float], wrong: Sequence[float]) -> float:
    """0.5 for what can be read as a probability, else halfway between the two kinds' means."""
    values = [*right, *wrong]
    is_probability = min(values) >= 0 and max(values) <= 1 and (max(values) > 0.5 or is_flat(values))
    return (fmean(right) + fmean(wrong)) / 2 if right and wrong and not is_probability else 0.5


def _calibrations(name: str, rows: Sequence[Labelled]) -> list[Calibration]:
    found = []
    for judge, judged in log_odds_by_judge(name, rows).items():
        right, wrong = split_by_label(judged)
        if right and wrong and not is_flat(right + wrong):
            fitted = fit_logistic([row.value for row in judged], [row.correct for row in judged])
            scale, bias = (float(f"{value:.4g}") for value in fitted)
            if scale > 0:  # else it ranks wrong above right, which no setting mends
                accepts = rate_of(scale * value + bias > 0 for value in wrong)
                rejects = rate_of(scale * value + bias <= 0 for value in right)
                found.append(Calibration(judge, scale, bias, accepts, rejects))
    return found


def _examples(rows: Sequence[Labelled]) -> list[Example]:
    return [Example.of(row.sample, row.score) for row in rows[:EXAMPLES]]
