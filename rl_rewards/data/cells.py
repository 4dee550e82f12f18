"""Values as tables and loosely typed files hold them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_rewards.errors import UsageError
from rl_rewards.runtime.parsing import parse_literal

_DECIMAL_COMMA = re.compile(r"\s*[-+]?[\d.]+,\d+\s*%?\s*")
_THOUSANDS_POINT = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_NO_VALUE = ("NaN", "nan", "#N/A", "<NA>")  # as pandas and spreadsheets write it; "Nan" is a name
_ENTRY = re.compile(r"""(?:'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[\w.]+|[]}])(?P<gap>\s+(?=['"{[\w]))?""")


def heading(columns: Mapping[str, Any], name: str) -> str | None:
    """How the row spells `name`, which may be in another letter case or padded."""
    if name in columns:
        return name
    return next((key for key in columns if str(key).strip().lower() == name), None)


def number_as_text(value: Any) -> Any:
    """A reply such as 42 is often saved as a number. NaN and other values stay as they are."""
    return str(value) if isinstance(value, int | float) and value == value else value


def reference_cell(cell: str | None, column: str, delimiter: str) -> str | None:
    """None for a missing one. Where tables have semicolons, commas and points swap their roles in numbers."""
    text = (cell or "").strip()
    if delimiter == ";" and _DECIMAL_COMMA.fullmatch(text):
        raise UsageError(
            f"in a file with semicolons, the comma in the {column} {text!r} may be a decimal mark, "
            "a thousands mark or a list. Write 3.5, 3500 or '3, 5'."
        )
    if delimiter == ";" and _THOUSANDS_POINT.fullmatch(text):
        raise UsageError(
            f"in a file with semicolons, the point in the {column} {text!r} may be a decimal mark or a "
            "thousands mark. Write the number plainly, as in 1500 or 1.5."
        )
    return text if text and text not in _NO_VALUE else None


def spelt_list(cell: Any) -> Any:
    """A list written as JSON or as Python or NumPy prints it; any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in (json.loads, _printed_list):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def _printed_list(text: str) -> Any:
    """NumPy leaves out the commas, and Python would then read ['a' 'b'] as ['ab']."""
    return parse_literal(_ENTRY.sub(lambda entry: entry[0] + ("," if entry["gap"] else ""), text))
