"""The samples to compare on, with their groups and each reward's scores, in a database on disk."""

import itertools
import math
import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.diagnostics.runs import GENERATION_ORDER, starts_new_group

MAX_GROUP_SIZE = 256  # Every two samples of a group are compared, so a larger group is cut into several.


class Metadata(NamedTuple):
    """What is known of a sample before it is scored. Each field is a column of the `samples` table."""

    random_key: int  # This is a seeded hash. `--limit` keeps the groups with the lowest keys.
    prompt_key: str  # The samples of one prompt are not independent, even if they are in different groups.
    group_key: str
    label: bool | None  # True means chosen in a preference row, and otherwise correct.
    is_preference: bool
    length: int
    subset: int | None  # This stands for the row's value in the `--by` column.
    rewardbench_subset: str | None
    rewardbench_id: str | None
    step: int | None
    time: float | None
    rank: int


class Payload(NamedTuple):
    """The bulky part of a sample, which is pickled and kept in a table of its own."""

    place: str
    samples: list[Sample]  # There is one for each config, because each may read another reference column.
    logged_score: Score | None


class StoredSample(NamedTuple):
    id: int
    group_number: int
    meta: Metadata
    values: tuple[float | None, ...]  # There is one for each reward. It is None if that reward gave no score.


_METADATA_COLUMNS = ", ".join(Metadata._fields)


class SampleStore:
    """Keeps the samples and their scores.

    A sample's id is its rowid in `samples`. The column valueN has the scores of the reward with index N.
    """

    def __init__(self, database: sqlite3.Connection, config_count: int) -> None:
        self.has_cut_groups = False
        self._database = database
        # The last column is for a log's own scores.
        self._value_columns = ", ".join(f"value{index}" for index in range(config_count + 1))
        database.executescript(f"""
            CREATE TABLE samples ({_METADATA_COLUMNS}, group_number, {self._value_columns});
            CREATE INDEX by_random_key ON samples (random_key);
            CREATE INDEX by_subset ON samples (subset);
            CREATE TABLE payloads (id INTEGER PRIMARY KEY, pickled);
            CREATE TABLE reasons (id, reward, reason, PRIMARY KEY (id, reward));
        """)

    def query(self, sql: str, *arguments: Any) -> sqlite3.Cursor:
        return self._database.execute(sql, arguments)

    def scalar(self, sql: str, *arguments: Any) -> Any:
        """Return the one value that a query selects."""
        return self.query(sql, *arguments).fetchone()[0]

    # Reading the input.

    def add(self, meta: Metadata, payload: Payload) -> None:
        placeholders = ", ".join("?" * len(meta))
        inserted = self.query(f"INSERT INTO samples ({_METADATA_COLUMNS}) VALUES ({placeholders})", *meta)
        self.query("INSERT INTO payloads VALUES (?, ?)", inserted.lastrowid, pickle.dumps(payload))

    def remove(self, random_key: int) -> None:
        self.query(
            "DELETE FROM payloads WHERE id IN (SELECT rowid FROM samples WHERE random_key = ?)", random_key
        )
        self.query("DELETE FROM samples WHERE random_key = ?", random_key)

    def form_groups(self, group_size: int | None, limit: int | None) -> None:
        """Number the groups in the order of their random keys, and keep only the first `limit`."""
        for number, ids in enumerate(itertools.islice(self._ids_by_group(group_size), limit)):
            updates = [(number, sample_id) for sample_id in ids]
            self._database.executemany("UPDATE samples SET group_number = ? WHERE rowid = ?", updates)
        self.query("DELETE FROM samples WHERE group_number IS NULL")

    def _ids_by_group(self, group_size: int | None) -> Iterator[list[int]]:
        # Sorting brings together a group's samples from different rows, and from different ranks' files.
        rows = self.query(
            "SELECT group_key, rowid, step, time, is_preference FROM samples "
            f"ORDER BY random_key, group_key, {GENERATION_ORDER}"
        )
        for _, rows_of_key in itertools.groupby(rows, key=lambda row: row[0]):
            ids: list[int] = []
            last_time = math.inf
            for _, sample_id, step, time, is_preference in rows_of_key:
                time = time or 0
                is_complete = starts_new_group(len(ids), group_size, step, pause=time - last_time)
                last_time = time
                if not is_preference and (is_complete or len(ids) == MAX_GROUP_SIZE):
                    if not is_complete:
                        self.has_cut_groups = True
                    yield ids
                    ids = []
                ids.append(sample_id)
            yield ids

    # Scoring.

    def pickled_groups(self) -> Iterator[list[tuple[int, bytes]]]:
        """Yield each group as its samples' ids, each with its pickled `Payload`."""
        rows = self.query(
            f"SELECT group_number, rowid FROM samples ORDER BY group_number, {GENERATION_ORDER}"
        )
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            yield [(sample_id, self._pickled_payload(sample_id)) for _, sample_id in group]

    def set_score(self, reward: int, sample_id: int, value: float, reason: str) -> None:
        self.query(f"UPDATE samples SET value{reward} = ? WHERE rowid = ?", value, sample_id)
        # The reason is pickled, because SQLite refuses a text that has a lone surrogate.
        self.query("INSERT INTO reasons VALUES (?, ?, ?)", sample_id, reward, pickle.dumps(reason))

    # Measuring.

    def groups(
        self, where: str = "1", order: str = "prompt_key, group_number"
    ) -> Iterator[list[StoredSample]]:
        """Yield each group's samples that meet an SQL condition.

        By default one prompt's groups are adjacent. An `order` that parts a group yields it in pieces.
        """
        rows = self.query(
            f"SELECT group_number, rowid, {_METADATA_COLUMNS}, {self._value_columns} FROM samples "
            f"WHERE {where} ORDER BY {order}, rowid"
        )
        first_value = 2 + len(Metadata._fields)
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            yield [
                StoredSample(row[1], row[0], Metadata(*row[2:first_value]), row[first_value:])
                for row in group
            ]

    def reason(self, reward: int, sample_id: int) -> str:
        pickled = self.scalar("SELECT reason FROM reasons WHERE id = ? AND reward = ?", sample_id, reward)
        return pickle.loads(pickled)

    def payload(self, sample_id: int) -> Payload:
        return pickle.loads(self._pickled_payload(sample_id))

    def _pickled_payload(self, sample_id: int) -> bytes:
        return self.scalar("SELECT pickled FROM payloads WHERE id = ?", sample_id)
