"""Values as tables and loosely typed files hold them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_ENTRY = re.compile(r"""(?:'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[\w.]+|[]}])(?P<gap>\s+(?=['"{[\w]))?""")


def heading(columns: Mapping[str, Any], name: str) -> str | None:
    """How the row spells `name`, which may be in another letter case or padded."""
    if name in columns:
        return name
    return next((key for key in columns if str(key).strip().lower() == name), None)


def number_as_text(value: Any) -> Any:
    """A reply such as 42 is often saved as a number. NaN and other values stay as they are."""
    return str(value) if isinstance(value, int | float) and value == value else value


def spelt_list(cell: Any) -> Any:
    """A list written as JSON or as Python or NumPy prints it; any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in (json.loads, _printed_list):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def _printed_list(text: str) -> Any:
    """NumPy leaves out the commas, and Python would then read ['a' 'b'] as ['ab']."""
    return ast.literal_eval(_ENTRY.sub(lambda entry: entry[0] + ("," if entry["gap"] else ""), text))
