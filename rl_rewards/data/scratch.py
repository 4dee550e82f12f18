"""A temporary database, which keeps a command's memory from growing with its input."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rl_rewards.errors import FatalError


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    try:
        # Given no name, SQLite uses a temporary file, and sorts on disk whatever outgrows its cache.
        with closing(sqlite3.connect("")) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise FatalError(f"cannot use a temporary file: {error}. Point TMPDIR at a disk with room.") from None
