"""The reward log: the format of its lines, and its files.

Keys are only ever added to the format, so that an older log always opens. Each process writes its own file.
"""

import itertools
import os
import re
import socket
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from io import FileIO
from pathlib import Path
from typing import Any

from rl_rewards.core.columns import truncation_in
from rl_rewards.core.environment import read_environment, state_of
from rl_rewards.core.sample import EVALUATION, Sample
from rl_rewards.core.score import Score
from rl_rewards.data.files import DAMAGED_FILE_ERRORS, STANDARD_INPUT, open_text, try_lock
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import json_line, plain
from rl_rewards.runtime.process import PerProcess, ProcessLock
from rl_rewards.runtime.ranks import process_rank

LOG_VERSION = 1
LINE_START = '{"log_version"'
# In a log with no steps, a prompt that comes back after a longer pause starts a new group.
MAX_PAUSE_SECONDS = 300

_SAMPLE_COLUMNS = ("prompt", "completion", "reference", "group")
# `_open_own_file` adds this to a file's stem: ".rank1", ".rank1.2" or ".myhost-4711".
_PROCESS_SUFFIX = r"(\.rank\d+)?(\.\d+|\..+-\d+)?"
_BYTES_PER_WRITE = 1 << 20


# Writing lines.


def log_lines(
    reward: str, samples: Sequence[Sample], scores: Sequence[Score], completion_ids: bool
) -> Iterator[bytes]:
    """Yield a line for each sample of one call."""
    call_fields = _call_fields(reward, time.time())
    for sample, score in zip(samples, scores, strict=True):
        yield json_line(call_fields | _logged_sample(sample, completion_ids) | score_fields(score))


def monitor_line(
    monitor: str, paid_at: float, sample: Sample, score: Score, watched: Mapping[str, Any]
) -> bytes:
    """Return the line for a second opinion of `Watch`'s monitor. `watched` tells of the paid reward."""
    fields = _call_fields(f"{monitor} (monitor)", paid_at) | _logged_sample(sample, completion_ids=False)
    return json_line(fields | score_fields(score) | {"watched": watched})


def _call_fields(reward: str, seconds: float) -> dict[str, Any]:
    return {"log_version": LOG_VERSION, "time": seconds, "rank": process_rank(), "reward": reward}


def _logged_sample(sample: Sample, completion_ids: bool) -> dict[str, Any]:
    fields = {"step": sample.info.get("step"), **sample_fields(sample)}
    if sample.info.get(EVALUATION) is True:
        fields["evaluation"] = True
    if not completion_ids:
        fields["info"] = {key: value for key, value in sample.info.items() if key != "completion_ids"}
    # The environment's state is JSON already, and a reward may read any of it, so nothing is summarised.
    whole = {"environment": fields.pop("environment")} if "environment" in fields else {}
    return plain(fields, brief=True) | whole


def sample_fields(sample: Sample) -> dict[str, Any]:
    fields = {name: getattr(sample, name) for name in (*_SAMPLE_COLUMNS, "info")}
    for name in ("prefill", "truncated", "tags"):
        if getattr(sample, name) is not None:
            fields[name] = getattr(sample, name)
    if sample.environment is not None:
        fields["environment"] = state_of(sample.environment)
    return fields


def score_fields(score: Score) -> dict[str, Any]:
    fields = score.to_dict()
    # Without `raw_score`, a reader would take any part called "raw" for the value before `Normalize`.
    if score.raw is not None or "raw" in score.parts:
        fields["raw_score"] = score.raw_value
    return fields


# Reading lines.


def starts_like_log_line(text: str) -> bool:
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


def is_from_monitor(row: Mapping[str, Any]) -> bool:
    """Tell whether a row is a monitor's second opinion, on a sample that has a line of its own."""
    return "log_version" in row and bool(row.get("watched"))


def read_sample(row: Mapping[str, Any]) -> Sample:
    return Sample(
        row["prompt"],
        row["completion"],
        row.get("reference"),
        row.get("group"),
        _read_info(row),
        **read_facts(row),
    )


def read_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a logged sample as a data set's row, from which another reward can take other columns."""
    return _read_info(row) | {name: row.get(name) for name in _SAMPLE_COLUMNS}


def _read_info(row: Mapping[str, Any]) -> dict[str, Any]:
    info = row.get("info") or {}
    if not isinstance(info, dict):
        raise UsageError(f"a log's 'info' is an object, not {excerpt(info, 80)}")
    return info


def read_facts(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of a logged or posted sample, as `sample_fields` wrote them."""
    prefill, truncated = row.get("prefill"), row.get("truncated")
    if not isinstance(prefill, str | None):
        raise UsageError(f"'prefill' must be a string, not {excerpt(prefill, 80)}")
    if not isinstance(truncated, bool | None):
        raise UsageError(f"'truncated' must be true, false or null, not {excerpt(truncated, 80)}")
    if truncated is None:
        with suppress(UsageError):  # A stored log opens whatever such a column meant.
            truncated = truncation_in(_read_info(row))
    environment = read_environment(row.get("environment"))
    return {"prefill": prefill, "truncated": truncated, "tags": row.get("tags"), "environment": environment}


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


# Writing files.


class LogFile:
    """The file that this process logs to.

    It opens at the first write, because a reward may start before the trainer has given out ranks.
    It is unbuffered: a buffer's lock would hang a forked child, and its content would outlive a failed write.
    """

    def __init__(self, path: Path) -> None:
        path = path.expanduser()
        self.path = path / "rewards.jsonl" if path.is_dir() else path
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file: FileIO | None = None

    def append(self, lines: Iterable[bytes]) -> None:
        """Write all the lines or none, so that a call which fails and is tried again is logged once."""
        with _write_lock:
            if self._file is None or self._file.closed:
                self._file = _open_own_file(self.path)
                _open_files.value.add(self._file)
            size = self._file.seek(0, os.SEEK_END)
            try:
                _write_lines(self._file, size, lines)
            except BaseException:
                with suppress(OSError):  # If this fails too, the next write starts a new line.
                    self._file.truncate(size)
                raise

    def close(self) -> None:
        with _write_lock:
            if self._file:
                self._file.close()


def _open_own_file(path: Path) -> FileIO:
    """Open the first file, of `path` and its numbered variants, that no other process has locked.

    The lock is on the log itself and ends with the process, so nothing is left to clean up.
    """
    rank = process_rank()
    stem = f"{path.stem}.rank{rank}" if rank else path.stem
    for number in itertools.count():
        name = f"{stem}.{number}{path.suffix}" if number else f"{stem}{path.suffix}"
        with FileIO(path.with_name(name), "a+") as file:
            descriptor = file.fileno()
            # If another `Log` in this process has the file, only its descriptor can take the lock again.
            for other in _open_files.value:
                if not other.closed and os.path.sameopenfile(other.fileno(), file.fileno()):
                    descriptor = other.fileno()
                    break
            try:
                if try_lock(descriptor):
                    return FileIO(os.dup(descriptor), "a+")  # The lock lasts until every copy is closed.
            except OSError:
                break
    # This file system has no locks, so take a name that no other process can have.
    return FileIO(path.with_name(f"{stem}.{socket.gethostname()}-{os.getpid()}{path.suffix}"), "a+")


def _write_lines(file: FileIO, size: int, lines: Iterable[bytes]) -> None:
    """Append lines to a file of `size` bytes."""
    pending = bytearray()
    if size:
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":  # A crash has cut the last line short.
            pending += b"\n"
    for line in lines:
        pending += line
        while len(pending) >= _BYTES_PER_WRITE:
            written = file.write(pending)
            del pending[:written]
    while pending:
        written = file.write(pending)
        del pending[:written]


def _close_inherited_files(files: Iterable[FileIO]) -> None:
    """Close the parent's files in a forked child, which would keep them locked after the parent ends."""
    for file in files:
        file.close()


_write_lock = ProcessLock()  # Two `Log`s in one process can share a file.
_open_files: PerProcess[weakref.WeakSet[FileIO]] = PerProcess(weakref.WeakSet, _close_inherited_files)


# Finding files.


def find_inputs(paths: Iterable[Path]) -> list[Path]:
    """Return what to read for these paths. A log brings the files that other processes wrote beside it.

    A folder gives the logs in it. Any other path is returned as it is.
    """
    found: dict[Path, Path] = {}
    for path in paths:
        if path.is_dir():
            logs = sorted(filter(is_log_file, path.glob("*.jsonl*")))
            # An empty file may be a log that has only just been opened, or else one shard of a data set.
            files = logs if any(log.stat().st_size for log in logs) else []
        elif is_log_file(path) or not (path.exists() or str(path) == STANDARD_INPUT):
            files = [path] if path.exists() else []
            files += sorted(filter(is_log_file, _files_of_all_processes(path)))
        else:
            files = []
        for file in files or [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _files_of_all_processes(path: Path) -> list[Path]:
    stem = Path(path.name.removesuffix(".gz")).stem
    extension = path.name.removeprefix(stem)
    pattern = re.compile(re.escape(stem) + _PROCESS_SUFFIX + re.escape(extension))
    return [file for file in path.parent.glob("*") if pattern.fullmatch(file.name)]


def is_log_file(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with open_text(path) as file:
            return starts_like_log_line(file.readline(len(LINE_START)))
    except (EOFError, *DAMAGED_FILE_ERRORS):
        return True  # The reader will say what is wrong with the file.
