"""Lists and objects, as data sets store them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_rewards.plain import from_array
from rl_rewards.runtime.parsing import parse_literal

MAX_LITERAL = 200_000  # characters; Python's parser is slow, and fragile on much more


def unpacked(value: Any) -> Any:
    """An array as a list, JSON or a Python literal in a string as its value, and an empty cell as None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, str):
        return None if is_padding(value) else value
    text = value.strip()
    if text.startswith(("[", "{")):
        for parse in (json.loads, parse_literal) if len(text) <= MAX_LITERAL else (json.loads,):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(text)
    return value if text else None


def is_padding(value: Any) -> bool:
    """What Arrow and pandas put under a key that only other rows have."""
    return value is None or (isinstance(value, float) and value != value)


def without_padding(entry: Mapping[str, Any]) -> dict[str, Any]:
    given = ((key, value) for key, value in entry.items() if not is_padding(value))
    return {key: from_array(value) for key, value in given}
