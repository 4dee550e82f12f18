"""A run's records, read a line at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.data.encoding import DAMAGE, open_text
from rl_rewards.data.log import is_logged, read_sample, starts_like_a_line
from rl_rewards.diagnostics.runs import Record, RecordReader, refusing_malformed_line
from rl_rewards.errors import UsageError


class LogReader:
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.cut_lines = 0

    def records(self) -> Iterator[tuple[Sample, Record]]:
        for path in self.files:
            reader = RecordReader()
            for line_number, row in self._rows(path):
                with refusing_malformed_line(f"{path}, line {line_number}"):
                    found = read_sample(row), reader.read(row)
                yield found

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


def _not_a_log(place: object) -> UsageError:
    return UsageError(f"{place} is not from a reward log. Wrap the reward in Log (`type: log`) to write one.")
