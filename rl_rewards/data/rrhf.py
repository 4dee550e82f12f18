"""The input and the output of RRHF's scoring script."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_rewards.core.columns import Missing, check_tree_inputs
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node
from rl_rewards.data.rows import Row, read_values
from rl_rewards.data.samples import Item
from rl_rewards.data.score_file import ScoreFile
from rl_rewards.errors import excerpt

# RRHF's script puts a space between the prompt and the response, though its model was trained with none.
SEPARATOR_COLUMN = "rrhf_separator"
_NO_REFERENCES = Missing("RRHF's format has none. Use a reward model.")


def read_rrhf(path: Path, root: Node, encoding: str | None = None) -> Iterator[Item]:
    """Read lines of `[prompt, [responses...], chosen, rejected]`. Each item's row has the output's layout."""
    for row in read_values(path, encoding=encoding):
        match row.data:
            case [str(prompt), list(sampled), chosen, rejected]:
                responses = [*sampled, chosen, rejected]
            case _:
                responses = []
        if not responses or not all(isinstance(response, str) for response in responses):
            raise row.error(
                f"expected [prompt, [responses...], chosen, rejected], not {excerpt(row.data, 120)}"
            )
        samples = [Sample(prompt, response, info={SEPARATOR_COLUMN: " "}) for response in responses]
        check_tree_inputs(root, samples, _NO_REFERENCES)
        output_row = Row(row.place, {"prompt": prompt, "response": responses})
        yield Item(output_row, samples, _NO_REFERENCES, is_list=True)


class RrhfFile(ScoreFile):
    """Writes one JSON array of {"prompt", "response", "scores"}, with an element on each line."""

    def finish(self) -> None:
        self.file.write(b"]\n" if self.row_count else b"[]\n")
        super().finish()

    def _line_prefix(self) -> bytes:
        return b"," if self.row_count else b"["

    def _is_past_last_row(self, line: bytes) -> bool:
        return line in (b"]\n", b"[]\n") or super()._is_past_last_row(line)

    def _encode_scores(self, item: Item, scores: Sequence[Score]) -> dict[str, Any]:
        results: dict[str, Any] = {"scores": [score.value for score in scores]}
        # Without the statuses, a null score is a failure.
        if any(score.status in ("masked", "skipped") for score in scores):
            results["statuses"] = [score.status for score in scores]
        return results

    def _decode_scores(self, item: Item, row: dict[str, Any]) -> list[Score]:
        values = row["scores"]
        statuses = row.get("statuses") or ["failed" if value is None else "ok" for value in values]
        return [
            Score(value, status, "null in the resumed output" if value is None else "")
            for value, status in zip(values, statuses, strict=True)
        ]
