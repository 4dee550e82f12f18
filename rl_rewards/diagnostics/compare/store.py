"""The samples to compare on, in their groups, with each reward's scores. They stay on disk."""

import itertools
import math
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.diagnostics.runs import GENERATION_ORDER, starts_new_group

LARGEST_GROUP = 256  # every two samples of a group are compared, so a larger one is cut into several


class Texts(NamedTuple):
    place: str
    readings: list[Sample]  # one for each reward, since each may take its reference from another column
    logged: Score | None


class Facts(NamedTuple):
    """What is known of a sample before it is scored. Each field is a column."""

    lot: int  # --limit keeps the lowest
    prompt: str  # a hash. The samples of one prompt are not independent, whichever groups they are in.
    group_key: str
    label: bool | None  # chosen, or correct
    is_preference: bool
    length: int
    subset: int | None
    benchmark_subset: str | None
    benchmark_id: str | None
    step: int | None
    time: float | None
    rank: int


class Member(NamedTuple):
    id: int
    facts: Facts
    values: tuple[float | None, ...]  # one for each reward; None where it gave no score


class Store:
    """A reward goes by its number: the configs in order, and then the log's own reward."""

    def __init__(self, database: sqlite3.Connection, configs: int) -> None:
        self.has_cut_groups = False
        self._database = database
        self._values = ", ".join(f"value{side}" for side in range(configs + 1))
        database.executescript(f"""
            CREATE TABLE samples ({", ".join(Facts._fields)}, group_number, {self._values});
            CREATE INDEX by_lot ON samples (lot);
            CREATE INDEX by_subset ON samples (subset);
            CREATE TABLE texts (id INTEGER PRIMARY KEY, pickled);
            CREATE TABLE reasons (id, side, reason, PRIMARY KEY (id, side));
        """)

    def add(self, facts: Facts, texts: Texts) -> None:
        row = self.query(
            f"INSERT INTO samples ({', '.join(Facts._fields)}) VALUES ({', '.join('?' * len(facts))})", *facts
        )
        self.query("INSERT INTO texts VALUES (?, ?)", row.lastrowid, pickle.dumps(texts))

    def drop(self, lot: int) -> None:
        self.query("DELETE FROM texts WHERE id IN (SELECT rowid FROM samples WHERE lot = ?)", lot)
        self.query("DELETE FROM samples WHERE lot = ?", lot)

    def form_groups(self, size: int | None, limit: int | None) -> None:
        """Numbers the groups in the order of their lots, and keeps the first `limit`."""
        for number, ids in enumerate(itertools.islice(self._gathered(size), limit)):
            self._database.executemany(
                "UPDATE samples SET group_number = ? WHERE rowid = ?", [(number, id_) for id_ in ids]
            )
        self.query("DELETE FROM samples WHERE group_number IS NULL")

    def _gathered(self, size: int | None) -> Iterator[list[int]]:
        """Sorting brings together the members that lie in other rows or in other ranks' files."""
        rows = self.query(
            "SELECT group_key, rowid, step, time, is_preference FROM samples "
            f"ORDER BY lot, group_key, {GENERATION_ORDER}"
        )
        for _, members in itertools.groupby(rows, key=lambda row: row[0]):
            ids: list[int] = []
            last_time = math.inf
            for _, id_, step, time, is_preference in members:
                pause, last_time = (time or 0) - last_time, time or 0
                is_whole = starts_new_group(len(ids), size, step, pause)
                if not is_preference and (is_whole or len(ids) == LARGEST_GROUP):
                    self.has_cut_groups |= not is_whole
                    yield ids
                    ids = []
                ids.append(id_)
            yield ids

    def unscored(self) -> Iterator[list[tuple[int, bytes]]]:
        """Each group's ids and pickled `Texts`."""
        rows = self.query(
            f"SELECT group_number, rowid FROM samples ORDER BY group_number, {GENERATION_ORDER}"
        )
        for _, members in itertools.groupby(rows, key=lambda row: row[0]):
            yield [(id_, self._pickled(id_)) for _, id_ in members]

    def texts(self, id_: int) -> Texts:
        return pickle.loads(self._pickled(id_))

    def _pickled(self, id_: int) -> bytes:
        return self.value("SELECT pickled FROM texts WHERE id = ?", id_)

    def record(self, side: int, id_: int, value: float, reason: str) -> None:
        self.query(f"UPDATE samples SET value{side} = ? WHERE rowid = ?", value, id_)
        self.query("INSERT INTO reasons VALUES (?, ?, ?)", id_, side, pickle.dumps(reason))  # of any text

    def reason(self, side: int, id_: int) -> str:
        return pickle.loads(self.value("SELECT reason FROM reasons WHERE id = ? AND side = ?", id_, side))

    def groups(self, where: str = "1") -> Iterable[list[Member]]:
        """The members that meet a condition in SQL. The groups of one prompt come one after another."""
        rows = self.query(
            f"SELECT group_number, rowid, {', '.join(Facts._fields)}, {self._values} FROM samples "
            f"WHERE {where} ORDER BY prompt, group_number, rowid"
        )
        cut = 2 + len(Facts._fields)
        for _, members in itertools.groupby(rows, key=lambda row: row[0]):
            yield [Member(row[1], Facts(*row[2:cut]), row[cut:]) for row in members]

    def query(self, sql: str, *arguments: Any) -> sqlite3.Cursor:
        return self._database.execute(sql, arguments)

    def value(self, sql: str, *arguments: Any) -> Any:
        return self.query(sql, *arguments).fetchone()[0]
