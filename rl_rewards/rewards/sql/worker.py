"""A script that runs queries for its parent, one at a time. See `runner.py`.

It is a process of its own because one step of SQLite, such as a LIKE on a long string, cannot be interrupted,
and because a limit on memory holds for a whole process. It imports only the standard library, to start fast.
"""

import marshal
import os
import resource
import select
import signal
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any
from urllib.parse import quote

# Many of BIRD's references work out an age from the present time. A score must not depend on the clock.
NOW = "2025-06-15 12:00:00"
MAX_REFERENCE_ROWS = 1_000_000
MAX_REFERENCE_BYTES = 64 << 20

_STEPS_PER_CHECK = 10_000
_READING_ACTIONS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)
_BANNED_FUNCTIONS = ("random", "randomblob", "load_extension", "fts3_tokenizer")
# Each of these functions takes a time at these positions among its arguments.
_TIME_POSITIONS = {
    "date": (0,),
    "time": (0,),
    "datetime": (0,),
    "julianday": (0,),
    "unixepoch": (0,),
    "strftime": (1,),
    "timediff": (0, 1),
}
_CLOCK_KEYWORDS = {"current_date": "date", "current_time": "time", "current_timestamp": "datetime"}
_WORDS_FOR_NOW = ("now", "subsec", "subsecond")

Row = tuple[Any, ...]


class QueryError(Exception):
    """The query gave no result. The message completes a sentence that starts with "the query"."""


# Opening a database


@lru_cache(maxsize=8)
def _connect(path: str, version: object) -> sqlite3.Connection:
    """Open a file for reading only. `version` changes with the file, so that no stale connection is used."""
    # Without "immutable", SQLite may create files beside the database. With it, SQLite ignores a journal.
    has_journal = os.path.exists(f"{path}-wal") and os.path.getsize(f"{path}-wal") > 0
    uri = f"file:{quote(os.fsencode(path))}?mode=ro&immutable={int(not has_journal)}"
    connection = sqlite3.connect(uri, uri=True, isolation_level=None, cached_statements=0)
    # Some of Spider's text is not UTF-8, and its own evaluation drops those bytes too.
    connection.text_factory = lambda text: text.decode(errors="ignore")
    connection.execute("PRAGMA query_only = ON")
    connection.execute("PRAGMA temp_store = MEMORY")  # A huge sort meets the limit on memory, not the disk's.
    connection.execute("SELECT 1 FROM sqlite_master LIMIT 0")  # No query is charged for reading the schema.
    for name in _TIME_POSITIONS:
        connection.create_function(name, -1, partial(_at_fixed_time, name), deterministic=True)
    for keyword, name in _CLOCK_KEYWORDS.items():
        connection.create_function(keyword, 0, partial(_at_fixed_time, name), deterministic=True)
    connection.set_authorizer(_authorize)
    return connection


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_FUNCTION:
        is_allowed = second not in _BANNED_FUNCTIONS
    elif action == sqlite3.SQLITE_READ:
        is_allowed = str(first).lower() != "sqlite_stmt"  # This table shows earlier queries.
    else:
        # SQLite itself asks for these two when it opens a virtual table, such as json_each.
        own_requests = ((sqlite3.SQLITE_UPDATE, "sqlite_master"), (sqlite3.SQLITE_PRAGMA, "data_version"))
        is_allowed = action in _READING_ACTIONS or (action, first) in own_requests
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


@lru_cache(maxsize=1)
def _plain_connection() -> sqlite3.Connection:
    return sqlite3.connect(":memory:")


@lru_cache(maxsize=1 << 16, typed=True)
def _at_fixed_time(function: str, *given: Any) -> Any:
    """Call one of SQLite's functions of time, with `NOW` wherever it would read the clock."""
    arguments = list(given)
    for position in _TIME_POSITIONS[function]:
        if position == len(arguments):
            arguments.append(NOW)
        elif position < len(arguments):
            value = arguments[position]
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            if text.partition("\0")[0].lower() in _WORDS_FOR_NOW:
                arguments[position] = NOW
    call = f"SELECT {function}({','.join('?' * len(arguments))})"
    return _plain_connection().execute(call, arguments).fetchone()[0]


# Comparing results. Each function reads no more rows than it needs, and returns the difference or "".


def _set_difference(rows: Iterable[Row], expected: Sequence[Row]) -> str:
    """Compare as BIRD does: the order and the repeats of rows do not count, but the order of columns does."""
    wanted = set(expected)
    missing = set(wanted)
    for row in rows:
        if row not in wanted:
            return "returns a row that the reference does not"
        missing.discard(row)
    return f"lacks {len(missing):,} of the reference's {len(wanted):,} rows" if missing else ""


def _multiset_difference(rows: Iterable[Row], expected: Sequence[Row], is_ordered: bool) -> str:
    """Compare as Spider's test suite does: repeats count, and the columns may come in any order."""
    found = list(islice(rows, len(expected) + 1))
    if len(found) != len(expected):
        return f"returns {'more' if len(found) > len(expected) else 'fewer'} rows than the reference"
    if found == expected:
        return ""
    if len(found[0]) != len(expected[0]):
        return f"returns {len(found[0])} columns, and the reference {len(expected[0])}"
    columns, wanted_columns = Counter(zip(*found, strict=True)), list(zip(*expected, strict=True))
    if columns == Counter(wanted_columns):
        return ""
    no_values: list[Row] = [()] * len(found)
    if not _columns_pair_up(columns, wanted_columns, no_values, no_values):
        return "returns other rows than the reference"
    return "returns the right rows in the wrong order" if is_ordered else ""


def _columns_pair_up(
    unused: Counter[Row], wanted_columns: Sequence[Row], rows: list[Row], wanted_rows: list[Row]
) -> bool:
    """Search for an order of the unused columns that completes `rows` to the wanted multiset of rows."""
    if not wanted_columns:
        return True
    wanted_rows = [(*row, value) for row, value in zip(wanted_rows, wanted_columns[0], strict=True)]
    wanted = Counter(wanted_rows)
    for column in unused:
        longer = [(*row, value) for row, value in zip(rows, column, strict=True)]
        if Counter(longer) == wanted and _columns_pair_up(
            unused - Counter([column]), wanted_columns[1:], longer, wanted_rows
        ):
            return True
    return False


def _all_rows(rows: Iterable[Row]) -> bytes:
    found = list(islice(rows, MAX_REFERENCE_ROWS + 1))
    packed = marshal.dumps(found)
    if len(found) > MAX_REFERENCE_ROWS or len(packed) > MAX_REFERENCE_BYTES:
        raise QueryError(f"returns over {MAX_REFERENCE_ROWS:,} rows or {MAX_REFERENCE_BYTES >> 20} MiB")
    return packed


# Serving the parent


def _run(request: dict[str, Any], channel: int) -> tuple[bytes | str, int]:
    """Return a query's packed rows, or their difference from the expected ones, and the steps it took."""
    steps = 0
    hang_up = select.poll()
    hang_up.register(channel, select.POLLHUP)

    def must_stop() -> bool:
        nonlocal steps
        steps += _STEPS_PER_CHECK
        return steps > request["max_steps"] or bool(hang_up.poll(0))

    try:
        connection = _connect(request["path"], request["version"])
        connection.set_progress_handler(must_stop, _STEPS_PER_CHECK)
        with closing(connection.execute(request["query"])) as rows:
            if rows.description is None:
                raise QueryError("is not a SELECT")
            if request["expected"] is None:
                return _all_rows(rows), steps
            expected = marshal.loads(request["expected"])
            if request["comparison"] == "set":
                return _set_difference(rows, expected), steps
            return _multiset_difference(rows, expected, request["comparison"] == "list"), steps
    except (MemoryError, RecursionError):
        raise QueryError("needs too much memory") from None
    # Python 3.10 raises Warning for two statements, and ValueError for a null character.
    except (sqlite3.Error, sqlite3.Warning, ValueError, OverflowError) as error:
        if steps > request["max_steps"]:
            raise QueryError(f"takes over {request['max_steps']:,} steps") from None
        raise QueryError(f"fails: {str(error)[:200]}") from None


def _serve(channel: int) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The timer below then ends the process.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    with open(channel, "rb") as requests, open(channel, "wb", closefd=False) as answers:
        while True:
            request = marshal.load(requests)
            memory = request["max_bytes"]
            if hard_limit != resource.RLIM_INFINITY:
                memory = min(memory, hard_limit)
            resource.setrlimit(resource.RLIMIT_AS, (memory, hard_limit))
            signal.setitimer(signal.ITIMER_PROF, request["max_cpu_seconds"])
            try:
                answer: Any = _run(request, channel)
            except QueryError as error:
                answer = str(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            _at_fixed_time.cache_clear()  # What one query left there must not use up the next one's memory.
            resource.setrlimit(resource.RLIMIT_AS, (hard_limit, hard_limit))
            marshal.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(int(sys.argv[1]))
