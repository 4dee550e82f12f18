"""Any value as strict JSON, on one line."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 100

_LONGEST_BRIEF = 256  # characters or bytes
_LARGEST_GRID = 4096  # an array with more cells, in several dimensions, is a picture or a model's input
_TEXTS = ("prompt", "completion", "reference", "content", "text")  # rewards read these, so they stay whole
_ENCODED_FILE = re.compile(r"data:[^,\s]{0,100};base64,|iVBORw0KGgo|/9j/")  # a data URL, a PNG or a JPEG
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def json_line(row: Any) -> bytes:
    """UTF-8 with a final newline. What JSON cannot hold is first made `plain`."""
    try:
        text = _encode(row)
    except (TypeError, ValueError, RecursionError):
        text = _encode(plain(row))
    for separator in "\x85\u2028\u2029":  # line breaks to some readers, so they are escaped too
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate becomes its JSON escape


def plain(value: Any, brief: bool = False, cut: bool = False, _parents: tuple[int, ...] = ()) -> Any:
    """NaN and infinity become None, a picture its size and a hash, and any other object its text.

    `cut` ends a circle, or what is nested too deep, with a note. `brief` is for a record, which must never
    fail or swell: it cuts too, describes bytes, encoded files and large arrays, and shortens objects' texts.
    """
    if isinstance(value, str):
        is_file = brief and len(value) > _LONGEST_BRIEF and _ENCODED_FILE.match(value)
        return _described(f"{value[:30]}... {len(value):,} characters", value) if is_file else value
    if value is None or isinstance(value, int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    if id(value) in _parents or len(_parents) >= MAX_DEPTH:
        if not (brief or cut):
            raise ValueError(f"a value holds itself, or is nested more than {MAX_DEPTH} levels deep")
        return "<circular>" if id(value) in _parents else "<too deep>"
    inside = (*_parents, id(value))
    if isinstance(value, Mapping):
        return {
            _key(key): item if key in _TEXTS and isinstance(item, str) else plain(item, brief, cut, inside)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):  # token ids come in thousands, so they are spared the call
        return [item if type(item) is int else plain(item, brief, cut, inside) for item in value]
    if isinstance(value, set | frozenset):  # its order differs between processes
        return sorted((plain(item, brief, cut, inside) for item in value), key=repr)
    try:
        return plain(_stand_in(value, brief), brief, cut, inside)
    except Exception:  # an object's own code failed, as for a closed picture
        if not brief:
            raise
        return f"<{type(value).__name__}>"


def from_array(value: Any) -> Any:
    """NumPy's and torch's arrays and scalars as lists and numbers; any other value as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _key(key: Any) -> Any:
    return key if key is None or isinstance(key, str | int) else _ADDRESS.sub("", str(key))


def _stand_in(value: Any, brief: bool) -> Any:
    if hasattr(value, "getbands"):  # PIL's, whose text is only its address
        return _described(f"picture {value.width}x{value.height}", value.convert("RGBA").tobytes())
    if hasattr(value, "tolist"):
        if brief and len(shape := getattr(value, "shape", ())) > 1 and math.prod(shape) > _LARGEST_GRID:
            cells = value.tobytes() if hasattr(value, "tobytes") else str(value.tolist())
            return _described(f"array {'x'.join(map(str, shape))}", cells)
        return value.tolist()
    if not brief:
        return str(value)
    if isinstance(value, bytes | bytearray) and len(value) > _LONGEST_BRIEF:
        return _described(f"{len(value):,} bytes", value)
    text = _ADDRESS.sub("", str(value))
    return _described(f"{text[:_LONGEST_BRIEF]}...", text) if len(text) > _LONGEST_BRIEF else text


def _described(what: str, content: str | bytes | bytearray) -> str:
    """The hash keeps different pictures apart, and so the groups that they belong to."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return f"<{what} #{hashlib.blake2b(data, digest_size=8).hexdigest()}>"
