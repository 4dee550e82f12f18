"""A log's files, one a process: taking one to write, and finding them all."""

import itertools
import os
import re
import socket
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

from rl_rewards.data.encoding import DAMAGE, open_text
from rl_rewards.data.locks import try_lock
from rl_rewards.data.log import LINE_START, starts_like_a_line
from rl_rewards.errors import UsageError
from rl_rewards.runtime.process import PerProcess, ProcessLock
from rl_rewards.runtime.ranks import process_rank

_PROCESS = r"(\.rank\d+)?(\.\d+|\..+-\d+)?"  # what `_open_own_file` adds to a name
_BYTES_A_WRITE = 1 << 20


def _leave_to_parent(files: Iterable[FileIO]) -> None:
    """A forked child would keep them locked after its parent's end."""
    for file in files:
        file.close()


_writing = ProcessLock()  # two Logs in one process can share a file
_locked: PerProcess[weakref.WeakSet[FileIO]] = PerProcess(weakref.WeakSet, _leave_to_parent)


class LogFile:
    """Opened at the first write: a reward may start before the trainer has given out ranks.

    It has no buffer, whose lock would hang a forked child and whose leftovers would outlive a failed write.
    """

    def __init__(self, path: Path) -> None:
        path = path.expanduser()
        self.path = path / "rewards.jsonl" if path.is_dir() else path
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file: FileIO | None = None

    def append(self, lines: Iterable[bytes]) -> None:
        """Write all of them or none, so that a call which fails and is tried again is logged once."""
        with _writing:
            if self._file is None or self._file.closed:
                self._file = _open_own_file(self.path)
                _locked.value.add(self._file)
            size = self._file.seek(0, os.SEEK_END)
            try:
                _write(self._file, lines)
            except BaseException:
                with suppress(OSError):  # then the next write starts a new line
                    self._file.truncate(size)
                raise

    def close(self) -> None:
        with _writing:
            if self._file:
                self._file.close()


def _open_own_file(path: Path) -> FileIO:
    """The lock is on the log itself, and ends with the process, so nothing is left to clean up."""
    stem = f"{path.stem}.rank{rank}" if (rank := process_rank()) else path.stem
    for copy in itertools.count():
        name = path.with_name(f"{stem}.{copy}{path.suffix}" if copy else stem + path.suffix)
        with FileIO(name, "a+") as file:
            ours = (
                f for f in _locked.value if not f.closed and os.path.sameopenfile(f.fileno(), file.fileno())
            )
            descriptor = next(ours, file).fileno()
            try:
                if try_lock(descriptor):
                    return FileIO(os.dup(descriptor), "a+")  # the lock lasts until its last copy is closed
            except OSError:
                break
    # No locks on this file system, so take a name that nobody else can have.
    return FileIO(path.with_name(f"{stem}.{socket.gethostname()}-{os.getpid()}{path.suffix}"), "a+")


def _write(file: FileIO, lines: Iterable[bytes]) -> None:
    pending = bytearray(b"\n" if _ends_within_a_line(file) else b"")
    for line in lines:
        pending += line
        while len(pending) >= _BYTES_A_WRITE:
            del pending[: file.write(pending)]
    while pending:
        del pending[: file.write(pending)]


def _ends_within_a_line(file: FileIO) -> bool:
    """As when a crash cut the last one short."""
    if not file.seek(0, os.SEEK_END):
        return False
    file.seek(-1, os.SEEK_END)
    return file.read(1) != b"\n"


def find_logs(paths: Iterable[Path]) -> list[Path]:
    """Each path with the files that other processes wrote beside it. A folder gives the logs in it."""
    found: dict[Path, Path] = {}
    for path in paths:
        files = [path] if path.exists() and not path.is_dir() else []
        others = path.glob("*.jsonl*") if path.is_dir() else _written_beside(path)
        files += sorted(file for file in others if file.is_file() and _is_log(file))
        if not files:
            raise UsageError(f"there is no log {'in' if path.is_dir() else 'file'} {path}")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _written_beside(path: Path) -> Iterator[Path]:
    stem = Path(path.name.removesuffix(".gz")).stem
    name = re.compile(re.escape(stem) + _PROCESS + re.escape(path.name.removeprefix(stem)))
    return (file for file in path.parent.glob("*") if name.fullmatch(file.name))


def _is_log(path: Path) -> bool:
    try:
        with open_text(path) as file:
            return starts_like_a_line(file.readline(len(LINE_START)))
    except (EOFError, *DAMAGE):
        return True  # for the reader to say what is wrong with it
