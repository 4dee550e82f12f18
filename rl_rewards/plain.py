"""Writing any row as one line of strict JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any


def json_line(row: Any) -> bytes:
    """UTF-8 with a final newline. NaN and infinity become null, and what JSON cannot hold becomes text."""
    try:
        text = _encode(row)
    except (TypeError, ValueError):
        text = _encode(_plain(row))
    for separator in "\x85\u2028\u2029":  # line breaks to some readers, so they are escaped too
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate becomes its JSON escape


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
