"""One pass over a reward's records. Each sample's numbers go to disk, and only a few texts are kept."""

import math
import sqlite3
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rl_rewards.core.groups import is_flat
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.data.log import raw_parts
from rl_rewards.diagnostics.examples import Example, FailureCounter, failure_reason
from rl_rewards.diagnostics.runs import Record
from rl_rewards.diagnostics.stats import MAX_SCORE

MAX_PARTS = 24
EXAMPLES = 8

_BUFFERED_ROWS = 10_000
_TABLES = """
    CREATE TABLE samples (step, time, repeat, rank, group_key, length, value, outcome);
    CREATE TABLE parts (step, time, part, value);
"""


class Tally:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.database.executescript(_TABLES)
        self.parts: dict[str, int] = {}
        self.has_more_parts = False
        self.normalized = False
        self.has_huge_scores = False
        self.failures = FailureCounter()
        self.best, self.worst = Extremes(+1), Extremes(-1)
        self._sample_rows: list[tuple[Any, ...]] = []
        self._part_rows: list[tuple[Any, ...]] = []

    def add(self, sample: Sample, record: Record) -> None:
        score, step, time = record.score, record.step, record.time
        # A normalised score averages 0 at every step, so it says nothing of how the run is going.
        value, parts = score.raw_value, raw_parts(score)
        if value != score.value or parts is not score.parts:
            self.normalized, score = True, replace(score, value=value, parts=parts)
        value = None if value is None else self._capped(value)
        group, text, outcome = sample.group_key, read(sample).written, str(score.status)
        if (failure := failure_reason(score)) is not None:
            self.failures.add(failure, sample, score, step)
            outcome = outcome if score.value is None else "fallback"
        elif value is not None:
            fingerprint = zlib.crc32((group + text).encode(errors="replace"))
            self.best.offer(fingerprint, value, record, sample, score)
            self.worst.offer(fingerprint, value, record, sample, score)

        self._sample_rows.append((step, time, record.repeat, record.rank, group, len(text), value, outcome))
        for path, part in walk_parts(score):
            if part.value is not None and self._has_room_for(path):
                self._part_rows.append((step, time, self.parts[path], self._capped(part.value)))
        if len(self._sample_rows) >= _BUFFERED_ROWS:
            self.flush()

    def flush(self) -> None:
        self.database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._sample_rows)
        self.database.executemany("INSERT INTO parts VALUES (?, ?, ?, ?)", self._part_rows)
        self._sample_rows.clear()
        self._part_rows.clear()

    def query(self, sql: str, *arguments: Any) -> Iterable[Any]:
        return self.database.execute(sql, arguments)

    def _capped(self, value: float) -> float:
        if abs(value) <= MAX_SCORE:
            return value
        self.has_huge_scores = True
        return math.copysign(MAX_SCORE, value)

    def _has_room_for(self, path: str) -> bool:
        if path not in self.parts and len(self.parts) >= MAX_PARTS:
            self.has_more_parts = True
            return False
        self.parts.setdefault(path, len(self.parts))
        return True


class Extremes:
    """The highest or lowest scores, without repeats. Among equals the latest: what the policy does now."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._kept: dict[int, tuple[tuple[float, float, int], Sample, Score, int | None]] = {}
        self._weakest: int | None = None  # set once there are enough
        self._count, self._total = 0, 0.0

    def offer(self, fingerprint: int, value: float, record: Record, sample: Sample, score: Score) -> None:
        self._count, self._total = self._count + 1, self._total + self._sign * value
        # The fingerprint settles the last ties as if by lot, which spreads the examples over the groups.
        merit = (self._sign * value, record.time if record.step is None else record.step, fingerprint)
        rival = fingerprint if fingerprint in self._kept else self._weakest
        if rival is not None:
            if merit <= self._kept[rival][0]:
                return
            del self._kept[rival]
        self._kept[fingerprint] = (merit, sample, score, record.step)
        if len(self._kept) == EXAMPLES:
            self._weakest = min(self._kept, key=lambda key: self._kept[key][0])

    def examples(self) -> list[Example]:
        """Only those on this side of the mean, or a short log's best and worst would be the same."""
        mean = self._total / max(self._count, 1)
        ranked = sorted(self._kept.values(), key=lambda kept: kept[0], reverse=True)
        return [
            Example.of(sample, score, step)
            for (value, *_), sample, score, step in ranked
            if value >= mean or is_flat([value, mean])
        ]
