"""Judging a whole batch of scores: what stops a run, and what is logged about it."""

import math
import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from rl_rewards.core.columns import values_of
from rl_rewards.core.groups import digest, group_key, is_flat
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import STATUSES, Score, Status, walk_parts
from rl_rewards.core.tree import Tree
from rl_rewards.errors import RewardError, UsageError, excerpt
from rl_rewards.plain import from_array
from rl_rewards.runtime.groups import split_groups

WHOLE = ""  # the path of the score itself, among its parts


class Outcome(NamedTuple):
    """What other ranks need to know of a scored sample: no long text."""

    group: str
    question: str
    statuses: dict[str, Status]
    values: dict[str, float]


def outcomes(tree: Tree, samples: Sequence[Sample], scores: Sequence[Score]) -> list[Outcome]:
    routes = [column for node in tree for column in node.traits.columns]
    optional = [column for node in tree for column in node.traits.row_columns]

    def task(sample: Sample) -> str:
        """One prompt sent down two routes, or with and without its tests, is two tasks."""
        if not routes and not optional:
            return group_key(sample)
        # Abridged, since a row's tests can run to megabytes.
        abridged = [reprlib.repr(from_array(value)) for value in values_of(sample.info, optional)]
        return group_key(sample) + digest([values_of(sample.info, routes), abridged])

    return [_outcome(sample, score, task(sample)) for sample, score in zip(samples, scores, strict=True)]


def _outcome(sample: Sample, score: Score, group: str) -> Outcome:
    scores = {WHOLE: score, **dict(walk_parts(score))}
    return Outcome(
        group,
        sample.question[:80],
        {path: part.status for path, part in scores.items()},
        {path: part.value for path, part in scores.items() if part.value is not None},
    )


def _has_skips(score: Score) -> bool:
    return score.status == "skipped" or any(map(_has_skips, score.parts.values()))


def refuse_skipping_some(tree: Tree, samples: Sequence[Sample], scores: Sequence[Score]) -> None:
    """`refuse_partial_skips` for a call in one process."""
    if any(map(_has_skips, scores)):
        refuse_partial_skips(tree.name, outcomes(tree, samples, scores))


def refuse_partial_skips(name: str, outcomes: Iterable[Outcome]) -> None:
    """Raise if a reward or a part of it skipped some samples of a group and scored others."""
    seen: dict[tuple[str, str], Status] = {}
    for item in outcomes:
        for path, status in reversed(item.statuses.items()):  # a part before its parent, to name the cause
            if status in ("ok", "skipped") and seen.setdefault((item.group, path), status) != status:
                culprit = f"{name}/{path}" if path else name
                raise UsageError(
                    f"'{culprit}' skipped only part of the group for {item.question!r}, so "
                    "those samples would escape their penalty. Give a bad completion a low score, and skip "
                    "only by the prompt or its columns, for example with Route."
                )


def raise_failures(name: str, samples: Sequence[Sample], scores: Sequence[Score]) -> None:
    failures = [position for position, score in enumerate(scores) if score.status == "failed"]
    if failures:
        sample, score = samples[failures[0]], scores[failures[0]]
        raise RewardError(
            f"'{name}' failed on {len(failures)} of {len(scores)} samples: {score.reason}\n"
            f"  first at:   sample {failures[0]}\n"
            f"{sample_lines(sample)}\n"
            "To train through rare failures, wrap the reward in Tolerate."
        ) from score.error


def sample_lines(sample: Sample) -> str:
    """A sample, as an error shows it."""
    return (
        f"  prompt:     {excerpt(sample.prompt, 400)}\n"
        f"  completion: {excerpt(sample.completion, 400)}\n"
        f"  reference:  {excerpt(sample.reference)}"
    )


def batch_metrics(
    outcomes: Sequence[Outcome], paths: Iterable[str], group_size: int | None
) -> dict[str, float]:
    """Rates and means. The keys depend on `paths` alone; a mean of nothing is NaN."""
    statuses = Counter(item.statuses[WHOLE] for item in outcomes)
    metrics = {f"rate/{status}": statuses[status] / max(len(outcomes), 1) for status in STATUSES}
    metrics["rate/tolerated"] = _mean(["failed" in item.statuses.values() for item in outcomes])
    groups = split_groups((item.group for item in outcomes), group_size)
    values = [_values((outcomes[position] for position in group), WHOLE) for group in groups]
    metrics["rate/flat_groups"] = _mean([is_flat(group) for group in values])
    return metrics | {f"parts/{path}": _mean(_values(outcomes, path)) for path in paths}


def _values(outcomes: Iterable[Outcome], path: str) -> list[float]:
    return [item.values[path] for item in outcomes if path in item.values]


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else math.nan
