"""Streaming JSON Lines, a JSON array, or indented values one after another."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, TextIO

from rl_rewards.data.log import LINE_START
from rl_rewards.data.row import MAX_ROW_CHARACTERS, Row, refuse_undecoded
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import MAX_DEPTH

logger = logging.getLogger(__name__)

_CHUNK = 1 << 16
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # files joined with `cat` keep their byte-order marks
_FIRST_INSIDE = re.compile(r"\[\s*(\S)")
_decode = json.JSONDecoder().raw_decode


def json_rows(head: str, file: TextIO, name: str) -> Iterator[Row]:
    """`head` is what has already been read from `file`."""
    cursor = _Cursor(head, file, name)
    in_array = False
    while first := cursor.skip_gap():
        if first == "]" if in_array else first == "[" and cursor.at_array_of_rows():
            in_array = not in_array
            cursor.move_to(cursor.at + 1)
        elif row := cursor.read_row():
            yield row
    if in_array:
        raise UsageError(f"{cursor.place}: the file ends before its closing ]. Was it cut short?")


class _Cursor:
    def __init__(self, text: str, file: TextIO, name: str) -> None:
        self.text, self.at = text, 0
        self._file, self._name, self._line = file, name, 1
        self._in_log = False

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def move_to(self, position: int) -> None:
        self._line += self.text.count("\n", self.at, position)
        self.at = position

    def skip_gap(self) -> str:
        """Move to the next character that matters and return it, or "" at the end."""
        while True:
            gap = _GAP.match(self.text, self.at)
            self.move_to(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def at_array_of_rows(self) -> bool:
        """Whether this [ opens the whole file's array, and not a row that is a list."""
        while not (inside := _FIRST_INSIDE.match(self.text, self.at)):
            if not self._read_more():
                return False
        return inside[1] in "[]{"

    def read_row(self) -> Row | None:
        """The next value, or None for a log's line that a crash cut short."""
        while True:
            try:
                value, end = _decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before the last line read is not for want of text.
                if self.text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                self._skip_cut_log_line(error)
                return None
            except RecursionError:
                raise UsageError(f"{self.place}: nested more than {MAX_DEPTH} levels deep") from None
            except ValueError:
                raise UsageError(f"{self.place}: a number is too long. Put it in quotes.") from None
        row, source = Row(self.place, value), self.text[self.at : end]
        refuse_undecoded(source, row.place, self._file)
        if (
            not isinstance(value, str)
            and source.count("[") + source.count("{") > MAX_DEPTH
            and _too_deep(value)
        ):
            raise row.error(f"nested more than {MAX_DEPTH} levels deep")
        self._in_log = source.startswith(LINE_START)
        self.move_to(end)
        return row

    def _skip_cut_log_line(self, error: json.JSONDecodeError) -> None:
        line = self.text[self.at :].partition("\n")[0]
        if (next_row := line.find(LINE_START, 1)) > 0:  # `cat` put the next file right behind it
            line = line[:next_row]
        if not (line.startswith(LINE_START) or (self._in_log and LINE_START.startswith(line))):
            refuse_undecoded(line, self.place, self._file)
            raise UsageError(f"{self.place}: not valid JSON: {self._describe(error)}") from None
        logger.warning("%s: leaving out a log line that was cut short or damaged.", self.place)
        self.move_to(self.at + len(line))

    def _describe(self, error: json.JSONDecodeError) -> str:
        where = f"character {error.pos - self.at + 1}"
        if down := self.text.count("\n", self.at, error.pos):
            where = f"line {self._line + down}, column {error.colno}"
        found = self.text[error.pos : error.pos + 30].partition("\n")[0].rstrip("\r")
        return f"{error.msg.removesuffix(' at')} at {where}" + (f": {excerpt(found)}" if found else "")

    def _read_more(self) -> bool:
        pending = len(self.text) - self.at
        if pending > MAX_ROW_CHARACTERS:
            raise UsageError(f"{self.place}: the row is broken, or over {MAX_ROW_CHARACTERS:,} characters")
        more = self._file.read(max(_CHUNK, min(pending, MAX_ROW_CHARACTERS + 1 - pending)))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True
