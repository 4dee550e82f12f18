"""Parses JSON strictly, and compares its values."""

import json
import math
import re
from itertools import accumulate
from typing import Any, NoReturn

from rl_rewards.errors import excerpt

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 64
MAX_DIGITS = 600  # Python refuses longer integers under some settings, and is slow on them under others.

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")


class RepeatedKey(ValueError):
    """An object has one key twice, so two parsers may disagree about its value."""


def parse(text: str, max_depth: int = MAX_DEPTH) -> Any:
    """Return the value of a JSON text, or raise `ValueError`. Python's own parser allows more than JSON."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is over {MAX_CHARACTERS:,} characters long")
    if text.count("[") + text.count("{") > max_depth:
        brackets = _BRACKET.findall(_STRING.sub("", text))
        if max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0) > max_depth:
            raise ValueError(f"it is nested over {max_depth} levels deep")
    return _DECODER.decode(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise RepeatedKey(f"the key {excerpt(key, 60)} is repeated")
        members[key] = value
    return members


def _integer(text: str) -> int:
    if len(text) > MAX_DIGITS:
        raise ValueError(f"a number has over {MAX_DIGITS} digits")
    return int(text)


def _float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise ValueError(f"the number {excerpt(text, 40)} is too large")
    return number


def _constant(text: str) -> NoReturn:
    raise ValueError(f"JSON has no {text}")


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=_integer, parse_float=_float, parse_constant=_constant
)


def canonical(value: Any) -> str:
    """Return a text that two values share only if they are equal in JSON, where 1 is 1.0 but is not true."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key!r}:{canonical(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(canonical, value)) + "]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def equals(value: Any, wanted: Any, may_be_padded: bool) -> bool:
    """Compare a value with a reference. If Arrow may have padded that, its null members may be left out."""
    if may_be_padded and isinstance(value, dict) and isinstance(wanted, dict):
        has_no_others = value.keys() <= wanted.keys()
        return has_no_others and all(equals(value.get(key), wanted[key], True) for key in wanted)
    if may_be_padded and isinstance(value, list) and isinstance(wanted, list):
        has_right_length = len(value) == len(wanted)
        return has_right_length and all(equals(*pair, True) for pair in zip(value, wanted, strict=True))
    return canonical(value) == canonical(wanted)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
