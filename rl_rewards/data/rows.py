"""Streaming the rows of a JSON, CSV, TSV or Parquet file. The content decides the format."""

import csv
import io
import itertools
import json
import logging
import pickle
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TextIO

from rl_rewards.data.files import DAMAGED_FILE_ERRORS, STANDARD_INPUT, as_text, check_decoded, open_bytes
from rl_rewards.data.log import LINE_START
from rl_rewards.errors import UsageError, excerpt, require
from rl_rewards.plain import MAX_DEPTH

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 64_000_000
MAX_BYTES_HELD = 16_000_000  # This limits the rows that are read ahead, and those that are scored together.
MAX_HEADER_LINE = 20  # A table's header must be within this many lines of the top.

_CHUNK_CHARACTERS = 1 << 16
_PARQUET_BATCH_ROWS = 32  # This is small, because each row may hold a long reply or pictures.
_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # These start .xlsx (any zip archive) and .xls.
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

    `expected` has column names in lower case. A table's header is the first line with one of them.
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
    name = "standard input" if str(path) == STANDARD_INPUT else str(path)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    with open_bytes(path) as file:
        magic = file.peek(4)[:4]
        if magic in _WORKBOOK_MAGICS:
            raise UsageError(f"{name} is a workbook or an archive. Save it as CSV, JSON Lines or Parquet.")
        try:
            if magic == _PARQUET_MAGIC:
                yield from _parquet_rows(file, name, references)
                return
            text = as_text(file, encoding)
            head = text.read(_CHUNK_CHARACTERS).removeprefix("\ufeff")
            if head.lstrip().startswith(("{", "[")) or suffix in (".json", ".jsonl", ".ndjson"):
                yield from JsonReader(head, text, name).rows()
            else:
                yield from _table_rows(head, text, name, expected)
        except (EOFError, *DAMAGED_FILE_ERRORS) as error:
            other_cause = f", or is not in --encoding {encoding}" if encoding else ""
            raise UsageError(f"{name} is damaged{other_cause}: {error}") from None


def _check_names_are_unique(names: list[str], place: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UsageError(f"{place}: two columns are named '{name}'. Rename one.")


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
    _check_names_are_unique(header, place)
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

    The header is the first line with an expected name or, failing that, the first with several cells.
    """
    fallback = None
    for index, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = [cell.strip(' "\r\n').lower() for cell in line.split(delimiter)]
            if any(cell in expected for cell in cells):
                return index, delimiter
            filled = [cell for cell in cells if cell]
            if fallback is None and len(filled) > 1:
                fallback = index, delimiter
    return fallback or (0, ",")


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


# Parquet.


def _parquet_rows(file: io.BufferedReader, name: str, references: Collection[str]) -> Iterator[Row]:
    arrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    try:
        source = file if file.seekable() else io.BytesIO(file.read())
        table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        columns = table.schema_arrow.names
        _check_names_are_unique(columns, name)
        reference_indexes = [n for n, column in enumerate(columns) if column.strip().lower() in references]
        number = 0
        for batch in table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
            arrays = batch.columns
            for index in reference_indexes:
                arrays[index] = _widen_float32(arrays[index], arrow)
            for record in arrow.RecordBatch.from_arrays(arrays, names=columns).to_pylist():
                number += 1
                yield Row(f"{name}, row {number}", record)
    except (arrow.ArrowException, OSError, OverflowError) as error:  # A date can be too late for Python.
        raise UsageError(f"{name} is not readable as Parquet: {error}") from None


def _widen_float32(values: Any, arrow: ModuleType) -> Any:
    """Convert an array's 32-bit floats by way of text. Directly, 0.1 would become 0.10000000149011612."""

    def replace_float32(data_type: Any, replacement: Any) -> Any:
        if arrow.types.is_float32(data_type):
            return replacement
        if arrow.types.is_list(data_type) or arrow.types.is_large_list(data_type):
            make_list = arrow.list_ if arrow.types.is_list(data_type) else arrow.large_list
            return make_list(replace_float32(data_type.value_type, replacement))
        if arrow.types.is_struct(data_type):
            return arrow.struct(
                [field.with_type(replace_float32(field.type, replacement)) for field in data_type]
            )
        return data_type

    text_type = replace_float32(values.type, arrow.string())
    if text_type == values.type:
        return values
    return values.cast(text_type).cast(replace_float32(values.type, arrow.float64()))
