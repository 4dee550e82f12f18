"""Decodes lists and objects in the forms in which data sets store them."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_rewards.plain import from_array
from rl_rewards.runtime.parsing import parse_printed

MAX_LITERAL = 200_000  # characters. Python's parser is slow and fragile on much longer text.

_PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def unpacked(value: Any) -> Any:
    """Decode a cell: an array to a list, JSON or printed text to its value, and an empty cell to None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, str):
        return None if is_padding(value) else value
    text = value.strip()
    if text.startswith(("[", "{")):
        with suppress(*_PARSE_ERRORS):
            return json.loads(text)
        if len(text) <= MAX_LITERAL:
            with suppress(*_PARSE_ERRORS):
                return parse_printed(text)
    return value if text else None


def is_padding(value: Any) -> bool:
    """Return whether the value is None or NaN. Arrow and pandas put these under keys that a row lacks."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def without_padding(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entry without its padded keys, and with its arrays as lists."""
    return {key: from_array(value) for key, value in entry.items() if not is_padding(value)}
