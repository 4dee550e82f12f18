"""The reward log's format: what a line holds, and reading it back. Keys are only ever added."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import json_line, plain
from rl_rewards.runtime.ranks import process_rank

LOG_VERSION = 1
LINE_START = '{"log_version"'

_COLUMNS = ("prompt", "completion", "reference", "group")


def log_lines(
    reward: str, samples: Sequence[Sample], scores: Sequence[Score], completion_ids: bool
) -> Iterator[bytes]:
    head = {"log_version": LOG_VERSION, "time": time.time(), "rank": process_rank(), "reward": reward}
    for sample, score in zip(samples, scores, strict=True):
        fields = {"step": sample.info.get("step"), **sample_fields(sample)}
        if not completion_ids:
            fields["info"] = {key: value for key, value in sample.info.items() if key != "completion_ids"}
        yield json_line(head | plain(fields, brief=True) | score_fields(score))


def sample_fields(sample: Sample) -> dict[str, Any]:
    fields = {name: getattr(sample, name) for name in (*_COLUMNS, "info")}
    return fields if sample.prefill is None else fields | {"prefill": sample.prefill}


def score_fields(score: Score) -> dict[str, Any]:
    # Without the key, a part that happens to be called "raw" could be read as Normalize's.
    has_raw = score.raw is not None or "raw" in score.parts
    return score.to_dict() | {"raw_score": score.raw_value} if has_raw else score.to_dict()


def group_in_run(sample: Sample) -> tuple[str, str]:
    """In a log, a prompt comes back at later steps, in a new group each time."""
    return sample.group_key, str(sample.info.get("step"))


def starts_like_a_line(text: str) -> bool:
    # After a power cut, a file system can leave NULs in place of what was not yet on disk.
    return LINE_START.startswith(text.strip("\0 \t\r\n")[: len(LINE_START)])


def is_logged(row: Mapping[str, Any]) -> bool:
    """Whether a log wrote this row. One in a later format is an error."""
    if "log_version" not in row:
        return False
    if (version := row["log_version"]) not in (LOG_VERSION, str(LOG_VERSION)):  # a table holds it as text
        raise UsageError(f"the log has format version {version!r}. Upgrade rl-rewards to read it.")
    return True


def read_sample(row: Mapping[str, Any]) -> Sample:
    prompt, completion, reference, group = (
        row["prompt"],
        row["completion"],
        row.get("reference"),
        row.get("group"),
    )
    return Sample(prompt, completion, reference, group, _info(row), prefill=read_prefill(row))


def read_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """The sample as a data set's row, for a reward that may want other columns than the logged one did."""
    return _info(row) | {name: row.get(name) for name in _COLUMNS}


def read_prefill(row: Mapping[str, Any]) -> str | None:
    if not isinstance(prefill := row.get("prefill"), str | None):
        raise UsageError(f"a log's 'prefill' is text, not {excerpt(prefill, 80)}")
    return prefill


def read_score(row: Mapping[str, Any]) -> Score:
    score = Score.from_dict(row)
    if "raw_score" in row:
        raw = row["raw_score"]
    else:  # version 0.1 did not write it
        raw = inner.value if (inner := _under_normalize(score)) else None
    return score if raw is None else replace(score, raw=Score(raw).value)


def raw_parts(score: Score) -> Mapping[str, Score]:
    """The parts that go with `raw_value`: for a `Normalize`, those of the reward inside it."""
    inner = _under_normalize(score)
    if inner is None or inner.value not in (None, score.raw_value):
        return score.parts
    return {**inner.parts, **{name: part for name, part in score.parts.items() if part is not inner}}


def _under_normalize(score: Score) -> Score | None:
    """`Normalize` keeps its one part's reason. A `Tolerate` above it moves that to the part "failure"."""
    parts = score.parts
    if "raw" not in parts or not parts.keys() <= {"raw", "failure"}:
        return None
    return parts["raw"] if parts["raw"].reason == parts.get("failure", score).reason else None


def _info(row: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(info := row.get("info") or {}, dict):
        raise UsageError(f"a log's 'info' is an object, not {excerpt(info, 80)}")
    return info
