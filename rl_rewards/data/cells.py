"""Reading the values in tables and other loosely typed files."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_rewards.chat.layouts import is_conversation
from rl_rewards.errors import UsageError
from rl_rewards.runtime.parsing import parse_printed

_DECIMAL_COMMA = re.compile(r"\s*[-+]?[\d.]+,\d+\s*%?\s*")  # "3,5" or "1.234,5 %"
_THOUSANDS_POINT = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")  # "1.500"
# Pandas and spreadsheets write these for a missing value. Letter case matters, because "Nan" is a name.
_MISSING_VALUES = ("NaN", "nan", "#N/A", "<NA>")
_SPREADSHEET_ERRORS = ("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!", "#ERROR!")


def find_column(columns: Mapping[str, Any], name: str) -> str | None:
    """Return the row's own spelling of a column's name, which may be padded or in another letter case."""
    if name in columns:
        return name
    for key in columns:
        if str(key).strip().lower() == name:
            return key
    return None


def check_names_are_unique(names: list[str], place: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UsageError(f"{place}: two columns are named '{name}'. Rename one.")


def number_as_text(value: Any) -> Any:
    """Turn a number into text, because a reply such as 42 is often saved as one. NaN is left as it is."""
    if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
        return str(value)
    return value


def parse_reference(cell: str | None, column: str, delimiter: str) -> str | None:
    """Return the reference in a table's cell, or None if it is missing."""
    text = (cell or "").strip()
    if text in _SPREADSHEET_ERRORS:
        raise UsageError(
            f"the {column} {text!r} is a spreadsheet's error, as when it takes -x+1 for a formula. "
            "Correct or empty the cell. If that text is the answer, save the file as JSON Lines."
        )
    # The locales that separate cells with semicolons also swap the roles of commas and points in numbers.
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
    if not text or text in _MISSING_VALUES:
        return None
    return text


def parse_list(cell: Any) -> Any:
    """Parse a list that is written as JSON, or as Python or NumPy prints it. Return other cells unchanged."""
    return _parse(cell, "[")


def parse_conversation(cell: Any, may_be_object: bool = False) -> Any:
    """Parse a cell that holds a conversation in any layout. Return other cells unchanged."""
    value = _parse(cell, ("[", "{") if may_be_object else "[")
    return value if is_conversation(value) else cell


def _parse(cell: Any, openings: str | tuple[str, ...]) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(openings):
        for parse in (json.loads, parse_printed):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(cell)
    return cell
