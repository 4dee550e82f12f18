"""Opening a text file however it was saved, listing a folder's shards, and locking a file."""

import errno
import gzip
import io
import json
import re
import sys
import zlib
from pathlib import Path
from typing import IO, TextIO, cast

from rl_rewards.errors import UsageError, excerpt

# `filelock` is too slow to import at the start, and a child forked during a later import would hang.
if sys.platform != "win32":
    import fcntl

STANDARD_INPUT = "-"
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # `as_text` turns a bad byte into one of these surrogates.
DAMAGED_FILE_ERRORS = (gzip.BadGzipFile, zlib.error, UnicodeError)

_GZIP_MAGIC = b"\x1f\x8b"
_DATA_FILE = re.compile(r"[^._].*\.(jsonl?|ndjson|csv|tsv|parquet|arrow|feather)(\.\w+)?", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[0-9a-f]{16}|\d+")  # The Hugging Face Hub may add a hash to the number.


def open_text(path: Path) -> TextIO:
    return as_text(open_bytes(path))


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        if str(path) == STANDARD_INPUT:
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return open(path, "rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def as_text(file: io.BufferedReader, encoding: str | None = None) -> TextIO:
    """Decode a file, which may be gzipped, and keep its line ends.

    With no `encoding`, the first bytes choose between UTF-8, UTF-16 and UTF-32. Bytes that do not decode
    become lone surrogates, so that the reader can name their line.
    """
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
    try:
        return io.TextIOWrapper(cast(IO[bytes], stream), encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise UsageError(
            f"--encoding {encoding}: there is no such text encoding. Common ones are utf-8, utf-16, cp1252, "
            "gb18030 and shift_jis."
        ) from None


def check_decoded(text: str, place: str, file: TextIO) -> None:
    """Raise if text that was read from `file` holds a byte that did not decode."""
    if not text.isascii() and UNDECODED_BYTE.search(text):
        encoding = file.encoding.upper().removesuffix("-SIG")
        raise UsageError(
            f"{place}: this is not {encoding}. Save the file as UTF-8, or name its encoding with --encoding. "
            "Excel's plain CSV is cp1252 in Western Europe and the Americas."
        )


def find_shards(folder: Path) -> list[Path]:
    """Return a folder's data files in the order of their numbers. Their names may differ in nothing else."""
    entries = sorted(folder.iterdir())
    files = [path for path in entries if _DATA_FILE.fullmatch(path.name) and path.is_file()]
    if not files:
        inner = [str(path) for path in entries if path.is_dir() and not path.name.startswith(".")]
        hint = f" Its folders are: {excerpt(inner)}." if inner else ""
        raise UsageError(f"there is no log and no data file in {folder}.{hint}")
    kinds = list(dict.fromkeys(_SHARD_NUMBER.sub("*", path.name) for path in files))
    if len(kinds) > 1:
        raise UsageError(
            f"{folder} holds more than the shards of one split: {excerpt(kinds)}. "
            "Name one file, or put one split's shards in a folder of their own."
        )
    return sorted(files, key=lambda path: [int(digits) for digits in re.findall(r"\d+", path.name)])


def try_lock(descriptor: int, per_process: bool = False) -> bool:
    """Lock a file, or return False if another process has. Raise `OSError` if the file system has no locks.

    A `per_process` lock does not pass to a forked child, but ends when any descriptor of the file is closed.
    """
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows' locks would shut out readers")
    lock = fcntl.lockf if per_process else fcntl.flock
    try:
        lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
