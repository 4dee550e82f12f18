"""Streaming the rows of a data file, or of a folder of them. The content decides the format."""

import csv
import io
import itertools
import json
import logging
import pickle
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rl_rewards.data.arrow import ARROW_MAGICS, PARQUET_MAGIC, file_records, is_saved_dataset, saved_records
from rl_rewards.data.cells import check_names_are_unique
from rl_rewards.data.files import (
    DAMAGED_FILE_ERRORS,
    STANDARD_INPUT,
    as_text,
    check_decoded,
    find_shards,
    open_bytes,
)
from rl_rewards.data.log import LINE_START
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import MAX_DEPTH

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 64_000_000
MAX_BYTES_HELD = 16_000_000  # This limits the rows that are read ahead, and those that are scored together.
MAX_HEADER_LINE = 20  # A table's header must be within this many lines of the top.

_CHUNK_CHARACTERS = 1 << 16
# Files in these formats are not read. The keys are patterns for their first bytes.
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or an archive. Save it as CSV, JSON Lines or Parquet",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Pipe it in through zstdcat, or use gzip",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2. Pipe it in through bzcat, or use gzip",
    rb"\xfd7zXZ": "compressed with xz. Pipe it in through xzcat, or use gzip",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Pipe it in through lz4cat, or use gzip",
    rb"7z\xbc\xaf|(?s:.{257})ustar[ \0]": "an archive. Unpack it first",
    rb"\x80[\x02-\x05]": "a pickle, which could run code. Save it as JSON Lines or Parquet",
    rb"SQLite format 3": "a SQLite database. Save its table as CSV, JSON Lines or Parquet",
    rb"\x93NUMPY": "a NumPy array. Save it as JSON Lines or Parquet",
    rb"\x89HDF": "an HDF5 file. Save it as JSON Lines or Parquet",
    rb"version https://git-lfs": "only a pointer of Git LFS. Get the file itself with git lfs pull",
}
_DELIMITERS = ",\t;|"
# A line such as ";;;" or Excel's "sep=;" holds no text.
_EMPTY_TABLE_LINE = re.compile(r'[\s,;|"]*(sep=.[\s"]*)?')
# Files that were joined with `cat` keep their byte-order marks and their DOS end-of-file marks.
_JSON_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_FIRST_IN_ARRAY = re.compile(r"\[\s*(\S)")
_decode_json = json.JSONDecoder().raw_decode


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


def read_rows(
    path: Path | str, expected: Collection[str], encoding: str | None = None, references: Collection[str] = ()
) -> Iterator[Row]:
    """Yield rows whose `data` is a dict. The path "-" is standard input.

    `expected` has column names in lower case. A table's header is the line with the most of them.
    `references` has the names, in lower case, of the columns that may hold a reference.
    """
    for row in read_values(path, expected, encoding, references):
        if not isinstance(row.data, dict):
            hint = " For RRHF's lists, use --format rrhf." if isinstance(row.data, list) else ""
            raise row.error(f"expected an object with named columns, not {excerpt(row.data, 80)}.{hint}")
        yield row


def read_values(
    path: Path | str,
    expected: Collection[str] = (),
    encoding: str | None = None,
    references: Collection[str] = (),
) -> Iterator[Row]:
    """Yield rows as `read_rows` does, but let a JSON row be any value."""
    path = Path(path)
    if not path.is_dir():
        yield from _file_values(path, expected, encoding, references)
    elif is_saved_dataset(path):
        yield from _numbered(saved_records(path, references), str(path))
    else:
        for shard in find_shards(path):
            yield from _file_values(shard, expected, encoding, references)


def _file_values(
    path: Path, expected: Collection[str], encoding: str | None, references: Collection[str]
) -> Iterator[Row]:
    name = "standard input" if str(path) == STANDARD_INPUT else str(path)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    with open_bytes(path) as file:
        magic = file.peek(512)
        for pattern, what in _OTHER_FORMATS.items():
            if re.match(pattern, magic):
                raise UsageError(f"{name} is {what}.")
        try:
            if magic.startswith((PARQUET_MAGIC, *ARROW_MAGICS)):
                yield from _numbered(file_records(file, name, references), name)
                return
            text = as_text(file, encoding)
            head = text.read(_CHUNK_CHARACTERS).removeprefix("\ufeff")
            if head.lstrip().startswith(("{", "[")) or suffix in (".json", ".jsonl", ".ndjson"):
                yield from JsonReader(head, text, name).rows()
            elif "\0" in head.partition("\n")[0]:
                raise UsageError(
                    f"{name} is in a binary format that is not read. Save it as JSON Lines, CSV, Parquet or "
                    "Arrow. If it is text, name its encoding with --encoding."
                )
            else:
                yield from _table_rows(head, text, name, expected)
        except (EOFError, *DAMAGED_FILE_ERRORS) as error:
            other_cause = f", or is not in --encoding {encoding}" if encoding else ""
            raise UsageError(f"{name} is damaged{other_cause}: {error}") from None


def _numbered(records: Iterator[Any], name: str) -> Iterator[Row]:
    return (Row(f"{name}, row {number}", record) for number, record in enumerate(records, 1))


# JSON.


class JsonReader:
    """Streams JSON Lines, a JSON array, or indented values that follow one another.

    `head` is the text that has already been read from `file`.
    """

    def __init__(self, head: str, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._buffer = head
        self._position = 0
        self._line_number = 1
        self._follows_log_line = False

    def rows(self) -> Iterator[Row]:
        in_array = False
        while character := self._skip_separators():
            if in_array and character == "]":
                in_array = False
                self._move_to(self._position + 1)
            elif not in_array and character == "[" and self._opens_array_of_rows():
                in_array = True
                self._move_to(self._position + 1)
            else:
                row = self._read_row()
                if row is not None:
                    yield row
        if in_array:
            raise UsageError(f"{self._place}: the file ends before its closing ]. Was it cut short?")

    @property
    def _place(self) -> str:
        return f"{self._name}, line {self._line_number}"

    def _skip_separators(self) -> str:
        """Move to the next value or bracket, and return its first character. Return "" at the end."""
        while True:
            separators = _JSON_SEPARATORS.match(self._buffer, self._position)
            assert separators  # The pattern also matches an empty text.
            self._move_to(separators.end())
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._read_more():
                return ""

    def _opens_array_of_rows(self) -> bool:
        """Tell whether the next [ opens an array of rows, rather than one row that is a list."""
        while True:
            first = _FIRST_IN_ARRAY.match(self._buffer, self._position)
            if first:
                return first[1] in "[]{"
            if not self._read_more():
                return False

    def _read_row(self) -> Row | None:
        """Return the next value, or None after skipping a log's line that a crash cut short."""
        place = self._place
        while True:
            try:
                value, end = _decode_json(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                # No token spans lines, so more text can only mend an error in the buffer's last line.
                is_in_last_line = self._buffer.find("\n", error.pos) < 0
                if is_in_last_line and self._read_more():
                    continue
                self._skip_log_line_or_raise(error)
                return None
            except RecursionError:
                raise UsageError(f"{place}: nested more than {MAX_DEPTH} levels deep") from None
            except ValueError:
                raise UsageError(f"{place}: a number is too long. Put it in quotes.") from None

        source = self._buffer[self._position : end]
        check_decoded(source, place, self._file)
        # Counting the brackets rules out most rows, and is quicker than walking the value.
        if source.count("[") + source.count("{") > MAX_DEPTH and _is_too_deep(value):
            raise UsageError(f"{place}: nested more than {MAX_DEPTH} levels deep")
        self._follows_log_line = source.startswith(LINE_START)
        self._move_to(end)
        return Row(place, value)

    def _skip_log_line_or_raise(self, error: json.JSONDecodeError) -> None:
        """Handle invalid JSON. Only a log may have a broken line, because a crash can cut one short."""
        line = self._buffer[self._position :].partition("\n")[0]
        next_row = line.find(LINE_START, 1)
        if next_row > 0:  # `cat` has put another log right behind the cut.
            line = line[:next_row]
        is_cut_in_first_key = self._follows_log_line and LINE_START.startswith(line)
        if not (line.startswith(LINE_START) or is_cut_in_first_key):
            check_decoded(line, self._place, self._file)
            raise UsageError(f"{self._place}: not valid JSON: {self._describe(error)}") from None
        logger.warning("%s: leaving out a log line that was cut short or damaged.", self._place)
        self._move_to(self._position + len(line))

    def _describe(self, error: json.JSONDecodeError) -> str:
        """Word the parser's error with its place in the file. The parser knows only the buffer."""
        lines_below = self._buffer.count("\n", self._position, error.pos)
        if lines_below:
            where = f"line {self._line_number + lines_below}, column {error.colno}"
        else:
            where = f"character {error.pos - self._position + 1}"
        message = f"{error.msg.removesuffix(' at')} at {where}"
        found = self._buffer[error.pos : error.pos + 30].partition("\n")[0].rstrip("\r")
        return f"{message}: {excerpt(found)}" if found else message

    def _move_to(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Add text to the buffer, and drop what has been parsed. Return False at the end of the file."""
        unparsed = len(self._buffer) - self._position
        if unparsed > MAX_ROW_CHARACTERS:
            raise UsageError(f"{self._place}: the row is broken, or over {MAX_ROW_CHARACTERS:,} characters")
        # A long row is parsed anew after each read. Doubling the buffer keeps the total time linear.
        size = min(unparsed, MAX_ROW_CHARACTERS + 1 - unparsed)
        more = self._file.read(max(size, _CHUNK_CHARACTERS))
        if not more:
            return False
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return True


def _is_too_deep(value: Any) -> bool:
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in containers:
            entries = container.values() if isinstance(container, dict) else container
            next_level += [entry for entry in entries if isinstance(entry, dict | list)]
        if not next_level:
            return False
        containers = next_level
    return True


# CSV and TSV, as spreadsheets save them.


def _table_rows(head: str, file: TextIO, name: str, expected: Collection[str]) -> Iterator[Row]:
    """Yield the rows of a table. `head` is the text that has already been read from `file`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    first_lines = list(io.StringIO(head + file.readline(), newline=""))
    header_index, delimiter = _find_header(first_lines[:MAX_HEADER_LINE], expected)
    records = _table_records(first_lines[header_index:], file, delimiter, name, header_index)
    place, cells = next(records, (name, []))
    header = [cell.strip() for cell in cells]
    check_names_are_unique(header, place)
    _check_title(first_lines[:header_index], header, delimiter, name)
    # A row may leave out the cells of unnamed columns at the end.
    width = max((number for number, column in enumerate(header, 1) if column), default=0)

    for place, cells in records:
        if cells == header:
            continue  # Two files were joined end to end.
        if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(
                f"{place}: {len(cells)} cells under {width} headings. "
                f"Put double quotes round a cell that holds {delimiter!r} or a line break."
            )
        data = {}
        for number, (column, cell) in enumerate(zip(header, cells, strict=False), 1):
            if column:
                data[column] = cell
            elif cell:
                data[f"column {number}"] = cell
        yield Row(place, data, delimiter)


def _find_header(lines: list[str], expected: Collection[str]) -> tuple[int, str]:
    """Return the index of the header's line, and the delimiter.

    The header is the first line with the most expected names or, failing that, the first with several cells.
    """
    best, most_names = None, 0
    for index, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = {cell.strip(' "\r\n').lower() for cell in line.split(delimiter)} - {""}
            names = len(cells.intersection(expected))
            if names > most_names or (best is None and len(cells) > 1):
                best, most_names = (index, delimiter), names
    return best or (0, ",")


def _check_title(lines: list[str], header: list[str], delimiter: str, name: str) -> None:
    """Raise if the lines above the header could be rows, which would otherwise be dropped as a title."""
    header_line = len(lines) + 1
    column_count = sum(1 for column in header if column)
    reader = csv.reader(lines, delimiter=delimiter)
    for cells in reader:
        filled_count = sum(1 for cell in cells if cell.strip())
        if filled_count > 1 and filled_count >= column_count:
            raise UsageError(
                f"{name}, line {reader.line_num}: this looks like a row, but the header seems to be line "
                f"{header_line}: {excerpt(header, 80)}. Put the header on the first line. If it is there "
                "already, name its columns with --prompt-column and --completion-column."
            )
    if not all(map(_EMPTY_TABLE_LINE.fullmatch, lines)):
        logger.warning("Taking line %d as the header, and the text above it as a title.", header_line)


def _table_records(
    first_lines: list[str], file: TextIO, delimiter: str, name: str, lines_skipped: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each record that is not blank."""
    lines = (line.replace("\r\n", "\n").lstrip("\ufeff") for line in itertools.chain(first_lines, file))
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        place = f"{name}, line {lines_skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(
                f'{place}: {error}. A cell that starts with " ends with one, and doubles any inside it.'
            ) from None
        text = "".join(cells)
        check_decoded(text, place, file)
        if text.strip():
            yield place, cells
