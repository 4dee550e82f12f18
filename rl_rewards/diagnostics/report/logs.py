"""A run's records, read a line at a time, with the steps that a restart repeated."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.data.encoding import DAMAGE, open_text
from rl_rewards.data.log import is_logged, read_sample, read_score, starts_like_a_line
from rl_rewards.errors import UsageError

_REMEMBERED_STEPS = 100_000  # a restart goes back less far than this


class Record(NamedTuple):
    reward: str
    time: float
    rank: int
    step: int | None
    repeat: int  # how often this process had already been at this step: above 0 after a restart
    sample: Sample
    score: Score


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
                if not seen_a_row and not starts_like_a_line(line):
                    raise _not_a_log(path) from None
                self.cut_lines += bool(line.strip())
                continue
            try:
                logged = isinstance(row, dict) and is_logged(row)
            except UsageError as error:
                raise UsageError(f"{path}: {error}") from None
            if not logged:
                raise _not_a_log(f"{path}, line {line_number},")
            seen_a_row = True
            yield line_number, row

    def _lines(self, path: Path) -> Iterator[str]:
        try:
            with open_text(path) as file:
                yield from file
        except EOFError:  # compressed while it was still being written
            self.cut_lines += 1
        except DAMAGE as error:
            raise UsageError(f"{path} is damaged: {error}") from None


def _record(row: dict[str, Any], step: int | None, repeat: int) -> Record:
    sample, rank = read_sample(row), int(row.get("rank") or 0)
    return Record(str(row["reward"]), float(row["time"]), rank, step, repeat, sample, read_score(row))


def _step(value: Any) -> int | None:
    """A data set's own column can be called `step` too, and hold anything."""
    return int(value) if isinstance(value, int | float) and abs(value) < 2**53 else None


def _not_a_log(place: object) -> UsageError:
    return UsageError(f"{place} is not from a reward log. Wrap the reward in Log (`type: log`) to write one.")
