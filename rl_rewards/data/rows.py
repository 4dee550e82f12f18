"""The rows of a file, in whichever format it turns out to be."""

import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from rl_rewards.data.encoding import DAMAGE, STANDARD_INPUT, as_text, open_bytes
from rl_rewards.data.json_rows import json_rows
from rl_rewards.data.row import Row
from rl_rewards.data.table_rows import table_rows
from rl_rewards.errors import UsageError, excerpt, require

_SPREADSHEET_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET_ROWS = 32  # at a time: each may hold a long reply, or pictures


def read_rows(path: Path | str, expected: Collection[str], encoding: str | None = None) -> Iterator[Row]:
    """Rows whose `data` is a dict, from JSON Lines, a JSON array, CSV, TSV or Parquet; "-" is standard input.

    A table's header is found by the `expected` column names, in lower case.
    """
    for row in read_values(path, expected, encoding):
        if not isinstance(row.data, dict):
            hint = " For RRHF's lists, use --format rrhf." if isinstance(row.data, list) else ""
            raise row.error(f"expected an object with named columns, not {excerpt(row.data, 80)}.{hint}")
        yield row


def read_values(
    path: Path | str, expected: Collection[str] = (), encoding: str | None = None
) -> Iterator[Row]:
    """As `read_rows`, but a JSON row may be any value."""
    path = Path(path)
    name = "standard input" if str(path) == STANDARD_INPUT else str(path)
    with open_bytes(path) as file:
        mark = file.peek(4)[:4]
        if mark in _SPREADSHEET_MARKS:
            raise UsageError(f"{name} is a workbook or an archive. Save it as CSV, JSON Lines or Parquet.")
        try:
            if mark == b"PAR1":
                yield from _parquet_rows(file, name)
            else:
                yield from _text_rows(as_text(file, encoding), name, expected)
        except (EOFError, *DAMAGE) as error:
            doubt = f", or is not in --encoding {encoding}" if encoding else ""
            raise UsageError(f"{name} is damaged{doubt}: {error}") from None


def _text_rows(text: TextIO, name: str, expected: Collection[str]) -> Iterator[Row]:
    head = text.read(1 << 16).removeprefix("\ufeff")
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if head.lstrip().startswith(("{", "[")) or suffix in (".json", ".jsonl", ".ndjson"):
        yield from json_rows(head, text, name)
    else:
        yield from table_rows(head, text, name, expected)


def _parquet_rows(file: io.BufferedReader, name: str) -> Iterator[Row]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        source = file if file.seekable() else io.BytesIO(file.read())
        table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
        records = (record for batch in batches for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            yield Row(f"{name}, row {number}", record)
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"{name} is not readable as Parquet: {error}") from None
