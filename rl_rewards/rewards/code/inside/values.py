"""Plain values: copying them between processes, and comparing them with expected answers.

A value travels as JSON in which every list starts with a tag. For example, `(1, {2})` becomes
`["tuple", 1, ["set", 2]]`. Only the types that are listed here are rebuilt, so a value never arrives with
methods that the program wrote.
"""

import builtins
import datetime
import math
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_SCALARS = frozenset({type(None), bool, int, float, str})
# This many bits make under 640 decimal digits, which is the lowest limit that a Python process can set.
_MAX_DECIMAL_BITS = 2000
# The exceptions of these modules keep their class in the other process, so that a test can expect them. Any
# other class is replaced, so that a program cannot raise, for example, unittest's signal to skip a test.
_EXCEPTION_MODULES = ("builtins", "json.decoder", "re", "decimal", "statistics", "queue", "_queue", "struct")

_INTEGER = re.compile(rb"[-+]?\d+")
_NUMBER = re.compile(rb"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")  # Matches 3, 3., -.5 and 1.5e-3.


# Copying


def encode(value: Any, encode_other: Callable[[Any], Any]) -> Any:
    """Return a value as tagged JSON data. `encode_other` encodes each object that cannot be copied."""
    if type(value) in _SCALARS:
        return value
    split = _split(value)
    if split is None:
        return encode_other(value)
    tag, parts = split
    if _SCALARS.issuperset(map(type, parts)):  # This shortcut makes long flat lists fast.
        return [tag, *parts]
    return [tag, *[encode(part, encode_other) for part in parts]]


def decode(data: Any, decode_other: Callable[..., Any]) -> Any:
    """Rebuild an encoded value. `decode_other` gets the tag and parts of whatever `encode_other` made."""
    if type(data) in _SCALARS:
        return data
    tag, *parts = data
    if not _SCALARS.issuperset(map(type, parts)):
        parts = [decode(part, decode_other) for part in parts]
    if tag == "scalar":
        return parts[0]
    if tag in _BUILDERS:
        return _BUILDERS[tag](*parts)
    return decode_other(tag, *parts)


def long_integers_to_hex(data: Any) -> Any:
    """Rewrite encoded data for the trainer, whose Python refuses an integer with many decimal digits."""
    if type(data) is list:
        return list(map(long_integers_to_hex, data))
    if type(data) is int and data.bit_length() > _MAX_DECIMAL_BITS:
        return ["hex", hex(data)]
    return data


def shared_exception(module: str, name: str) -> type[BaseException] | None:
    """Return the named exception class if both processes may use it, else None."""
    if module not in _EXCEPTION_MODULES:
        return None
    found = vars(sys.modules.get(module, builtins)).get(name)
    if isinstance(found, type) and issubclass(found, Exception | SystemExit):
        return found
    return None


def is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | set | deque | bytearray) or type(value).__name__ == "ndarray"


def overwrite(container: Any, contents: Any) -> None:
    """Replace a mutable container's contents in place."""
    if isinstance(container, dict | set):
        container.clear()
        container.update(contents)
    elif isinstance(container, deque):
        container.clear()
        container.extend(contents)
    else:
        container[:] = contents


def _split(value: Any) -> tuple[str, list[Any]] | None:
    """Return a value's tag and parts, or None if the value cannot be copied."""
    kind = type(value)
    if kind is type and value in _TYPES_BY_NAME.values():
        return "type", [value.__name__]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", [kind.__name__, list(value._fields), *value]
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        if kind.__name__ == "ndarray":
            return "ndarray", [value.dtype.str, list(value.shape), value.tolist()]
        return "scalar", [value.item()]
    for base in kind.__mro__:
        if base in _CODECS:
            to_parts, _ = _CODECS[base]
            return base.__name__, list(to_parts(value))
    return None


def _attributes(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _flatten_dict(mapping: Any) -> list[Any]:
    """Return the keys and values in alternation."""
    return [part for pair in mapping.items() for part in pair]


def _build_dict(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _build_defaultdict(factory: Any, *parts: Any) -> dict[Any, Any]:
    if factory not in (int, float, str, list, set, dict):
        factory = None
    return defaultdict(factory, _build_dict(*parts))


def _build_set(*items: Any) -> set[Any]:
    """Build a set that iterates in the order of `items` if possible, because some tests depend on that."""
    result = set(items)
    if tuple(result) == items:
        return result
    # A set's order depends on the size of its table. A copy sizes its table at once, as a literal does.
    return set(result)


def _build_array(dtype: str, shape: list[int], items: Any) -> Any:
    if not re.fullmatch(r"[<>|][biufcSUO]\d{0,3}", dtype):  # Matches "<f8", "|b1" and "<U12".
        raise TypeError("not an array of numbers or short strings")
    import numpy

    return numpy.array(items, dtype).reshape(shape)


_TIME_FIELDS = ("hour", "minute", "second", "microsecond", "tzinfo")
# Each type has a function that splits a value into parts, and a function that builds it from those parts.
# An instance of a subclass travels as its nearest base class in this table.
_CODECS: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    int: (lambda value: [int.__int__(value)], int),
    float: (lambda value: [float.__float__(value)], float),
    str: (lambda value: [str.__str__(value)], str),
    list: (list, lambda *items: list(items)),
    tuple: (list, lambda *items: items),
    set: (list, _build_set),
    frozenset: (list, lambda *items: frozenset(items)),
    deque: (lambda value: [value.maxlen, *value], lambda maxlen, *items: deque(items, maxlen)),
    dict: (_flatten_dict, _build_dict),
    OrderedDict: (_flatten_dict, lambda *parts: OrderedDict(_build_dict(*parts))),
    Counter: (_flatten_dict, lambda *parts: Counter(_build_dict(*parts))),
    defaultdict: (lambda value: [value.default_factory, *_flatten_dict(value)], _build_defaultdict),
    type({}.keys()): (list, lambda *keys: dict.fromkeys(keys).keys()),
    type({}.items()): (list, lambda *pairs: dict(pairs).items()),
    bytes: (lambda value: [value.hex()], bytes.fromhex),
    bytearray: (lambda value: [value.hex()], bytearray.fromhex),
    complex: (_attributes("real", "imag"), complex),
    range: (_attributes("start", "stop", "step"), range),
    slice: (_attributes("start", "stop", "step"), slice),
    Decimal: (lambda value: [str(value)], Decimal),
    Fraction: (_attributes("numerator", "denominator"), Fraction),
    datetime.date: (_attributes("year", "month", "day"), datetime.date),
    datetime.time: (_attributes(*_TIME_FIELDS), datetime.time),
    datetime.datetime: (_attributes("year", "month", "day", *_TIME_FIELDS), datetime.datetime),
    datetime.timedelta: (_attributes("days", "seconds", "microseconds"), datetime.timedelta),
    datetime.timezone: (lambda zone: [zone.utcoffset(None)], datetime.timezone),
}
_TYPES_BY_NAME = {kind.__name__: kind for kind in (*_CODECS, bool, object, type(None))}
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: build for kind, (_, build) in _CODECS.items()},
    "type": _TYPES_BY_NAME.__getitem__,
    "namedtuple": lambda name, fields, *items: namedtuple(name, fields, rename=True)(*items),
    "ndarray": _build_array,
    "hex": lambda digits: int(digits, 16),
}


# Comparing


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
        return _is_close(float(token), float(expected), tolerance)
    if _INTEGER.fullmatch(token):
        return False  # Two integers must be spelt alike: they may be bit strings, or too long for a float.
    fits_in_float = abs(float(expected)) < 2**53
    return fits_in_float and abs(float(token) - float(expected)) <= tolerance


def same_value(value: Any, expected: Any, tolerance: float) -> bool:
    """Return whether a returned value matches the expected one.

    `expected` has been through JSON, so a tuple matches a list, and keys are compared as strings.
    """
    if type(value).__name__ == "ndarray":
        value = value.tolist()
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
            return _is_close(value, expected, tolerance) or (math.isnan(value) and math.isnan(expected))
        return type(expected) is int and type(value) is float and abs(value - expected) <= tolerance
    except OverflowError:
        return False


def _is_close(value: float, expected: float, tolerance: float) -> bool:
    """Return whether the absolute or the relative error is within `tolerance`."""
    return math.isfinite(expected) and abs(value - expected) <= tolerance * max(1, abs(expected))
