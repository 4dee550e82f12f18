"""Opening a text file however it was saved."""

import gzip
import io
import json
import re
import sys
import zlib
from pathlib import Path
from typing import IO, TextIO, cast

from rl_rewards.errors import UsageError

STANDARD_INPUT = "-"
UNDECODED = re.compile("[\udc80-\udcff]")
DAMAGE = (gzip.BadGzipFile, zlib.error, UnicodeError)  # what reading a broken file raises


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        if str(path) == STANDARD_INPUT:
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return open(path, "rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def as_text(file: io.BufferedReader, encoding: str | None = None) -> TextIO:
    """In `encoding`, or else UTF-8, -16 or -32 by its first bytes; gzipped or not. Line ends are kept.

    Bytes that do not decode become lone surrogates, so that the reader can name their line.
    """
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
    try:
        return io.TextIOWrapper(cast(IO[bytes], stream), encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise UsageError(
            f"--encoding {encoding}: there is no such text encoding. Common ones are utf-8, utf-16, cp1252, "
            "gb18030 and shift_jis."
        ) from None


def wrong_encoding(place: str, file: TextIO) -> UsageError:
    return UsageError(
        f"{place}: this is not {file.encoding.upper().removesuffix('-SIG')}. Save the file as UTF-8, or name "
        "its encoding with --encoding. Excel's plain CSV is cp1252 in Western Europe and the Americas."
    )


def open_text(path: Path) -> TextIO:
    return as_text(open_bytes(path))
