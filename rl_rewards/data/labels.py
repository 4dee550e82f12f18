"""Which of a row's completions are right, by its `correct` column."""

from typing import Any

from rl_rewards.data.cells import heading, spelt_list
from rl_rewards.data.row import Row
from rl_rewards.data.samples import Item
from rl_rewards.errors import excerpt

LABEL = "correct"

_TRUTH = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def read_labels(item: Item) -> list[bool | None]:
    """One for each sample; None where the row does not say."""
    info = item.samples[0].info if item.samples else {}
    value = spelt_list(info.get(heading(info, LABEL) or LABEL))
    if isinstance(value, list) and len(value) == len(item.samples):
        return [_label(entry, item.row) for entry in value]
    if isinstance(value, list) or (len(item.samples) > 1 and _label(value, item.row) is not None):
        raise item.row.error(
            f"'{LABEL}' needs one true or false for each of the {len(item.samples)} completions"
        )
    return [_label(value, item.row)] * len(item.samples)


def _label(value: Any, row: Row) -> bool | None:
    text = str(value).strip().lower()
    if value is None or text in ("", "nan"):
        return None
    if text not in _TRUTH:
        raise row.error(f"'{LABEL}' must be true, false or empty, not {excerpt(value, 40)}")
    return _TRUTH[text]
