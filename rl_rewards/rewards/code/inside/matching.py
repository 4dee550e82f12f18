"""Whether an output or a returned value is the expected one."""

import math
import re
from typing import Any

_INTEGER = re.compile(rb"[-+]?\d+")
_NUMBER = re.compile(rb"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_ANY_CASE = (b"yes", b"no")


def same_output(output: bytes, expected: bytes, tolerance: float, ignore_case: bool = False) -> bool:
    if output == expected:
        return True
    if ignore_case:
        output, expected = output.lower(), expected.lower()
    wanted = expected.split()
    tokens = output.split(maxsplit=len(wanted))
    return tokens == wanted or (
        len(tokens) == len(wanted)
        and all(a == b or _same_token(a, b, tolerance) for a, b in zip(tokens, wanted, strict=True))
    )


def _same_token(token: bytes, wanted: bytes, tolerance: float) -> bool:
    if wanted.lower() in _ANY_CASE:
        return token.lower() == wanted.lower()
    if not (_NUMBER.fullmatch(token) and _NUMBER.fullmatch(wanted)):
        return False
    if not _INTEGER.fullmatch(wanted):
        return _close(float(token), float(wanted), tolerance)
    # Two integers must be spelt alike: they may be strings of bits, or too long for a float.
    exact = abs(float(wanted)) < 2**53
    return not _INTEGER.fullmatch(token) and exact and abs(float(token) - float(wanted)) <= tolerance


def _close(value: float, wanted: float, tolerance: float) -> bool:
    return math.isfinite(wanted) and abs(value - wanted) <= tolerance * max(1, abs(wanted))


def same_value(value: Any, expected: Any, tolerance: float) -> bool:
    """`expected` has been through JSON, which has no tuples and only strings for keys."""
    if type(value).__name__ == "ndarray":
        value = value.tolist()
    if isinstance(expected, list | tuple):
        return (
            isinstance(value, list | tuple)
            and len(value) == len(expected)
            and (value == expected or all(map(same_value, value, expected, [tolerance] * len(value))))
        )
    if isinstance(expected, dict) and isinstance(value, dict):
        got, wanted = ({str(key): item for key, item in side.items()} for side in (value, expected))
        return (
            len(value) == len(expected)
            and got.keys() == wanted.keys()
            and all(same_value(got[key], wanted[key], tolerance) for key in wanted)
        )
    if value == expected:
        return True
    try:
        if type(expected) is float and type(value) in (int, float):
            return _close(value, expected, tolerance) or (math.isnan(value) and math.isnan(expected))
        return type(expected) is int and type(value) is float and abs(value - expected) <= tolerance
    except OverflowError:
        return False
