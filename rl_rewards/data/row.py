"""One record of an input file."""

import pickle
from typing import Any, NamedTuple

from rl_rewards.errors import UsageError

MAX_BYTES_HELD = 16_000_000  # This limits the rows that are read ahead, and those that are scored together.


class Row(NamedTuple):
    """One record of an input file."""

    place: str  # Error messages start with this, as in "data.jsonl, line 7".
    data: Any
    delimiter: str | None = None  # It is set for a row of a table, in which every value is text.

    @property
    def size(self) -> int:
        """The approximate size of the data, in bytes."""
        return len(pickle.dumps(self.data))

    def error(self, problem: object) -> UsageError:
        return UsageError(f"{self.place}: {problem}")
