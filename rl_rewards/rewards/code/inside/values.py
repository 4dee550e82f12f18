"""Values as tagged JSON. Only the types named here are rebuilt, so none arrives with behaviour of its own."""

import builtins
import datetime
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_SCALARS = frozenset({type(None), bool, int, float, str})
_MAX_DECIMAL_BITS = 2000  # under 640 digits, the lowest limit that a process can set
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _flat(mapping: Any) -> list[Any]:
    return [part for pair in mapping.items() for part in pair]


def _paired(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _default_dict(factory: Any, *parts: Any) -> dict[Any, Any]:
    return defaultdict(factory if factory in (int, float, str, list, set, dict) else None, _paired(*parts))


def _ordered_set(*items: Any) -> set[Any]:
    """A set's order depends on how it was built, and some tests depend on its order."""
    grown = set(items)
    return grown if tuple(grown) == items else set(grown)  # sized at once, as a literal is


def _array(dtype: str, shape: list[int], items: Any) -> Any:
    if not re.fullmatch(r"[<>|][biufcSUO]\d{0,3}", dtype):
        raise TypeError("not an array of numbers or short strings")
    return __import__("numpy").array(items, dtype).reshape(shape)


# Each type's parts, and how it is made from them. A subclass travels as the nearest type in this table.
_FORMS: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    int: (lambda value: [int.__int__(value)], int),
    float: (lambda value: [float.__float__(value)], float),
    str: (lambda value: [str.__str__(value)], str),
    list: (list, lambda *items: list(items)),
    tuple: (list, lambda *items: items),
    set: (list, _ordered_set),
    frozenset: (list, lambda *items: frozenset(items)),
    deque: (lambda value: [value.maxlen, *value], lambda most, *items: deque(items, most)),
    dict: (_flat, _paired),
    OrderedDict: (_flat, lambda *parts: OrderedDict(_paired(*parts))),
    Counter: (_flat, lambda *parts: Counter(_paired(*parts))),
    defaultdict: (lambda value: [value.default_factory, *_flat(value)], _default_dict),
    type({}.keys()): (list, lambda *keys: dict.fromkeys(keys).keys()),
    type({}.items()): (list, lambda *pairs: dict(pairs).items()),
    bytes: (lambda value: [value.hex()], bytes.fromhex),
    bytearray: (lambda value: [value.hex()], bytearray.fromhex),
    complex: (_fields("real", "imag"), complex),
    range: (_fields("start", "stop", "step"), range),
    slice: (_fields("start", "stop", "step"), slice),
    Decimal: (lambda value: [str(value)], Decimal),
    Fraction: (_fields("numerator", "denominator"), Fraction),
    datetime.date: (_fields("year", "month", "day"), datetime.date),
    datetime.time: (_fields(*_CLOCK), datetime.time),
    datetime.datetime: (_fields("year", "month", "day", *_CLOCK), datetime.datetime),
    datetime.timedelta: (_fields("days", "seconds", "microseconds"), datetime.timedelta),
    datetime.timezone: (lambda zone: [zone.utcoffset(None)], datetime.timezone),
}
_TYPES = {kind.__name__: kind for kind in (*_FORMS, bool, object, type(None))}
_MAKERS: dict[str, Callable[..., Any]] = {kind.__name__: make for kind, (_, make) in _FORMS.items()} | {
    "type": _TYPES.__getitem__,
    "namedtuple": lambda name, fields, *items: namedtuple(name, fields, rename=True)(*items),
    "ndarray": _array,
    "hex": lambda digits: int(digits, 16),
}
# Modules whose exceptions a test may name. Others, such as a test runner's signal to skip, never cross.
_ERROR_MODULES = ("builtins", "json.decoder", "re", "decimal", "statistics", "queue", "_queue", "struct")


def encode(value: Any, other: Callable[[Any], Any]) -> Any:
    """`other` encodes what has no form here."""
    if type(value) in _SCALARS:
        return value
    if (form := _form(value)) is None:
        return other(value)
    tag, parts = form
    if _SCALARS.issuperset(map(type, parts)):
        return [tag, *parts]
    return [tag, *[encode(part, other) for part in parts]]


def _form(value: Any) -> tuple[str, list[Any]] | None:
    kind = type(value)
    if kind is type and value in _TYPES.values():
        return "type", [value.__name__]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", [kind.__name__, list(value._fields), *value]
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        if kind.__name__ == "ndarray":
            return "ndarray", [value.dtype.str, list(value.shape), value.tolist()]
        return "same", [value.item()]
    for base in kind.__mro__:
        if base in _FORMS:
            return base.__name__, list(_FORMS[base][0](value))
    return None


def long_integers_in_hex(data: Any) -> Any:
    """Encoded data for the trainer's process, where Python refuses an integer of many decimal digits."""
    if type(data) is list:
        return list(map(long_integers_in_hex, data))
    return ["hex", hex(data)] if type(data) is int and data.bit_length() > _MAX_DECIMAL_BITS else data


def decode(data: Any, other: Callable[..., Any]) -> Any:
    """`other` is given the tag and parts of what `encode` left to its own `other`."""
    if type(data) in _SCALARS:
        return data
    tag, *parts = data
    if not _SCALARS.issuperset(map(type, parts)):
        parts = [decode(part, other) for part in parts]
    if tag == "same":
        return parts[0]
    return _MAKERS[tag](*parts) if tag in _MAKERS else other(tag, *parts)


def known_error(module: str, name: str) -> type[BaseException] | None:
    """The exception class of that name, if it is one that both sides have."""
    kind = vars(sys.modules.get(module, builtins)).get(name) if module in _ERROR_MODULES else None
    return kind if isinstance(kind, type) and issubclass(kind, Exception | SystemExit) else None


def overwrite(old: Any, new: Any) -> None:
    """Give a container the contents that its copy has after a call."""
    if isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, deque):
        old.clear()
        old.extend(new)
    else:
        old[:] = new


def is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | set | deque | bytearray) or type(value).__name__ == "ndarray"
