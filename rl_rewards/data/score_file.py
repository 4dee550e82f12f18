"""Writing scored rows, one on each line, so that a killed run can resume."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from rl_rewards.core.score import Score
from rl_rewards.data.log import is_logged, score_fields
from rl_rewards.data.samples import Item
from rl_rewards.errors import UsageError
from rl_rewards.plain import json_line

# A row with one completion gains the keys on the left, and a row with a list gains those on the right.
_RESULT_KEYS = {"score": "scores", "status": "statuses", "reason": "reasons", "parts": "parts"}


class ScoreFile:
    """Writes each input row as a line of JSON, with its results added."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.row_count = 0

    def write(self, item: Item, scores: Sequence[Score]) -> None:
        row = _input_columns(item) | self._encode_scores(item, scores)
        self.file.write(self._line_prefix() + json_line(row))
        self.row_count += 1

    def finish(self) -> None:
        self.file.flush()

    def resume(self, items: Iterator[Item]) -> Iterator[tuple[Item, list[Score]]]:
        """Consume the items that the file already holds, and yield each with its stored scores.

        The file is then truncated after its last whole row.
        """
        self.file.seek(0)
        bytes_read = 0
        bytes_kept = 0
        for number, line in enumerate(self.file, 1):
            bytes_read += len(line)
            line = line.removeprefix(codecs.BOM_UTF8)  # An editor may add this mark, and blank lines.
            if line.isspace():
                continue
            if self._is_past_last_row(line):
                break
            item = next(items, None)
            scores = self._stored_scores(item, line) if item else None
            if item is None or scores is None:
                raise UsageError(
                    f"cannot resume: line {number} of {self.file.name} is not the scored form of "
                    f"{item.row.place if item else 'any input row'}. Use the same input, or another output."
                )
            bytes_kept = bytes_read
            self.row_count += 1
            yield item, scores
        self.file.seek(bytes_kept)
        self.file.truncate()

    def _stored_scores(self, item: Item, line: bytes) -> list[Score] | None:
        """Return the scores in a line, or None if the line is not this item's."""
        prefix = self._line_prefix()
        first_result = "scores" if item.is_list else "score"
        try:
            # The comparison includes the first result's key, so that {"id": 42 does not match {"id": 420.
            start = json_line(_input_columns(item) | {first_result: None}).removesuffix(b"null}\n")
            if not line.startswith(prefix + start):
                return None
            return self._decode_scores(item, json.loads(line.removeprefix(prefix)))
        except (ValueError, KeyError, TypeError):
            return None

    # A subclass overrides the methods below to write another layout.

    def _line_prefix(self) -> bytes:
        return b""

    def _is_past_last_row(self, line: bytes) -> bool:
        return not line.endswith(b"\n")  # The run was killed while it wrote this line.

    def _encode_scores(self, item: Item, scores: Sequence[Score]) -> dict[str, Any]:
        if item.is_list:
            results = [score.to_dict() for score in scores]
            return {plural: [result[key] for result in results] for key, plural in _RESULT_KEYS.items()}
        if is_logged(item.row.data):
            return score_fields(scores[0])
        return scores[0].to_dict()

    def _decode_scores(self, item: Item, row: dict[str, Any]) -> list[Score]:
        if not item.is_list:
            return [Score.from_dict(row)]
        lists = [row[plural] for plural in _RESULT_KEYS.values()]
        results = [dict(zip(_RESULT_KEYS, values, strict=True)) for values in zip(*lists, strict=True)]
        return [Score.from_dict(result) for result in results]


def _input_columns(item: Item) -> dict[str, Any]:
    """Return the row's own columns. One that a result would overwrite gets the prefix `input_`."""
    data: dict[str, Any] = item.row.data
    result_keys = list(_RESULT_KEYS.values() if item.is_list else _RESULT_KEYS)
    if is_logged(data):  # The output is a log too, and the old raw score must not pass for the new one.
        result_keys.append("raw_score")
    if data.keys().isdisjoint(result_keys):
        return data
    prefix = "input_"
    while any(prefix + key in data for key in result_keys):
        prefix += "input_"
    return {prefix + key if key in result_keys else key: value for key, value in data.items()}
