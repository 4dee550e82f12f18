"""What the program may do with an object that a test has passed to it: use it, but not look inside it."""

from sys import modules
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from rl_rewards.rewards.code.inside.bridge.proxies import SPECIAL_METHODS, Mirror, origin_of
from rl_rewards.rewards.code.inside.bridge.translator import OWN_MODULES, Translator

_NAMES = ("__name__", "__qualname__", "__module__")
_NAMED_TUPLE_API = ("_asdict", "_fields", "_make", "_replace")
_SIGNATURE_FACTS = ("co_flags", "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_varnames")


def check_request(translator: Translator, operation: str, operands: list[Any]) -> None:
    """Raise unless the program may ask for this."""
    target = operands[0]
    if not translator.is_exported(target):
        raise TypeError("the object is not the tests' own")
    # A library's class was only described to the program. With `attrgetter`, it could read anything.
    if isinstance(target, type) and target.__module__ not in OWN_MODULES:
        raise AttributeError(operation)
    match operation, operands[1:]:
        case "getattr", [name]:
            is_allowed = type(name) is str and (_is_public(target, name) or name in _NAMES)
        case "setattr" | "delattr", [name, *_]:
            is_allowed = type(name) is str and _is_public(target, name) and _may_change(target, name)
        case "member", [name, _]:  # A test's subclass of the program's class is there to be called by it.
            is_allowed = type(target) is Mirror and not origin_of(target)
        case "invoke", [name, None, _, _]:
            is_allowed = type(name) is str and name in SPECIAL_METHODS
        case _:
            name, is_allowed = (
                operation,
                operation in ("dir", "copy", "deepcopy", "await", "array", "subscript"),
            )
    if not is_allowed:
        raise AttributeError(name)


def censored_attribute(target: Any, name: Any) -> Any:
    """Return a harmless version of a special attribute that `functools` or `inspect` reads, or else `...`."""
    if name == "__dict__" and not isinstance(target, type):
        return {key: value for key, value in target.__dict__.items() if _is_public(target, key)}
    if name == "__doc__":
        return None
    if type(target) not in (FunctionType, MethodType):
        return ...
    if name == "__code__":
        return SimpleNamespace(**{fact: getattr(target.__code__, fact) for fact in _SIGNATURE_FACTS})
    if name == "__defaults__":
        return (None,) * len(target.__defaults__ or ())
    if name == "__annotations__":
        return dict(target.__annotations__)
    return {} if name == "__kwdefaults__" else ...


def _is_public(target: Any, name: str) -> bool:
    if _is_instance(target, "unittest.case", "TestCase"):
        return False
    if _is_instance(target, "unittest.mock", "NonCallableMock"):
        # These hold what the mock is to return and how it was called, which the test will check.
        is_bookkeeping = hasattr(modules["unittest.mock"].NonCallableMock, name) or name == "method_calls"
        return not (is_bookkeeping or name.startswith(("__", "_mock", "_spec", "assert", "await_")))
    if type(target) is FunctionType and "mock" in vars(target):  # `autospec` puts the same on a function.
        return False
    return not name.startswith("_") or (issubclass(type(target), tuple) and name in _NAMED_TUPLE_API)


def _may_change(target: Any, name: str) -> bool:
    """The program may set an object's data, but not replace a method that the test may call."""
    return not isinstance(target, type) and not callable(getattr(type(target), name, None))


def _is_instance(value: Any, module: str, name: str) -> bool:
    return module in modules and issubclass(type(value), getattr(modules[module], name))
