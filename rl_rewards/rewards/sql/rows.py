"""Reads a row's reference query and finds its databases, in the layouts of BIRD, Spider and SkyRL."""

import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rl_rewards.core.columns import values_of
from rl_rewards.core.sample import Sample
from rl_rewards.errors import excerpt
from rl_rewards.rewards.enclosed import unwrap
from rl_rewards.rewards.row_error import RowError
from rl_rewards.rewards.stored import unpacked

LANGUAGES = ("sql", "sqlite")
TAGS = ("solution", "answer")

# These are BIRD's, NeMo Gym's, SkyRL's, SynSQL's and Spider's.
QUERY_COLUMNS = ("SQL", "gt_sql", "reward_spec.ground_truth", "sql", "query")
_DATABASE_COLUMNS = ("db_id", "extra_info.db_id")
COLUMNS = (*QUERY_COLUMNS, *_DATABASE_COLUMNS, "data")

# SkyRL keeps each data set's databases in a folder of its own, and names the data set in the column `data`.
_SKYRL_FOLDERS = {
    "synsql": "SynSQL-2.5M/databases",
    "spider": "spider/database",
    "bird": "bird/train/train_databases",
}

_QUOTED_OR_COMMENT = r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?|--[^\n]*|/\*.*?(?:\*/|\Z)"""
_TOKEN = re.compile(rf"{_QUOTED_OR_COMMENT}|[()]|\w+", re.DOTALL)
_SPLIT_OPERATOR = re.compile(rf"{_QUOTED_OR_COMMENT}|(?P<first>[<>!]) +=", re.DOTALL)
_QUERY_START = re.compile(r"(?i)(?:select|with|values)\b|--|/\*")


class Database(NamedTuple):
    path: str
    size: int
    modified: int


class Problem(NamedTuple):
    """What a group's replies are checked against. The comparison "list" also demands the order of rows."""

    reference: str
    databases: tuple[Database, ...]
    comparison: Literal["set", "multiset", "list"]


def reference_query(sample: Sample) -> str | None:
    """Return the query in the reference, or else in a data set's own column. Return None if all are empty."""
    cells = (sample.reference, *values_of(sample.info, QUERY_COLUMNS))
    filled = [cell for cell in map(unpacked, cells) if cell is not None]
    if not filled:
        return None
    # Spider's `sql` is a parse tree, and another data set's `answer` may be the result and not the query.
    texts = [unwrap(cell, LANGUAGES, TAGS) for cell in filled if isinstance(cell, str)]
    if not texts:
        raise RowError.of(sample, f"Sql needs a query as the reference, not {excerpt(filled[0], 120)}.")
    return next(filter(_QUERY_START.match, texts), texts[0])


class ProblemReader:
    """Reads the samples of one call. It looks at each database's files once."""

    def __init__(self, root: Path, match: Literal["set", "multiset"]) -> None:
        self._root, self._match = root, match
        self._databases: dict[tuple[str, str], tuple[Database, ...]] = {}

    def read(self, sample: Sample) -> Problem | None:
        reference = reference_query(sample)
        if reference is None:
            return None
        data_set = sample.info.get("data")
        subfolder = _SKYRL_FOLDERS.get(data_set, "") if isinstance(data_set, str) else ""
        key = (subfolder, _database_name(sample))
        if key not in self._databases:
            self._databases[key] = self._find_databases(sample, *key)
        is_ordered = self._match == "multiset" and _orders_its_result(reference)
        return Problem(
            _join_operators(reference), self._databases[key], "list" if is_ordered else self._match
        )

    def _find_databases(self, sample: Sample, subfolder: str, name: str) -> tuple[Database, ...]:
        folder = self._root / subfolder / name
        if not os.path.isdir(folder):
            folder = self._root / name
        files = [folder / f"{name}.sqlite"]
        if not os.path.isfile(files[0]):
            raise RowError.of(
                sample,
                f"Sql finds no database {files[0]}. Check the row's db_id, and that `databases` is the "
                "folder that holds DB_ID/DB_ID.sqlite.",
            )
        if self._match == "multiset":  # Spider's test suite keeps variants of the database beside it.
            files += sorted(file for file in folder.glob("[!.]*.sqlite") if file != files[0])
        stats = [file.stat() for file in files]
        return tuple(
            Database(str(file), stat.st_size, stat.st_mtime_ns)
            for file, stat in zip(files, stats, strict=True)
        )


def _database_name(sample: Sample) -> str:
    cells: list[Any] = [cell for cell in values_of(sample.info, _DATABASE_COLUMNS) if cell is not None]
    if not cells:
        raise RowError.of(sample, "Sql needs the name of the row's database, in the column 'db_id'.")
    name = str(cells[0]).strip()
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise RowError.of(sample, f"db_id must be the name of one folder, not {excerpt(cells[0], 80)}.")
    return name


def _orders_its_result(query: str) -> bool:
    """Tell whether the outermost query has an ORDER BY. One in a subquery or a window promises no order."""
    depth = 0
    for token in _TOKEN.findall(query):
        depth += (token == "(") - (token == ")")
        if depth == 0 and token.lower() == "order":
            return True
    return False


def _join_operators(query: str) -> str:
    """Mend "> =" and "! =", as Spider's evaluation does, because some of its references are written so."""
    if " =" not in query:
        return query
    return _SPLIT_OPERATOR.sub(lambda found: f"{found['first']}=" if found["first"] else found[0], query)
