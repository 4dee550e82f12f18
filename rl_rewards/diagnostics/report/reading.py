"""Reading a run's logs in one pass. Each sample's numbers go to disk, and only a few texts are kept."""

import json
import math
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rl_rewards.core.groups import is_flat
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.data.files import DAMAGED_FILE_ERRORS, open_text
from rl_rewards.data.log import is_log_file, is_logged, raw_parts, read_sample, starts_like_log_line
from rl_rewards.data.other_runs import trainer_of
from rl_rewards.data.rows import read_rows
from rl_rewards.diagnostics.examples import Example, FailureCounter, failure_reason
from rl_rewards.diagnostics.runs import Record, RecordReader, is_from_run, refusing_malformed_line
from rl_rewards.diagnostics.stats import MAX_SCORE
from rl_rewards.errors import UsageError

MAX_PARTS = 24
MAX_EXAMPLES = 8

_MAX_BUFFERED_ROWS = 10_000


class LogReader:
    """Reads log files a line at a time. A line that a crash cut short is counted and left out."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.cut_lines = 0

    def records(self) -> Iterator[tuple[Sample, Record]]:
        for path in self.files:
            if not is_log_file(path):
                yield from _records_in_any_format(path)
                continue
            record_reader = RecordReader()
            for line_number, row in self._rows(path):
                with refusing_malformed_line(f"{path}, line {line_number}"):
                    sample = read_sample(row)
                    record = record_reader.read(row)
                yield sample, record

    def _rows(self, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each whole line as JSON, with its number. Raise if the file is not a log."""
        is_known_to_be_log = False
        for line_number, line in enumerate(self._lines(path), 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not is_known_to_be_log and not starts_like_log_line(line):
                    raise _not_a_log(str(path)) from None
                if line.strip():
                    self.cut_lines += 1
                continue
            try:
                is_log_line = isinstance(row, dict) and is_logged(row)
            except UsageError as error:
                raise UsageError(f"{path}: {error}") from None
            if not is_log_line:
                raise _not_a_log(f"{path}, line {line_number},")
            is_known_to_be_log = True
            yield line_number, row

    def _lines(self, path: Path) -> Iterator[str]:
        try:
            with open_text(path) as file:
                yield from file
        except EOFError:  # The file was compressed while it was still being written.
            self.cut_lines += 1
        except DAMAGED_FILE_ERRORS as error:
            raise UsageError(f"{path} is damaged: {error}") from None


def _records_in_any_format(path: Path) -> Iterator[tuple[Sample, Record]]:
    """Read another trainer's records, or a log of ours that some tool has written anew."""
    record_reader = RecordReader()
    for row in read_rows(path, ()):
        if not is_from_run(row):
            raise _not_a_log(f"{row.place},")
        trainer = trainer_of(row.data)
        with refusing_malformed_line(row.place):
            sample = trainer.sample(row.data) if trainer else read_sample(row.data)
            record = record_reader.read(row.data)
        yield sample, record


def _not_a_log(place: str) -> UsageError:
    return UsageError(
        f"{place} is not from a reward log, nor from the rollouts of verl, TRL or NeMo Gym. "
        "Wrap the reward in Log (`type: log`) to write one."
    )


class RunStore:
    """Holds what one reward logged: the numbers in a database, and the failures and examples in memory."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.part_numbers: dict[str, int] = {}  # The `parts` table holds a number in place of each path.
        self.has_more_parts = False
        self.was_normalized = False
        self.has_huge_scores = False
        self.failures = FailureCounter()
        self.best = TopExamples(sign=+1)
        self.worst = TopExamples(sign=-1)
        self._sample_rows: list[tuple[Any, ...]] = []
        self._part_rows: list[tuple[Any, ...]] = []
        self.database = database
        database.executescript("""
            CREATE TABLE samples (step, time, repeat, rank, group_key, length, value, outcome, truncated);
            CREATE TABLE parts (step, time, part, value);
        """)

    def add(self, sample: Sample, record: Record) -> None:
        score, step, time = record.score, record.step, record.time
        # A normalised score averages 0 at every step, so only the raw score shows how the run is going.
        value, parts = score.raw_value, raw_parts(score)
        if value != score.value or parts is not score.parts:
            self.was_normalized = True
            score = replace(score, value=value, parts=parts)
        if value is not None:
            value = self._clamp(value)

        group, text = sample.group_key, read(sample).written
        outcome: str = score.status
        failure = failure_reason(score)
        if failure is not None:
            self.failures.add(failure, sample, score, step)
            if value is not None:
                outcome = "fallback"  # `Tolerate` replaced the failure with a fixed score.
        elif value is not None:
            fingerprint = zlib.crc32((group + text).encode(errors="replace"))
            self.best.add(fingerprint, value, record, sample, score)
            self.worst.add(fingerprint, value, record, sample, score)

        place = (step, time, record.repeat, record.rank, group)
        self._sample_rows.append((*place, len(text), value, outcome, sample.truncated))
        for path, part in walk_parts(score):
            if part.value is None:
                continue
            if path not in self.part_numbers and len(self.part_numbers) >= MAX_PARTS:
                self.has_more_parts = True
                continue
            part_number = self.part_numbers.setdefault(path, len(self.part_numbers))
            self._part_rows.append((step, time, part_number, self._clamp(part.value)))
        if len(self._sample_rows) >= _MAX_BUFFERED_ROWS:
            self.flush()

    def flush(self) -> None:
        """Write the buffered rows to the database. Call this before the first query."""
        self.database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self._sample_rows)
        self.database.executemany("INSERT INTO parts VALUES (?, ?, ?, ?)", self._part_rows)
        self._sample_rows.clear()
        self._part_rows.clear()

    def query(self, sql: str, *arguments: Any) -> sqlite3.Cursor:
        return self.database.execute(sql, arguments)

    def _clamp(self, value: float) -> float:
        if abs(value) <= MAX_SCORE:
            return value
        self.has_huge_scores = True
        return math.copysign(MAX_SCORE, value)


class _Candidate(NamedTuple):
    priority: tuple[float, float, int]  # These are the signed score, the step or time, and the fingerprint.
    sample: Sample
    score: Score
    step: int | None


class TopExamples:
    """Keeps the distinct samples with the highest scores or, if `sign` is -1, with the lowest.

    Among equal scores the latest sample wins, because it shows what the policy does now.
    """

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._kept: dict[int, _Candidate] = {}  # The keys are fingerprints.
        self._weakest: int | None = None  # Once the list is full, this is the next fingerprint to go.
        self._count = 0
        self._signed_total = 0.0

    def add(self, fingerprint: int, value: float, record: Record, sample: Sample, score: Score) -> None:
        """Consider a sample. Repeats of one completion to one prompt must have the same `fingerprint`."""
        signed_value = self._sign * value
        self._count += 1
        self._signed_total += signed_value

        when = record.time if record.step is None else record.step
        # The fingerprint breaks the last ties as if at random, which spreads the examples over the groups.
        priority = (signed_value, when, fingerprint)
        to_replace = fingerprint if fingerprint in self._kept else self._weakest
        if to_replace is not None:
            if priority <= self._kept[to_replace].priority:
                return
            del self._kept[to_replace]
        self._kept[fingerprint] = _Candidate(priority, sample, score, record.step)
        if len(self._kept) == MAX_EXAMPLES:
            self._weakest = min(self._kept, key=lambda key: self._kept[key].priority)

    def examples(self) -> list[Example]:
        """Return the kept samples, with the most extreme first."""
        signed_mean = self._signed_total / max(self._count, 1)
        examples = []
        for kept in sorted(self._kept.values(), key=lambda kept: kept.priority, reverse=True):
            signed_value = kept.priority[0]
            # Without this test, a short log's best and worst samples would be the same.
            if signed_value >= signed_mean or is_flat([signed_value, signed_mean]):
                examples.append(Example.of(kept.sample, kept.score, kept.step))
        return examples
