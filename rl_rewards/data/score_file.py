"""Writing scored rows, one a line, so that a killed run can go on where it stopped."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from rl_rewards.core.score import Score
from rl_rewards.data.log import is_logged, score_fields
from rl_rewards.data.samples import Item
from rl_rewards.errors import UsageError
from rl_rewards.plain import json_line

_PLURALS = {"score": "scores", "status": "statuses", "reason": "reasons", "parts": "parts"}


class ScoreFile:
    """JSON Lines: each input row, with its results added."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.rows = 0

    def write(self, item: Item, scores: Sequence[Score]) -> None:
        self.file.write(self._lead() + json_line(self._columns(item) | self._results(item, scores)))
        self.rows += 1

    def finish(self) -> None:
        self.file.flush()

    def resume(self, items: Iterator[Item]) -> Iterator[tuple[Item, list[Score]]]:
        """Take from `items` those that the file already holds, and drop a last line that was cut short."""
        self.file.seek(0)
        end = read = 0
        for number, line in enumerate(self.file, 1):
            read += len(line)
            line = line.removeprefix(codecs.BOM_UTF8)  # an editor may add that, and blank lines
            if line.isspace():
                continue
            if self._is_end(line):
                break
            item = next(items, None)
            try:
                if not item or not line.startswith(self._start(item)):
                    raise ValueError
                scores = self._scores(item, json.loads(line.removeprefix(self._lead())))
            except (ValueError, KeyError, TypeError):
                raise UsageError(
                    f"cannot resume: line {number} of {self.file.name} is not the scored form of "
                    f"{item.row.place if item else 'any input row'}. Use the same input, or another output."
                ) from None
            end = read
            self.rows += 1
            yield item, scores
        self.file.seek(end)
        self.file.truncate()

    def _start(self, item: Item) -> bytes:
        """Its line up to the first result, so that every column is compared whole."""
        first = {"scores" if item.many else "score": None}
        return self._lead() + json_line(self._columns(item) | first).removesuffix(b"null}\n")

    def _lead(self) -> bytes:
        return b""

    def _is_end(self, line: bytes) -> bool:
        return not line.endswith(b"\n")

    def _columns(self, item: Item) -> dict[str, Any]:
        """The input's columns. One that a result would overwrite gets the prefix `input_`."""
        data: dict[str, Any] = item.row.data
        results = [*(_PLURALS.values() if item.many else _PLURALS)]
        if is_logged(data):  # the output is a log too, and the old raw score must not pass for the new
            results.append("raw_score")
        if data.keys().isdisjoint(results):
            return data
        prefix = "input_"
        while any(prefix + key in data for key in results):
            prefix += "input_"
        return {prefix + key if key in results else key: value for key, value in data.items()}

    def _results(self, item: Item, scores: Sequence[Score]) -> dict[str, Any]:
        if not item.many:
            return score_fields(scores[0]) if is_logged(item.row.data) else scores[0].to_dict()
        results = [score.to_dict() for score in scores]
        return {many: [r[one] for r in results] for one, many in _PLURALS.items()}

    def _scores(self, item: Item, written: dict[str, Any]) -> list[Score]:
        if not item.many:
            return [Score.from_dict(written)]
        rows = zip(*(written[many] for many in _PLURALS.values()), strict=True)
        return [Score.from_dict(dict(zip(_PLURALS, row, strict=True))) for row in rows]


class RrhfFile(ScoreFile):
    """One JSON array of {"prompt", "response", "scores"}, laid out as an element a line."""

    def finish(self) -> None:
        self.file.write(b"]\n" if self.rows else b"[]\n")
        super().finish()

    def _lead(self) -> bytes:
        return b"," if self.rows else b"["

    def _is_end(self, line: bytes) -> bool:
        return line in (b"]\n", b"[]\n") or super()._is_end(line)

    def _results(self, item: Item, scores: Sequence[Score]) -> dict[str, Any]:
        results: dict[str, Any] = {"scores": [score.value for score in scores]}
        if any(score.status in ("masked", "skipped") for score in scores):  # a bare null is a failure
            results["statuses"] = [score.status for score in scores]
        return results

    def _scores(self, item: Item, written: dict[str, Any]) -> list[Score]:
        values = written["scores"]
        statuses = written.get("statuses") or ["failed" if value is None else "ok" for value in values]
        return [
            Score(value, status, "null in the resumed output" if value is None else "")
            for value, status in zip(values, statuses, strict=True)
        ]
