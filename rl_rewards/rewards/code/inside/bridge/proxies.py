"""Stand-ins for the other process's objects.

A class of the other side is mirrored by a real class here, with the same name, bases and special methods. So
`isinstance`, `except`, `super` and subclassing work as usual. Its instances are the proxies. If the class
extends a built-in type, so does its mirror, and a proxy then holds a copy of the contents.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from rl_rewards.rewards.code.inside.bridge import copies

_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_PROTOCOLS = """call eq ne lt le gt ge hash bool str repr format bytes fspath int float complex index round
trunc floor ceil abs neg pos invert len iter next reversed contains getitem setitem delitem missing enter exit
aiter anext aenter aexit"""
ARITHMETIC = frozenset(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r", "i"))
SPECIAL_METHODS = ARITHMETIC | {f"__{name}__" for name in _PROTOCOLS.split()}

# Other special attributes are not forwarded. Libraries look for some, as numpy does for __array_ufunc__, and
# would then let the program make a comparison.
_CLASS_ATTRIBUTES = frozenset(
    ("__members__", "__dataclass_fields__", "__annotations__", "__slots__", "__abstractmethods__")
)
_INSTANCE_ATTRIBUTES = _CLASS_ATTRIBUTES | {
    *("__name__", "__qualname__", "__module__", "__doc__", "__dict__", "__wrapped__", "__self__", "__func__"),
    *("__code__", "__defaults__", "__kwdefaults__", "__version__", "__all__"),
}

# A mirror forwards `__dict__`, so its own members are read through the descriptor.
own_members: Callable[[type], Any] = vars(type)["__dict__"].__get__


class Origin(NamedTuple):
    """Where a mirror's class is, and what it is called there."""

    endpoint: Any
    module: str
    name: str


class Forwarded:
    """A member of a class, which is looked up in the other process."""

    __slots__ = ("_endpoint", "_name", "_owner")

    def __init__(self, endpoint: Any) -> None:
        self._endpoint = endpoint

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        if instance is None or self._name not in SPECIAL_METHODS or not isinstance(self._owner, Mirror):
            return self._endpoint.request("member", self._owner, self._name, instance)
        # A subclass on this side may be calling `super`, so the search must start at this class.
        start = None if origin_of(type(instance)) else self._owner
        return partial(self._endpoint.operate, instance, self._name, start)


class _Namespace(Mapping[str, Any]):
    """The `__dict__` of a remote class or module. Patching tools take from it what they will restore."""

    def __init__(self, look_up: Callable[[str], Any], names: Callable[[], list[str]]) -> None:
        self._look_up, self._names = look_up, names

    def __getitem__(self, name: str) -> Any:
        return self._look_up(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())


class Mirror(type):
    """The metaclass of mirrors, and so of any subclass that a test derives from one."""

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        return _endpoint_of(cls).operate(cls, "__call__", None, *arguments, **keywords)

    def __getattribute__(cls, name: str) -> Any:
        if name == "__dict__" and (origin := origin_of(cls)) and origin.endpoint.holds_tests:
            request = origin.endpoint.request
            return _Namespace(partial(request, "own member", cls), partial(request, "own names", cls))
        if _is_local(cls, name, _CLASS_ATTRIBUTES):
            return type.__getattribute__(cls, name)
        return _endpoint_of(cls).request("getattr", cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        if origin_of(cls):
            _endpoint_of(cls).request("setattr", cls, name, value)
        else:
            type.__setattr__(cls, name, value)

    def __delattr__(cls, name: str) -> None:
        _endpoint_of(cls).request("delattr", cls, name)

    def __instancecheck__(cls, value: Any) -> bool:
        native = _endpoint_of(cls).translator.native(cls)
        return cls in type(value).__mro__ or (native is not None and isinstance(value, native))

    def __bool__(cls) -> bool:
        return True

    # An enumeration has these, and a generic class the last.

    def __iter__(cls) -> Any:
        return _endpoint_of(cls).operate(cls, "__iter__", None)

    def __len__(cls) -> int:
        return _endpoint_of(cls).operate(cls, "__len__", None)

    def __getitem__(cls, key: Any) -> Any:
        return _endpoint_of(cls).request("subscript", cls, key)


def origin_of(kind: Any) -> Origin | None:
    """Return a mirror's origin, or None for any other class."""
    return own_members(kind).get("_origin_") if type(kind) is Mirror else None


def is_proxy(value: Any) -> bool:
    return type(type(value)) is Mirror


def is_subclass(kind: Any, classes: Any) -> bool:
    """Do as `issubclass`, but know that a mirror's base may stand for a library's class, such as `Enum`."""
    if issubclass(kind, classes):
        return True
    natives = (
        origin.endpoint.translator.native(base) for base in kind.__mro__ if (origin := origin_of(base))
    )
    return any(native and issubclass(native, classes) for native in natives)


def is_instance(value: Any, classes: Any) -> bool:
    return isinstance(value, classes) or (is_proxy(value) and is_subclass(type(value), classes))


def find_member(kind: type, name: str) -> Any:
    """Return a class's member as it is stored, or raise `AttributeError`."""
    for base in kind.__mro__:
        if name in own_members(base):
            return own_members(base)[name]
    raise AttributeError(name)


def forward_members(endpoint: Any, subclass: type, names: Iterable[str]) -> None:
    """Give the program's version of a test's subclass the members that the test defined."""
    for name in names:
        member = Forwarded(endpoint)
        member.__set_name__(subclass, name)
        setattr(subclass, name, member)


def make_mirror(origin: Origin, bases: list[type], names: list[str], disabled: list[str], doc: Any) -> type:
    forwarded = [name for name in names if name in SPECIAL_METHODS or name == "__init__" or name[:2] != "__"]
    members: dict[str, Any] = {name: Forwarded(origin.endpoint) for name in forwarded}
    members |= dict.fromkeys(SPECIAL_METHODS.intersection(disabled))  # A class sets `__hash__` to None, say.
    members |= _PROXY_METHODS | {name: _OPTIONAL_METHODS[name] for name in names if name in _OPTIONAL_METHODS}
    if "__array_interface__" in names:
        members["__array__"] = _to_array
    if (origin.module, origin.name) == ("builtins", "function"):
        members["__get__"] = _bind
    members |= {"_origin_": origin, "__module__": origin.module, "__qualname__": origin.name, "__doc__": doc}
    return Mirror(origin.name.rpartition(".")[2], tuple(bases), members)


def _endpoint_of(kind: type) -> Any:
    return find_member(kind, "_origin_").endpoint


def _is_local(kind: type, name: str, forwarded_specials: frozenset[str]) -> bool:
    """Tell whether an attribute is found on this side: in a built-in base, or in a test's subclass."""
    if name.startswith(("__", "_pytest")):
        return name not in forwarded_specials
    try:
        member = find_member(kind, name)
    except AttributeError:
        return False
    return type(member) is not Forwarded and hasattr(type(member), "__get__")


# The methods of a proxy


def _get_attribute(proxy: Any, name: str) -> Any:
    kind = type(proxy)
    if name == "__class__":  # Through this, `isinstance` knows a library's object, such as a generator.
        native = _endpoint_of(kind).translator.native(kind)
        # An object must not pass for data that is copied, which a library would compare in its own way.
        return kind if native is None or copies.codec_for(native) else native
    if _is_local(kind, name, _INSTANCE_ATTRIBUTES):
        return object.__getattribute__(proxy, name)
    return _endpoint_of(kind).request("getattr", proxy, name)


def _set_attribute(proxy: Any, name: str, value: Any) -> None:
    # Python keeps an exception's traceback in such an attribute, and libraries keep notes on a function.
    is_note = isinstance(proxy, BaseException) or not _endpoint_of(type(proxy)).holds_tests
    if is_note and name.startswith("__"):
        object.__setattr__(proxy, name, value)
    else:
        _endpoint_of(type(proxy)).request("setattr", proxy, name, value)


def _requesting(operation: str) -> Callable[..., Any]:
    return lambda proxy, *_: _endpoint_of(type(proxy)).request(operation, proxy)


def _to_array(proxy: Any, dtype: Any = None, copy: Any = None) -> Any:
    array = _endpoint_of(type(proxy)).request("array", proxy)
    return array if dtype is None else array.astype(dtype)


def _bind(function: Any, instance: Any, _: type | None = None) -> Any:
    return function if instance is None else MethodType(function, instance)


_PROXY_METHODS = {
    "__getattribute__": _get_attribute,
    "__setattr__": _set_attribute,
    "__delattr__": lambda proxy, name: _endpoint_of(type(proxy)).request("delattr", proxy, name),
    "__dir__": _requesting("dir"),
    "__copy__": _requesting("copy"),
    "__deepcopy__": _requesting("deepcopy"),
}
_OPTIONAL_METHODS = {
    "__array__": _to_array,
    "__await__": lambda proxy: _endpoint_of(type(proxy)).await_remotely(proxy).__await__(),
}


def remote_module(endpoint: Any, name: str) -> ModuleType:
    """Return a module whose attributes are those of the other process's module of that name."""

    def forward(operation: str, attribute: str, *value: Any) -> Any:
        return endpoint.request(operation, endpoint.request("import", name), attribute, *value)

    def look_up(attribute: str) -> Any:
        try:
            return getattr(module, attribute)
        except AttributeError:
            raise KeyError(attribute) from None

    class RemoteModule(ModuleType):
        __dict__ = _Namespace(look_up, lambda: endpoint.request("dir", endpoint.request("import", name)))  # type: ignore[assignment]

        def __dir__(self) -> Iterable[str]:
            return list(self.__dict__)

        def __getattr__(self, attribute: str) -> Any:
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            return forward("getattr", attribute)

        def __setattr__(self, attribute: str, value: Any) -> None:
            if attribute.startswith("__"):
                super().__setattr__(attribute, value)
            else:
                forward("setattr", attribute, value)

        def __delattr__(self, attribute: str) -> None:
            forward("delattr", attribute)

    module = RemoteModule(name)
    return module
