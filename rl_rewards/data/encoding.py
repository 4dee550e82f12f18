"""Opening a text file however it was saved."""

import codecs
import gzip
import io
import re
import sys
from pathlib import Path
from typing import IO, TextIO, cast

from rl_rewards.errors import UsageError

STANDARD_INPUT = "-"
UNDECODED = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "this is not UTF-8. Save the file as UTF-8."

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        if str(path) == STANDARD_INPUT:
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return open(path, "rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def as_text(file: io.BufferedReader) -> TextIO:
    """UTF-8, or UTF-16 or -32 by its first bytes, gzipped or not. Line ends are kept as they are.

    Bytes that are not UTF-8 become lone surrogates, so that the reader can name their line.
    """
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    start = stream.peek(4)[:4]
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in start[:2]:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    return io.TextIOWrapper(cast(IO[bytes], stream), encoding, errors="surrogateescape", newline="")


def open_text(path: Path) -> TextIO:
    return as_text(open_bytes(path))
