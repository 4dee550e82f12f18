"""One record of an input file."""

import re
from dataclasses import dataclass
from typing import Any

from rl_rewards.core.errors import UsageError

MAX_ROW_CHARACTERS = 64_000_000

_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    place: str  # the file and line, for messages
    data: Any
    delimiter: str | None = None  # set when it comes from a table, where every value is text

    def error(self, problem: object) -> UsageError:
        return UsageError(f"{self.place}: {problem}")


def refuse_undecoded(text: str, place: str) -> None:
    if not text.isascii() and _UNDECODED.search(text):
        raise UsageError(f"{place}: this is not UTF-8. Save the file as UTF-8.")
