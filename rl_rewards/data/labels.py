"""Which of a row's completions are right, by its `correct` column."""

from typing import Any

from rl_rewards.data.cells import heading, spelt_list
from rl_rewards.data.row import Row
from rl_rewards.data.samples import Item
from rl_rewards.errors import excerpt

LABEL = "correct"  # This column says which of a row's completions are right.


def read_labels(item: Item) -> list[bool | None]:
    """Return whether each of a row's samples is correct, or None where the row does not say."""
    count = len(item.samples)
    info = item.samples[0].info if item.samples else {}
    value = spelt_list(info.get(heading(info, LABEL) or LABEL))
    if isinstance(value, list):
        if len(value) == count:
            return [_parse_label(entry, item.row) for entry in value]
    else:
        label = _parse_label(value, item.row)
        if label is None or count <= 1:
            return [label] * count
    raise item.row.error(f"'{LABEL}' needs one true or false for each of the {count} completions")


def _parse_label(value: Any, row: Row) -> bool | None:
    text = str(value).strip().lower()
    if value is None or text in ("", "nan"):
        return None
    if text in ("true", "yes", "1", "1.0"):
        return True
    if text in ("false", "no", "0", "0.0"):
        return False
    raise row.error(f"'{LABEL}' must be true, false or empty, not {excerpt(value, 40)}")
