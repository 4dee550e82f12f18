"""Finding a run's log files and reading them a line at a time."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from gzip import BadGzipFile
from pathlib import Path
from typing import Any, NamedTuple

from rl_rewards.compose.log import LINE_START, check_log_version
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.data.encoding import open_text
from rl_rewards.errors import UsageError

_PROCESS = r"(\.rank\d+)?(\.\d+|\..+-\d+)?"  # what Log adds to a file's name
_DAMAGE = (BadGzipFile, zlib.error, UnicodeError)
_REMEMBERED_STEPS = 100_000  # a restart goes back less far than this


class Record(NamedTuple):
    reward: str
    time: float
    rank: int
    step: int | None
    repeat: int  # how often this process had already been at this step: above 0 after a restart
    sample: Sample
    score: Score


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


class LogReader:
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.cut_lines = 0

    def records(self) -> Iterator[Record]:
        for path in self.files:
            visits: Counter[int] = Counter()
            at_step: int | None = None
            for line_number, row in self._rows(path):
                try:
                    step = _step(row.get("step"))
                    if step is not None and step != at_step:
                        at_step = step
                        visits[step % _REMEMBERED_STEPS] += 1
                    repeat = 0 if step is None else visits[step % _REMEMBERED_STEPS] - 1
                    record = _record(row, step, repeat)
                except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
                    problem = f"it has no {error}" if isinstance(error, KeyError) else error
                    raise UsageError(
                        f"{path}, line {line_number}: this is not a line that Log wrote: {problem}"
                    ) from None
                yield record

    def _rows(self, path: Path) -> Iterator[tuple[int, Any]]:
        seen_a_row = False
        for line_number, line in enumerate(self._lines(path), 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not seen_a_row and not _starts_like_a_row(line):
                    raise _not_a_log(path) from None
                self.cut_lines += bool(line.strip())
                continue
            if not isinstance(row, dict) or "log_version" not in row:
                raise _not_a_log(f"{path}, line {line_number},")
            try:
                check_log_version(row)
            except UsageError as error:
                raise UsageError(f"{path}: {error}") from None
            seen_a_row = True
            yield line_number, row

    def _lines(self, path: Path) -> Iterator[str]:
        try:
            with open_text(path) as file:
                yield from file
        except EOFError:  # compressed while it was still being written
            self.cut_lines += 1
        except _DAMAGE as error:
            raise UsageError(f"{path} is damaged: {error}") from None


def _record(row: dict[str, Any], step: int | None, repeat: int) -> Record:
    sample = Sample(row["prompt"], row["completion"], row.get("reference"), row.get("group"))
    rank = int(row.get("rank") or 0)
    return Record(str(row["reward"]), float(row["time"]), rank, step, repeat, sample, Score.from_dict(row))


def _step(value: Any) -> int | None:
    """A data set's own column can be called `step` too, and hold anything."""
    return int(value) if isinstance(value, int | float) and abs(value) < 2**53 else None


def _starts_like_a_row(line: str) -> bool:
    # After a power cut, a file system can leave NULs in place of what was not yet on disk.
    return LINE_START.startswith(line.strip("\0 \t\r\n")[: len(LINE_START)])


def _written_beside(path: Path) -> Iterator[Path]:
    stem = Path(path.name.removesuffix(".gz")).stem
    name = re.compile(re.escape(stem) + _PROCESS + re.escape(path.name.removeprefix(stem)))
    return (file for file in path.parent.glob("*") if name.fullmatch(file.name))


def _is_log(path: Path) -> bool:
    try:
        with open_text(path) as file:
            return _starts_like_a_row(file.readline(len(LINE_START)))
    except (EOFError, *_DAMAGE):
        return True  # for the reader to say what is wrong with it


def _not_a_log(place: object) -> UsageError:
    return UsageError(f"{place} is not from a reward log. Wrap the reward in Log (`type: log`) to write one.")
