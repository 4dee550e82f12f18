"""Comparing a program's output or returned value with the expected one.

Output is compared word by word. "yes" and "no" match in any letter case, as does everything on CodeContests
rows. Floats match within a tolerance, but integers must be spelt alike.
"""

import math
import re
from collections import deque
from typing import Any

DEFAULT_TOLERANCE = 1e-6
# LeetCode stores its answers to this many decimals, which is coarser than the default tolerance.
_STORED_DECIMALS = 5
# This many bits make under 640 decimal digits, which is the lowest limit that a Python process can set.
_MAX_DECIMAL_BITS = 2000
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}

_INTEGER = re.compile(rb"[-+]?\d+")
_NUMBER = re.compile(rb"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")  # Matches 3, 3., -.5 and 1.5e-3.


def same_output(output: bytes, expected: bytes, tolerance: float, ignore_case: bool = False) -> bool:
    """Return whether a program's output matches the expected output, token by token."""
    if output == expected:
        return True
    if ignore_case:
        output, expected = output.lower(), expected.lower()
    expected_tokens = expected.split()
    tokens = output.split(maxsplit=len(expected_tokens))  # A huge output is not split any further.
    if tokens == expected_tokens:
        return True
    if len(tokens) != len(expected_tokens):
        return False
    for token, expected_token in zip(tokens, expected_tokens, strict=True):
        if token != expected_token and not _equivalent_token(token, expected_token, tolerance):
            return False
    return True


def _equivalent_token(token: bytes, expected: bytes, tolerance: float) -> bool:
    """Return whether a token is right although it is spelt differently from the expected one."""
    if expected.lower() in (b"yes", b"no"):
        return token.lower() == expected.lower()
    if not (_NUMBER.fullmatch(token) and _NUMBER.fullmatch(expected)):
        return False
    if not _INTEGER.fullmatch(expected):
        is_rounded = len(expected.partition(b".")[2]) == _STORED_DECIMALS
        numbers = (float(token), float(expected), tolerance)
        return _is_close(*numbers) or (is_rounded and _rounds_to(*numbers))
    if _INTEGER.fullmatch(token):
        return False  # Two integers must be spelt alike: they may be bit strings, or too long for a float.
    fits_in_float = abs(float(expected)) < 2**53
    return fits_in_float and abs(float(token) - float(expected)) <= tolerance


def same_value(value: Any, expected: Any, tolerance: float) -> bool:
    """Return whether a returned value matches the expected one.

    `expected` has been through JSON, so a tuple matches a list, and keys are compared as strings.
    """
    value = _without_numpy(value)
    if isinstance(expected, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(expected):
            return False
        return value == expected or all(map(same_value, value, expected, [tolerance] * len(value)))
    if isinstance(expected, dict) and isinstance(value, dict):
        items = {str(key): item for key, item in value.items()}
        expected_items = {str(key): item for key, item in expected.items()}
        if len(value) != len(expected) or items.keys() != expected_items.keys():
            return False
        return all(same_value(items[key], expected_items[key], tolerance) for key in expected_items)
    if value == expected:
        return True
    try:
        if type(expected) is float and type(value) in (int, float):
            if math.isnan(value):
                return math.isnan(expected)
            return _is_close(value, expected, tolerance) or _rounds_to(value, expected, tolerance)
        return type(expected) is int and type(value) is float and abs(value - expected) <= tolerance
    except OverflowError:
        return False


def _is_close(value: float, expected: float, tolerance: float) -> bool:
    """Return whether the absolute or the relative error is within `tolerance`."""
    return math.isfinite(expected) and abs(value - expected) <= tolerance * max(1, abs(expected))


def _rounds_to(value: float, expected: float, tolerance: float) -> bool:
    return tolerance >= DEFAULT_TOLERANCE and round(value, _STORED_DECIMALS) == expected


def _without_numpy(value: Any) -> Any:
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "tolist") else value


# A returned value, on its way to the user's checker


def to_data(value: Any) -> Any:
    """Return JSON data in which each list starts with a tag. What is not plain data becomes its `repr`."""
    value = _without_numpy(value)
    kind = type(value)
    if issubclass(kind, int) and int.bit_length(value) > _MAX_DECIMAL_BITS:
        return ["hex", hex(value)]
    if value is None or issubclass(kind, int | float | str):
        return value
    if issubclass(kind, dict):
        return ["dict", *map(to_data, value.items())]
    if issubclass(kind, bytes):
        return ["bytes", value.hex()]
    name = next((name for name, container in _CONTAINERS.items() if issubclass(kind, container)), None)
    return [name, *map(to_data, value)] if name else repr(value)


def from_data(data: Any) -> Any:
    match data:
        case ["hex", digits]:
            return int(digits, 16)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case [name, *items]:
            return (dict if name == "dict" else _CONTAINERS[name])(map(from_data, items))
    return data
