"""Turning any value into strict JSON, on one line."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 100
MAX_BRIEF_LENGTH = 256  # `brief` summarises bytes, encoded files and objects' texts that are longer.
MAX_BRIEF_CELLS = 4096  # A larger array with several dimensions is a picture or a model's input.

_NARROW_FLOATS = ("float32", "float16", "torch.float32", "torch.float16")
_MAX_WIDENED_DEPTH = 4  # This reaches a box in a list in an object, and ends a circular reference.
_TEXT_KEYS = ("prompt", "completion", "reference", "content", "text")  # Rewards read these, so none is cut.
# This matches the start of a data URL, or of a PNG or JPEG file in base64.
_ENCODED_FILE = re.compile(r"data:[^,\s]{0,100};base64,|iVBORw0KGgo|/9j/")
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def json_line(row: Any) -> bytes:
    """Return a value as UTF-8 JSON with a final newline. What JSON cannot hold is converted by `plain`."""
    try:
        text = _encode(row)
    except (TypeError, ValueError, RecursionError):
        text = _encode(plain(row))
    # Some readers take these three characters for line breaks.
    text = text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
    return text.encode(errors="backslashreplace") + b"\n"  # A lone surrogate becomes its JSON escape.


def plain(value: Any, brief: bool = False, cut: bool = False, _ancestors: tuple[int, ...] = ()) -> Any:
    """Return a value made of JSON's types only.

    NaN and infinity become None, a picture becomes its size and a hash, and any other object its text.

    Args:
        brief: Never raise, and summarise bytes, encoded files, large arrays and objects with a long text.
            This is for a log, and implies `cut`.
        cut: Put a note in place of a circular reference or of what is nested too deep, and do not raise.
    """
    if isinstance(value, str):
        if brief and len(value) > MAX_BRIEF_LENGTH and _ENCODED_FILE.match(value):
            return _summary(f"{value[:30]}... {len(value):,} characters", value)
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value

    is_circular = id(value) in _ancestors
    if is_circular or len(_ancestors) >= MAX_DEPTH:
        if not (brief or cut):
            raise ValueError(f"a value holds itself, or is nested more than {MAX_DEPTH} levels deep")
        return "<circular>" if is_circular else "<too deep>"

    ancestors = (*_ancestors, id(value))
    if isinstance(value, Mapping):
        mapping = {}
        for key, item in value.items():
            if not (key in _TEXT_KEYS and isinstance(item, str)):
                item = plain(item, brief, cut, ancestors)
            if not (key is None or isinstance(key, str | int)):
                key = _MEMORY_ADDRESS.sub("", str(key))
            mapping[key] = item
        return mapping
    if isinstance(value, list | tuple):  # Token ids come in thousands, so an int skips the call.
        return [item if type(item) is int else plain(item, brief, cut, ancestors) for item in value]
    if isinstance(value, set | frozenset):  # A set's order differs between processes.
        return sorted((plain(item, brief, cut, ancestors) for item in value), key=repr)
    try:
        return plain(_convert_object(value, brief), brief, cut, ancestors)
    except Exception:  # The object's own code failed, as that of a closed picture does.
        if not brief:
            raise
        return f"<{type(value).__name__}>"


def _convert_object(value: Any, brief: bool) -> Any:
    if hasattr(value, "getbands"):  # This is a PIL image, whose text does not show its content.
        return _summary(f"picture {value.width}x{value.height}", value.convert("RGBA").tobytes())
    if hasattr(value, "tolist"):
        shape = getattr(value, "shape", ())
        if brief and len(shape) > 1 and math.prod(shape) > MAX_BRIEF_CELLS:
            cells = value.tobytes() if hasattr(value, "tobytes") else str(value.tolist())
            return _summary(f"array {'x'.join(map(str, shape))}", cells)
        return from_array(widen_floats(value))
    if not brief:
        return str(value)
    if isinstance(value, bytes | bytearray) and len(value) > MAX_BRIEF_LENGTH:
        return _summary(f"{len(value):,} bytes", value)
    text = _MEMORY_ADDRESS.sub("", str(value))
    if len(text) > MAX_BRIEF_LENGTH:
        return _summary(f"{text[:MAX_BRIEF_LENGTH]}...", text)
    return text


def _summary(description: str, content: str | bytes | bytearray) -> str:
    """Return a description with a hash, which keeps different pictures, and so their groups, apart."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return f"<{description} #{hashlib.blake2b(data, digest_size=8).hexdigest()}>"


def from_array(value: Any) -> Any:
    """Turn a NumPy or torch array into a list, and such a scalar into a number. Leave other values alone."""
    return value.tolist() if hasattr(value, "tolist") else value


def widen_floats(value: Any, depth: int = _MAX_WIDENED_DEPTH) -> Any:
    """Read NumPy's and torch's narrow floats as their shortest decimals, also inside lists and dicts.

    Converted directly, the float32 0.1 would become 0.10000000149011612. An array of such floats becomes
    a list. A value that holds none is returned as it is.
    """
    if hasattr(value, "dtype"):
        if str(value.dtype) in _NARROW_FLOATS:
            import numpy  # The base install does not need it.

            array = numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
            return array.astype(str).astype(float).tolist()
        if str(value.dtype) != "object":
            return value
    elif not isinstance(value, list | tuple | dict):
        return value
    if depth == 0:
        return value

    items = list(value.values()) if isinstance(value, dict) else from_array(value)
    if not isinstance(items, list | tuple):  # An array with no dimensions holds one object.
        return widen_floats(items, depth - 1)
    widened = [item if type(item) in (str, int) else widen_floats(item, depth - 1) for item in items]
    if all(new is old for new, old in zip(widened, items, strict=True)):
        return value
    return dict(zip(value, widened, strict=True)) if isinstance(value, dict) else widened
