"""The types that cross as copies, and how each is taken apart and rebuilt."""

from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from itertools import chain
from operator import attrgetter
from re import Pattern
from re import compile as compile_pattern
from types import MappingProxyType
from typing import Any, NamedTuple

SCALARS = frozenset({type(None), bool, int, float, str})  # JSON holds these as they are.


class Codec(NamedTuple):
    """How one type is copied. The parts of a value may be of any type."""

    kind: type
    split: Callable[[Any], Iterable[Any]]
    build: Callable[..., Any]  # It takes the parts. For a mutable type it takes the shape, and is left empty.
    fill: Callable[[Any, list[Any]], None] | None = None  # It replaces a mutable value's contents.
    shape: Callable[[Any], Iterable[Any]] = lambda value: ()
    has_own_parts: bool = True  # `split` gives the very objects that the value holds, and not new ones.


def tag_of(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def codec_for(kind: type) -> Codec | None:
    """Return the codec of a type, or else of its nearest base that has one."""
    for base in kind.__mro__[:-1]:
        if base not in _BY_TYPE:
            _load_library(str(base.__module__).partition(".")[0])
        if base in _BY_TYPE:
            return _BY_TYPE[base]
    return None


def codec_named(tag: str) -> Codec:
    if tag not in _BY_TAG:
        _load_library(tag.partition(".")[0])
    return _BY_TAG[tag]


def is_copied(kind: type) -> bool:
    codec = codec_for(kind)
    return codec is not None and codec.kind is kind


def build_as(subclass: type, codec: Codec, parts: list[Any]) -> Any:
    """Make an instance of a subclass of one of `SUBCLASSABLE`, without running any of the subclass's code."""
    new: Any = codec.kind.__new__
    if codec.fill:
        return new(subclass)
    if codec.kind in (date, timedelta):
        return new(subclass, *parts)
    if codec.kind is datetime:
        return new(subclass, *parts[:-1], fold=parts[-1])
    return new(subclass, codec.build(*parts))


def attributes(*names: str) -> Callable[[Any], list[Any]]:
    getters = [attrgetter(name) for name in names]
    return lambda value: [get(value) for get in getters]


def _register(codecs: Iterable[Codec]) -> None:
    for codec in codecs:
        _BY_TYPE[codec.kind] = _BY_TAG[tag_of(codec.kind)] = codec


_BY_TYPE: dict[type, Codec] = {}
_BY_TAG: dict[str, Codec] = {}


# The built-in types. The functions name the base's own methods, which a subclass may have replaced.


def _pairs(parts: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(parts[::2], parts[1::2], strict=True)


def _split_dict(mapping: Any) -> Iterable[Any]:
    """Return the keys and values in alternation."""
    return chain.from_iterable(dict.items(mapping))


def _fill_dict(mapping: Any, parts: list[Any]) -> None:
    dict.clear(mapping)
    dict.update(mapping, _pairs(parts))


def _fill_ordered_dict(mapping: Any, parts: list[Any]) -> None:
    OrderedDict.clear(mapping)
    for key, value in _pairs(parts):
        OrderedDict.__setitem__(mapping, key, value)


def _split_ordered_dict(mapping: Any) -> Iterable[Any]:
    return [part for key in OrderedDict.__iter__(mapping) for part in (key, dict.__getitem__(mapping, key))]


_DEFAULT_FACTORY = vars(defaultdict)["default_factory"]


def _fill_defaultdict(mapping: Any, parts: list[Any]) -> None:
    _DEFAULT_FACTORY.__set__(mapping, parts[0])
    _fill_dict(mapping, parts[1:])


def _fill_set(target: Any, items: list[Any]) -> None:
    """Fill a set so that it iterates in the order of `items` if possible, since some tests depend on that."""
    set.clear(target)
    set.update(target, items)
    if list(map(id, set.__iter__(target))) != list(map(id, items)):
        # A set's order depends on the size of its table. Filling from a set sizes it at once, like a literal.
        contents = set(target)
        set.clear(target)
        set.update(target, contents)


def _fill_deque(target: Any, parts: list[Any]) -> None:
    deque.__init__(target, parts[1:], parts[0])


def _to_text(data: Any) -> list[str]:
    return [b64encode(data).decode()]


def _with_fold(kind: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *parts: kind(*parts[:-1], fold=parts[-1])


def _build_timezone(offset: timedelta, name: str) -> timezone:
    return timezone(offset) if str(timezone(offset)) == name else timezone(offset, name)


_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_SUBCLASSABLE = [
    Codec(int, lambda value: [int.__int__(value)], int),
    Codec(float, lambda value: [float.__float__(value)], float),
    Codec(str, lambda value: [str.__str__(value)], str),
    Codec(bytes, _to_text, b64decode),
    Codec(complex, attributes("real", "imag"), complex),
    Codec(Decimal, lambda value: [Decimal.__str__(value)], Decimal),
    Codec(tuple, tuple.__iter__, lambda *items: items),
    Codec(frozenset, frozenset.__iter__, lambda *items: frozenset(items)),
    Codec(date, attributes(*_DATE), date),
    Codec(datetime, attributes(*_DATE, *_TIME), _with_fold(datetime)),
    Codec(timedelta, attributes("days", "seconds", "microseconds"), timedelta),
    Codec(list, list.__iter__, list, lambda target, items: list.__setitem__(target, slice(None), items)),
    Codec(set, set.__iter__, set, _fill_set),
    Codec(dict, _split_dict, dict, _fill_dict),
    Codec(Counter, _split_dict, Counter, _fill_dict),
    Codec(OrderedDict, _split_ordered_dict, OrderedDict, _fill_ordered_dict),
    Codec(
        defaultdict,
        lambda mapping: [_DEFAULT_FACTORY.__get__(mapping), *_split_dict(mapping)],
        defaultdict,
        _fill_defaultdict,
    ),
    Codec(
        deque,
        lambda items: [vars(deque)["maxlen"].__get__(items), *deque.__iter__(items)],
        deque,
        _fill_deque,
        has_own_parts=False,
    ),
]
# An instance of a subclass of one of these crosses as a proxy that also holds a copy of its contents.
SUBCLASSABLE = frozenset(codec.kind for codec in _SUBCLASSABLE)
_register(_SUBCLASSABLE)
_register(
    [
        Codec(type(NotImplemented), lambda _: (), lambda: NotImplemented),
        Codec(type(...), lambda _: (), lambda: ...),
        Codec(range, attributes("start", "stop", "step"), range),
        Codec(slice, attributes("start", "stop", "step"), slice),
        Codec(Fraction, attributes("numerator", "denominator"), Fraction),
        Codec(Pattern, attributes("pattern", "flags"), compile_pattern),
        Codec(time, attributes(*_TIME), _with_fold(time)),
        Codec(timezone, lambda zone: [zone.utcoffset(None), str(zone)], _build_timezone),
        Codec(type({}.keys()), list, lambda *keys: dict.fromkeys(keys).keys()),
        Codec(type({}.values()), list, lambda *values: dict(enumerate(values)).values()),
        Codec(type({}.items()), list, lambda *pairs: dict(pairs).items()),
        Codec(
            MappingProxyType, lambda mapping: mapping.items(), lambda *pairs: MappingProxyType(dict(pairs))
        ),
        Codec(
            bytearray,
            _to_text,
            bytearray,
            lambda target, parts: target.__setitem__(slice(None), b64decode(parts[0])),
            has_own_parts=False,
        ),
    ]
)


# The types of modules that are imported only when one of their values crosses


def _by_text(module: str, *names: str) -> list[Codec]:
    """Return the codecs of types that are rebuilt from their `str`."""
    kinds = [getattr(import_module(module), name) for name in names]
    return [Codec(kind, lambda value: [str(value)], kind) for kind in kinds]


def _array_codecs() -> list[Codec]:
    array = import_module("array").array

    def fill(target: Any, items: list[Any]) -> None:
        target[:] = array(target.typecode, items)

    return [Codec(array, list, array, fill, attributes("typecode"), has_own_parts=False)]


def _pytz_codecs() -> list[Codec]:
    pytz = import_module("pytz")

    def split(zone: Any) -> list[Any]:
        return [zone.zone, zone._utcoffset, zone._dst, zone._tzname]

    return [
        Codec(pytz.tzinfo.DstTzInfo, split, lambda name, *period: pytz.timezone(name)._tzinfos[period]),
        Codec(pytz.tzinfo.BaseTzInfo, attributes("zone"), pytz.timezone),
        Codec(pytz._FixedOffset, attributes("_minutes"), pytz.FixedOffset),
    ]


_ADDRESSES = [f"IPv{version}{kind}" for version in "46" for kind in ("Address", "Interface", "Network")]
_LIBRARIES: dict[str, Callable[[], list[Codec]]] = {
    "array": _array_codecs,
    "ipaddress": lambda: _by_text("ipaddress", *_ADDRESSES),
    "pathlib": lambda: _by_text("pathlib", "PosixPath", "PurePosixPath", "PureWindowsPath"),
    "pytz": _pytz_codecs,
    "uuid": lambda: _by_text("uuid", "UUID"),
    "zoneinfo": lambda: _by_text("zoneinfo", "ZoneInfo"),
    "numpy": lambda: import_module(f"{__package__}.numpy_copies").CODECS,
    "pandas": lambda: import_module(f"{__package__}.pandas_copies").CODECS,
}


def _load_library(name: str) -> None:
    if name in _LIBRARIES:
        _register(_LIBRARIES[name]())
        _LIBRARIES.pop(name, None)
