"""Streaming CSV and TSV as spreadsheets save them."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from typing import TextIO

from rl_rewards.data.row import MAX_ROW_CHARACTERS, Row, refuse_undecoded
from rl_rewards.errors import UsageError

logger = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 20


def table_rows(head: str, file: TextIO, name: str, expected: Collection[str]) -> Iterator[Row]:
    """`head` is what has already been read from `file`. The header is the line with `expected` names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    first_lines = list(io.StringIO(head + file.readline(), newline=""))
    skipped, delimiter = _find_header(first_lines[:_MAX_TITLE_LINES], expected)
    records = _records(first_lines[skipped:], file, delimiter, name, skipped)
    place, cells = next(records, (name, []))
    header = [cell.strip() for cell in cells]
    for column in header:
        if column and header.count(column) > 1:
            raise UsageError(f"{place}: two columns are named '{column}'. Rename one.")
    width = max((number for number, column in enumerate(header, 1) if column), default=0)
    for place, cells in records:
        if cells == header:  # two files joined end to end
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(
                f"{place}: {len(cells)} cells under {width} headings. "
                f"Put double quotes round a cell that holds {delimiter!r} or a line break."
            )
        named = enumerate(zip(header, cells, strict=False), 1)
        yield Row(place, {key or f"column {n}": cell for n, (key, cell) in named if key or cell}, delimiter)


def _find_header(lines: list[str], expected: Collection[str]) -> tuple[int, str]:
    """The header's position and the delimiter. Titles and Excel's `sep=;` may stand above it."""
    splits = [
        (position, delimiter, [cell.strip(' "\r\n').lower() for cell in line.split(delimiter)])
        for position, line in enumerate(lines)
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    known = (split for split in splits if any(cell in expected for cell in split[2]))
    wide = (split for split in splits if sum(map(bool, split[2])) > 1)
    position, delimiter, _ = next(itertools.chain(known, wide), (0, ",", []))
    if any(not re.fullmatch(r'[\s,;|"]*(sep=.[\s"]*)?', line) for line in lines[:position]):
        logger.warning("Taking line %d as the header, and the text above it as a title.", position + 1)
    return position, delimiter


def _records(
    first_lines: list[str], file: TextIO, delimiter: str, name: str, skipped: int
) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the place where it starts."""
    lines = (line.replace("\r\n", "\n").lstrip("\ufeff") for line in itertools.chain(first_lines, file))
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        place = f"{name}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(
                f'{place}: {error}. A cell that starts with " ends with one, and doubles any inside it.'
            ) from None
        text = "".join(cells)
        refuse_undecoded(text, place, file)
        if text.strip():
            yield place, cells
