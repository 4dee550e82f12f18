"""Turning objects into JSON data for the other process, and back.

A scalar stands for itself. Anything else is a list that starts with a tag:

- `["builtins.tuple", *parts]`, or the tag of another immutable type in `copies`
- `["shared", key, tag, *shape]`: a mutable value, whose contents are among the message's updates
- `["object", key, class, detail, *parts]`: an object of the sender's, with the parts of its built-in base
- `["coroutine", key]`, `["class", key]`: the same for a coroutine, and for a class that has been described
- `["original", key]`: an object of the receiver's
- `["type", name]`: a built-in class
- `["global", module, name]`: a module, or a library's function or class. Only the tests may send this.

A *twin* is a class that the prompt defines, so that each side has its own. Its instances are copied.
"""

import builtins
from abc import ABCMeta
from contextlib import suppress
from enum import Enum
from importlib import import_module
from itertools import count
from sys import modules
from types import (
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    MappingProxyType,
    ModuleType,
    TracebackType,
    new_class,
)
from typing import Any

from rl_rewards.rewards.code.inside.bridge import copies, proxies
from rl_rewards.rewards.code.inside.bridge.copies import SCALARS, SUBCLASSABLE, Codec
from rl_rewards.rewards.code.inside.bridge.proxies import Mirror, Origin, origin_of, own_members
from rl_rewards.rewards.code.inside.bridge.sharing import SharedValues

OWN_MODULES = ("solution", "test_solution", "__main__")
# No class of these packages is ever taken for the real one. The program could otherwise raise the signal
# that skips a test, or pass an object off as a matcher.
_HARNESS = ("unittest", "pytest", "_pytest", "pluggy", "doctest", "bdb", "rl_rewards")
_EXCEPTION_FIELDS = (
    *("errno", "strerror", "filename", "filename2", "code", "value", "msg", "lineno", "offset", "text"),
    *("name", "encoding", "object", "start", "end", "reason", "__cause__"),
)
_BUILTIN_TYPES = {
    name: kind
    for name, kind in [*vars(builtins).items(), ("NoneType", type(None))]
    if isinstance(kind, type)
    and kind.__name__ == name
    and (kind in (object, bool, type(None)) or issubclass(kind, BaseException) or copies.is_copied(kind))
}


class Translator:
    def __init__(self, endpoint: Any, holds_tests: bool) -> None:
        self._endpoint, self._holds_tests = endpoint, holds_tests
        self.twins: dict[str, type] = {}
        self.arrived: set[int] = set()  # These are the ids of the proxies that messages have mentioned.
        self._named: set[int] = set()  # These are the ids of the globals that the tests have sent.
        self._exported: dict[str, Any] = {}
        self._export_keys: dict[int, str] = {}
        self._imported: dict[str, Any] = {}
        self._import_keys: dict[int, str] = {}
        self.number_keys_from(0)
        self.forget_peer()

    def number_keys_from(self, pid: int) -> None:
        """The program's keys start with its pid, so that a proxy from before a restart finds nothing."""
        self._keys = map(f"{pid}.{{}}".format, count())

    def forget_peer(self) -> None:
        """Start afresh with a new process on the other side."""
        self._shared = SharedValues(self._encode_all)
        self._described: set[str] = set()
        self._descriptions: list[list[Any]] = []

    def pack(self, values: list[Any], syncs: bool, may_release: bool) -> list[Any]:
        """Encode values. With `syncs`, add the changes to every value that was shared before."""
        encoded = self._encode_all(values)
        released = self._shared.find_changes(may_release) if syncs else []
        updates = self._shared.take_updates()
        descriptions, self._descriptions = self._descriptions, []
        return [descriptions, encoded, updates, released]

    def unpack(self, descriptions: list[Any], encoded: list[Any], updates: list[Any], released: Any) -> Any:
        for description in descriptions:
            self._define_class(*description)
        values = self._decode_all(encoded)
        contents = []
        for reference, parts in updates:
            self._decode(reference)
            contents.append((reference[1], self._decode_all(parts)))
        for key, parts in reversed(contents):  # A set or a dict can hash its items only once they are filled.
            self._shared.fill(key, parts)
        for key in released:
            self._shared.release(key)
        return values

    def export(self, value: Any, key: str | None = None) -> str:
        """Let the other side refer to an object. Return the key by which it does so."""
        if id(value) not in self._export_keys:
            key = key or next(self._keys)
            self._export_keys[id(value)] = key
            self._exported[key] = value
        return self._export_keys[id(value)]

    def is_exported(self, value: Any) -> bool:
        return id(value) in self._export_keys

    def is_imported(self, value: Any) -> bool:
        return id(value) in self._import_keys

    @property
    def has_exports(self) -> bool:
        return bool(self._exported)

    def native(self, mirror: type) -> type | None:
        """Return this process's own class for the one that a mirror stands for, if it has one."""
        origin = origin_of(mirror)
        if origin is None or origin.module.partition(".")[0] in _HARNESS:
            return None
        if origin.module in OWN_MODULES:
            return self.twins.get(origin.name)
        found = _find_global(origin.module, origin.name)
        if origin.module == "builtins" and found is None:  # Such a class as `generator` is named elsewhere.
            kinds = vars(modules["types"]).values()
            found = next((k for k in kinds if type(k) is type and k.__name__ == origin.name), None)
        return found if isinstance(found, type) else None

    # Encoding

    def _encode_all(self, values: list[Any]) -> list[Any]:
        if SCALARS.issuperset(map(type, values)):  # This shortcut makes long flat lists fast.
            return values
        return [value if type(value) in SCALARS else self._encode(value) for value in values]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._import_keys:
            return ["original", self._import_keys[id(value)]]
        if reference := self._shared.reference_to(value):
            return reference
        codec = copies.codec_for(kind)
        if codec and (codec.kind is kind or codec.kind not in SUBCLASSABLE):
            tag = copies.tag_of(codec.kind)
            if codec.fill:
                return self._share(value, codec, tag, *self._encode_all(list(codec.shape(value))))
            return [tag, *self._encode_all(list(codec.split(value)))]
        if self._holds_tests and (name := global_name(value)):
            self._named.add(id(value))
            return ["global", *name]
        if issubclass(kind, type):
            return self._encode_class(value)
        if kind in (FrameType, TracebackType) or (kind is CodeType and self._holds_tests):
            return None  # These lead to the tests' variables and constants.
        if kind is CoroutineType:
            return ["coroutine", self.export(value)]
        if codec is None and self.twins.get(kind.__name__) is kind and is_plain_class(kind):
            return self._share(value, _twin_codec(kind), "twin", kind.__name__)
        return self._encode_object(value, codec)

    def _share(self, value: Any, codec: Codec, *description: Any) -> list[Any]:
        reference = ["shared", next(self._keys), *description]
        self._shared.add(value, codec, reference, is_ours=True)
        return reference

    def _encode_object(self, value: Any, base: Codec | None) -> list[Any]:
        detail = None
        if issubclass(type(value), Enum):
            detail = value._value_
        elif issubclass(type(value), BaseException):
            detail = _exception_fields(value)
        reference = [
            "object",
            self.export(value),
            self._encode_class(type(value)),
            *self._encode_all([detail]),
        ]
        if base and base.fill:
            self._shared.add(value, base, reference, is_ours=True)
        elif base:
            reference += self._encode_all(list(base.split(value)))
        return reference

    def _encode_class(self, kind: type) -> list[Any]:
        if id(kind) in self._import_keys:
            return ["original", self._import_keys[id(kind)]]
        if _BUILTIN_TYPES.get(kind.__name__) is kind:
            return ["type", kind.__name__]
        key = self.export(kind)
        if kind is FunctionType and key not in self._described:  # Every sample has one, so it is kept short.
            self._described.add(key)
            self._descriptions.append([key, "builtins", "function", [], ["__call__"], [], None, False])
        if key not in self._described:
            self._described.add(key)
            is_subclass = type(kind) is Mirror  # A test has derived it from one of the program's classes.
            bases = list(map(self._encode if is_subclass else self._encode_class, kind.__bases__))
            members = own_members(kind)
            names = [name for name in members if type(name) is str and members[name] is not None]
            if is_subclass:
                names = [name for name in members if name[:2] != "__" or callable(members[name])]
            disabled = [name for name in proxies.SPECIAL_METHODS if members.get(name, ...) is None]
            doc = kind.__doc__ if type(kind.__doc__) is str and not self._holds_tests else None
            facts = [str(kind.__module__), kind.__qualname__, bases, names, disabled, doc, is_subclass]
            self._descriptions.append([key, *facts])
        return ["class", key]

    # Decoding

    def _decode_all(self, encoded: list[Any]) -> list[Any]:
        if SCALARS.issuperset(map(type, encoded)):
            return encoded
        return [data if type(data) in SCALARS else self._decode(data) for data in encoded]

    def _decode(self, data: list[Any]) -> Any:
        match data:
            case ["shared", key, tag, *shape]:
                value = self._shared.value_of(key)
                if value is None:
                    codec = _twin_codec(self.twins[shape.pop()]) if tag == "twin" else copies.codec_named(tag)
                    value = codec.build(*self._decode_all(shape))
                    self._shared.add(value, codec, data, is_ours=False)
                return value
            case ["original", key]:
                return self._exported.get(key)
            case ["object", key, kind, *parts]:
                value = self._imported[key] if key in self._imported else self._new_object(key, kind, parts)
                self.arrived.add(id(value))
                return value
            case ["type", name]:
                return _BUILTIN_TYPES[name]
            case ["class", key]:
                return self._real_class(self._imported[key])
            case ["coroutine", key]:
                return self._endpoint.await_remotely(self._import(key, object()))
            case ["global", module, name] if not self._holds_tests:
                import_module(module)
                return _find_global(module, name)
        codec = copies.codec_named(data[0])
        assert not codec.fill
        return codec.build(*self._decode_all(data[1:]))

    def _import(self, key: str, value: Any) -> Any:
        self._imported[key] = value
        self._import_keys[id(value)] = key
        return value

    def _real_class(self, mirror: type) -> type:
        """Return our own class in place of a mirror, if it is data or the tests have named it."""
        native = self.native(mirror)
        if native and (issubclass(native, BaseException) or native in self.twins.values()):
            return native
        return native if native and (copies.is_copied(native) or id(native) in self._named) else mirror

    def _new_object(self, key: str, encoded_class: list[Any], encoded_parts: list[Any]) -> Any:
        kind = (
            self._imported[encoded_class[1]] if encoded_class[0] == "class" else self._decode(encoded_class)
        )
        detail, *parts = self._decode_all(encoded_parts)
        native = self.native(kind)
        if native and issubclass(native, Enum):
            return native(detail)
        if native and issubclass(native, tuple) and native in self.twins.values():
            return tuple.__new__(native, parts)
        if issubclass(native or kind, BaseException):
            return self._import(key, _build_exception(native or kind, detail))
        if kind is not object and type(kind) is not Mirror:
            raise TypeError("the class of a proxy must be a mirror")
        base = copies.codec_for(kind) if kind is not object else None
        if base is None or base.kind not in SUBCLASSABLE:
            return self._import(key, object.__new__(kind))
        proxy = self._import(key, copies.build_as(kind, base, parts))
        if base.fill:
            self._shared.add(proxy, base, ["original", key], is_ours=False)
        return proxy

    def _define_class(self, key: str, module: str, name: str, encoded_bases: list[Any], *facts: Any) -> None:
        names, disabled, doc, is_subclass = facts
        if key in self._imported:  # A new process describes its classes again.
            return
        if is_subclass and not self._holds_tests:
            bases = tuple(self._decode_all(encoded_bases))
            # Making a class may look at its members, which can be forwarded only once it has its key.
            members = dict.fromkeys(names, lambda: None) | dict.fromkeys(disabled)
            subclass = new_class(name.rpartition(".")[2], bases, None, lambda new: new.update(members))
            proxies.forward_members(self._endpoint, self._import(key, subclass), names)
            return
        mirror_bases = [base for base in map(self._base_for_mirror, encoded_bases) if base]
        origin = Origin(self._endpoint, module, name)
        mirror = self._import(key, proxies.make_mirror(origin, mirror_bases, names, disabled, doc))
        native = self.native(mirror)
        if isinstance(native, ABCMeta) and module in ("collections.abc", "numbers"):
            native.register(mirror)

    def _base_for_mirror(self, encoded: list[Any]) -> type | None:
        """A mirror inherits real code only from exceptions and from the built-in types that are copied."""
        base = self._decode(encoded)
        if base in SUBCLASSABLE or origin_of(base) or issubclass(base, BaseException):
            return base
        return self._imported[encoded[1]] if encoded[0] == "class" else None


def global_name(value: Any) -> tuple[str, str] | None:
    """Return the module and the name under which the other process can import a value, if there are any."""
    if type(value) is ModuleType:
        module, name = value.__name__, ""
    elif issubclass(type(value), type) or type(value).__name__.endswith(("function", "method", "ufunc")):
        module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    else:
        return None
    if type(module) is not str or module in OWN_MODULES or module.partition(".")[0] in _HARNESS:
        return None
    return (module, name) if _find_global(module, name) is value else None


def is_plain_class(kind: Any) -> bool:
    """Tell whether a class's instances are wholly described by their `__dict__`."""
    return isinstance(kind, type) and kind.__dictoffset__ != 0 and not issubclass(kind, Enum | BaseException)


def _find_global(module: str, name: str) -> Any:
    """Look a name up without importing anything or running any code."""
    found: Any = modules.get(module)
    for part in filter(None, name.split(".")):
        members = getattr(found, "__dict__", None)
        found = (
            members.get(part) if isinstance(members, dict | MappingProxyType) else None
        )  # It may be remote.
    return found


def _twin_codec(kind: type) -> Codec:
    def fill(instance: Any, parts: list[Any]) -> None:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        vars(instance).clear()
        # An attribute must not hide a method, which the tests trust.
        vars(instance).update(pair for pair in pairs if not callable(getattr(kind, pair[0], None)))

    def split(instance: Any) -> list[Any]:
        return [part for pair in vars(instance).items() for part in pair]

    return Codec(kind, split, lambda: object.__new__(kind), fill)


def _exception_fields(error: BaseException) -> tuple[Any, ...]:
    """Return the arguments, and then each field's name and value."""
    fields = {name: value for name, value in vars(error).items() if not name.startswith("__")}
    for name in _EXCEPTION_FIELDS:
        with suppress(AttributeError):
            member = proxies.find_member(type(error), name)
            if type(member).__name__.endswith("_descriptor") and member.__get__(error) is not None:
                fields[name] = member.__get__(error)
    return (error.args, *fields.items())


def _build_exception(kind: Any, fields: tuple[Any, ...]) -> BaseException:
    arguments, *named = fields
    error = kind.__new__(kind, *arguments)
    for name, value in [("args", arguments), *named]:
        if name == "__cause__" or not (name.startswith("__") or _is_method(kind, name)):
            with suppress(AttributeError, TypeError):
                object.__setattr__(error, name, value)
    return error


def _is_method(kind: type, name: str) -> bool:
    return any(callable(own_members(base).get(name)) for base in kind.__mro__)
