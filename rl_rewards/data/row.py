"""One record of an input file."""

import pickle
from dataclasses import dataclass
from typing import Any, TextIO

from rl_rewards.data.encoding import UNDECODED, wrong_encoding
from rl_rewards.errors import UsageError

MAX_ROW_CHARACTERS = 64_000_000
MAX_BYTES_HELD = 16_000_000  # by the rows that are read ahead, or scored together


@dataclass(frozen=True)
class Row:
    place: str  # the file and line, for messages
    data: Any
    delimiter: str | None = None  # set when it comes from a table, where every value is text

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        return len(pickle.dumps(self.data))

    def error(self, problem: object) -> UsageError:
        return UsageError(f"{self.place}: {problem}")


def refuse_undecoded(text: str, place: str, file: TextIO) -> None:
    if not text.isascii() and UNDECODED.search(text):
        raise wrong_encoding(place, file)
