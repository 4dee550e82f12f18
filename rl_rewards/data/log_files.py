"""A log's files. Each process writes one of its own."""

import itertools
import os
import re
import socket
import weakref
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from rl_rewards.data.encoding import DAMAGE, open_text
from rl_rewards.data.locks import try_lock
from rl_rewards.data.log import LINE_START, starts_like_a_line
from rl_rewards.errors import UsageError
from rl_rewards.runtime.process import PerProcess, ProcessLock
from rl_rewards.runtime.ranks import process_rank

# `_open_own_file` adds this to a file's stem: ".rank1", ".rank1.2" or ".myhost-4711".
_PROCESS_SUFFIX = r"(\.rank\d+)?(\.\d+|\..+-\d+)?"
_BYTES_PER_WRITE = 1 << 20


# Writing files.


class LogFile:
    """The file that this process logs to.

    It opens at the first write, because a reward may start before the trainer has given out ranks.
    It is unbuffered: a buffer's lock would hang a forked child, and its content would outlive a failed write.
    """

    def __init__(self, path: Path) -> None:
        path = path.expanduser()
        self.path = path / "rewards.jsonl" if path.is_dir() else path
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file: FileIO | None = None

    def append(self, lines: Iterable[bytes]) -> None:
        """Write all the lines or none, so that a call which fails and is tried again is logged once."""
        with _write_lock:
            if self._file is None or self._file.closed:
                self._file = _open_own_file(self.path)
                _open_files.value.add(self._file)
            size = self._file.seek(0, os.SEEK_END)
            try:
                _write_lines(self._file, size, lines)
            except BaseException:
                with suppress(OSError):  # If this fails too, the next write starts a new line.
                    self._file.truncate(size)
                raise

    def close(self) -> None:
        with _write_lock:
            if self._file:
                self._file.close()


def _open_own_file(path: Path) -> FileIO:
    """Open the first file, of `path` and its numbered variants, that no other process has locked.

    The lock is on the log itself and ends with the process, so nothing is left to clean up.
    """
    rank = process_rank()
    stem = f"{path.stem}.rank{rank}" if rank else path.stem
    for number in itertools.count():
        name = f"{stem}.{number}{path.suffix}" if number else f"{stem}{path.suffix}"
        with FileIO(path.with_name(name), "a+") as file:
            descriptor = file.fileno()
            # If another `Log` in this process has the file, only its descriptor can take the lock again.
            for other in _open_files.value:
                if not other.closed and os.path.sameopenfile(other.fileno(), file.fileno()):
                    descriptor = other.fileno()
                    break
            try:
                if try_lock(descriptor):
                    return FileIO(os.dup(descriptor), "a+")  # The lock lasts until every copy is closed.
            except OSError:
                break
    # This file system has no locks, so take a name that no other process can have.
    return FileIO(path.with_name(f"{stem}.{socket.gethostname()}-{os.getpid()}{path.suffix}"), "a+")


def _write_lines(file: FileIO, size: int, lines: Iterable[bytes]) -> None:
    """Append lines to a file of `size` bytes."""
    pending = bytearray()
    if size:
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":  # A crash has cut the last line short.
            pending += b"\n"
    for line in lines:
        pending += line
        while len(pending) >= _BYTES_PER_WRITE:
            written = file.write(pending)
            del pending[:written]
    while pending:
        written = file.write(pending)
        del pending[:written]


def _close_inherited_files(files: Iterable[FileIO]) -> None:
    """Close the parent's files in a forked child, which would keep them locked after the parent ends."""
    for file in files:
        file.close()


_write_lock = ProcessLock()  # Two `Log`s in one process can share a file.
_open_files: PerProcess[weakref.WeakSet[FileIO]] = PerProcess(weakref.WeakSet, _close_inherited_files)


# Finding files.


def find_logs(paths: Iterable[Path]) -> list[Path]:
    """Return each path with the files that other processes wrote beside it. A folder gives the logs in it."""
    found: dict[Path, Path] = {}
    for path in paths:
        if path.is_dir():
            files = sorted(filter(_is_log, path.glob("*.jsonl*")))
            if not files:
                raise UsageError(f"there is no log in {path}")
        else:
            files = [path] if path.exists() else []
            files += sorted(filter(_is_log, _files_of_all_processes(path)))
            if not files:
                raise UsageError(f"there is no log file {path}")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _files_of_all_processes(path: Path) -> list[Path]:
    stem = Path(path.name.removesuffix(".gz")).stem
    extension = path.name.removeprefix(stem)
    pattern = re.compile(re.escape(stem) + _PROCESS_SUFFIX + re.escape(extension))
    return [file for file in path.parent.glob("*") if pattern.fullmatch(file.name)]


def _is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with open_text(path) as file:
            return starts_like_a_line(file.readline(len(LINE_START)))
    except (EOFError, *DAMAGE):
        return True  # The reader will say what is wrong with the file.
