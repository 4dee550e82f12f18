"""The reward log's format. Keys are only ever added to it, so that an older log always opens."""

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

_SAMPLE_COLUMNS = ("prompt", "completion", "reference", "group")


# Writing lines.


def log_lines(
    reward: str, samples: Sequence[Sample], scores: Sequence[Score], completion_ids: bool
) -> Iterator[bytes]:
    """Yield a line for each sample of one call."""
    call_fields = {"log_version": LOG_VERSION, "time": time.time(), "rank": process_rank(), "reward": reward}
    for sample, score in zip(samples, scores, strict=True):
        fields = {"step": sample.info.get("step"), **sample_fields(sample)}
        if not completion_ids:
            fields["info"] = {key: value for key, value in sample.info.items() if key != "completion_ids"}
        yield json_line(call_fields | plain(fields, brief=True) | score_fields(score))


def sample_fields(sample: Sample) -> dict[str, Any]:
    fields = {name: getattr(sample, name) for name in (*_SAMPLE_COLUMNS, "info")}
    if sample.prefill is not None:
        fields["prefill"] = sample.prefill
    return fields


def score_fields(score: Score) -> dict[str, Any]:
    fields = score.to_dict()
    # Without `raw_score`, a reader would take any part called "raw" for the value before `Normalize`.
    if score.raw is not None or "raw" in score.parts:
        fields["raw_score"] = score.raw_value
    return fields


# Reading lines.


def starts_like_a_line(text: str) -> bool:
    """Tell whether a text could be the start of a log's line, even one that was cut short."""
    # After a power cut, a file system can leave NULs in place of what was not yet on disk.
    start = text.strip("\0 \t\r\n")[: len(LINE_START)]
    return LINE_START.startswith(start)


def is_logged(row: Mapping[str, Any]) -> bool:
    """Tell whether a row comes from a log, and raise if its format is a later one."""
    if "log_version" not in row:
        return False
    version = row["log_version"]
    if version not in (LOG_VERSION, str(LOG_VERSION)):  # A table holds the version as text.
        raise UsageError(f"the log has format version {version!r}. Upgrade rl-rewards to read it.")
    return True


def read_sample(row: Mapping[str, Any]) -> Sample:
    return Sample(
        row["prompt"],
        row["completion"],
        row.get("reference"),
        row.get("group"),
        _read_info(row),
        prefill=read_prefill(row),
    )


def read_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a logged sample as a data set's row, from which another reward can take other columns."""
    return _read_info(row) | {name: row.get(name) for name in _SAMPLE_COLUMNS}


def _read_info(row: Mapping[str, Any]) -> dict[str, Any]:
    info = row.get("info") or {}
    if not isinstance(info, dict):
        raise UsageError(f"a log's 'info' is an object, not {excerpt(info, 80)}")
    return info


def read_prefill(row: Mapping[str, Any]) -> str | None:
    prefill = row.get("prefill")
    if not isinstance(prefill, str | None):
        raise UsageError(f"a log's 'prefill' is text, not {excerpt(prefill, 80)}")
    return prefill


def read_score(row: Mapping[str, Any]) -> Score:
    score = Score.from_dict(row)
    if "raw_score" in row:
        raw = row["raw_score"]
    else:  # An early log has no such key, and shows the value only as a part.
        inner = _score_before_normalize(score)
        raw = inner.value if inner else None
    if raw is None:
        return score
    return replace(score, raw=Score(raw).value)  # `Score` checks that the value is a finite number.


def raw_parts(score: Score) -> Mapping[str, Score]:
    """Return the parts that go with `raw_value`. For a `Normalize`, they are the inner reward's."""
    inner = _score_before_normalize(score)
    if inner is None or inner.value not in (None, score.raw_value):
        return score.parts
    outer_parts = {name: part for name, part in score.parts.items() if part is not inner}
    return {**inner.parts, **outer_parts}


def _score_before_normalize(score: Score) -> Score | None:
    """Return the inner reward's score if this score came from a `Normalize`.

    `Normalize` has one part, "raw", and repeats that part's reason. A `Tolerate` above it moves the
    repeated reason to a second part, "failure".
    """
    parts = score.parts
    if "raw" not in parts or not parts.keys() <= {"raw", "failure"}:
        return None
    reason = parts.get("failure", score).reason
    return parts["raw"] if parts["raw"].reason == reason else None


def group_in_run(sample: Sample) -> tuple[str, str]:
    """Return a key for a sample's group. A prompt that comes back at a later step starts a new group."""
    return sample.group_key, str(sample.info.get("step"))
