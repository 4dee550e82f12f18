"""Checking a whole batch of scores for what must stop a run: a failure, or a group that is partly skipped."""

import reprlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from rl_rewards.core.columns import values_of
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, Status, walk_parts
from rl_rewards.core.tree import Node
from rl_rewards.errors import RewardError, UsageError, excerpt
from rl_rewards.plain import from_array

TOTAL = ""  # This is the path of the score itself, beside the paths of its parts.


class Outcome(NamedTuple):
    """A scored sample without its long texts, so that it is cheap to send to the other ranks."""

    group: str
    question: str
    statuses: dict[str, Status]  # These two are keyed by path.
    values: dict[str, float]
    truncated: bool | None


def outcomes(root: Node, samples: Sequence[Sample], scores: Sequence[Score]) -> list[Outcome]:
    required = [name for node in root.walk() for name in node.traits.columns]
    optional = [name for node in root.walk() for name in node.traits.row_columns]
    results = []
    for sample, score in zip(samples, scores, strict=True):
        group = sample.group_key
        if required or optional:
            # One prompt that is sent down two routes, or with and without its tests, makes two groups.
            # The optional cells are abridged, because a row's tests can run to megabytes.
            abridged = [reprlib.repr(from_array(value)) for value in values_of(sample.info, optional)]
            group += digest([values_of(sample.info, required), abridged])
        by_path = {TOTAL: score, **dict(walk_parts(score))}
        statuses = {path: part.status for path, part in by_path.items()}
        values = {path: part.value for path, part in by_path.items() if part.value is not None}
        results.append(Outcome(group, sample.question[:80], statuses, values, sample.truncated))
    return results


def check_skips(name: str, batch: Iterable[Outcome]) -> None:
    """Raise if a reward, or a part of it, skipped some samples of a group and scored others."""
    first_status: dict[tuple[str, str], Status] = {}
    for outcome in batch:
        # A part is checked before its parent, so that the error names the cause.
        for path, status in reversed(outcome.statuses.items()):
            if (
                status in ("ok", "skipped")
                and first_status.setdefault((outcome.group, path), status) != status
            ):
                culprit = f"{name}/{path}" if path else name
                raise UsageError(
                    f"'{culprit}' skipped only part of the group for {outcome.question!r}, so "
                    "those samples would escape their penalty. Give a bad completion a low score, and skip "
                    "only by the prompt or its columns, for example with Route."
                )


def with_group_means(
    values: Sequence[float | None], own: Sequence[Outcome], batch: Iterable[Outcome]
) -> list[float | None]:
    """Give each sample that has no value the mean of its group, with which it neither wins nor loses.

    `own` are the outcomes that go with the values, and `batch` has those of the other ranks too.
    """
    group_values = defaultdict(list)
    for outcome in batch:
        if TOTAL in outcome.values:
            group_values[outcome.group].append(outcome.values[TOTAL])
    return [
        fmean(group_values[outcome.group]) if value is None and group_values[outcome.group] else value
        for value, outcome in zip(values, own, strict=True)
    ]


def failure_error(name: str, samples: Sequence[Sample], scores: Sequence[Score]) -> RewardError:
    """Return the error that stops a trainer, showing the first failed sample."""
    failures = [position for position, score in enumerate(scores) if score.status == "failed"]
    sample, score = samples[failures[0]], scores[failures[0]]
    error = RewardError(
        f"'{name}' failed on {len(failures)} of {len(scores)} samples: {score.reason}\n"
        f"  first at:   sample {failures[0]}\n"
        f"{show_sample(sample)}\n"
        "To train through rare failures, wrap the reward in Tolerate."
    )
    error.__cause__ = score.error
    return error


def show_sample(sample: Sample) -> str:
    """Return the lines with which an error shows a sample."""
    return (
        f"  prompt:     {excerpt(sample.prompt, 400)}\n"
        f"  completion: {excerpt(sample.completion, 400)}\n"
        f"  reference:  {excerpt(sample.reference)}"
    )
