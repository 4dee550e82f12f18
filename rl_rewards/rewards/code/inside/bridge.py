"""Calls between the tests and the program. Plain values are copied, and the rest stay behind as handles."""

import operator
import os
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from rl_rewards.rewards.code.inside import values
from rl_rewards.rewards.code.inside.wire import Wire

_UNARY: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (bool, len, iter, next, reversed, str, repr, int, float, hash, abs)},
    **{name: getattr(operator, name) for name in ("neg", "invert", "index")},
}
# With a plain operand, these would show the program an expected value and let it choose the outcome.
_BETWEEN_HANDLES = ("lt", "le", "gt", "ge", "add", "sub", "truediv", "floordiv", "mod", "matmul", "and", "or")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_UNARY,
    **{name: getattr(operator, f"__{name}__") for name in _BETWEEN_HANDLES},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "mul")},
    "getattr": getattr,
    "setattr": setattr,
    "rmul": lambda target, factor: factor * target,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "enter": lambda target: target.__enter__(),
    "call": lambda target, names, *given: target(
        *given[len(names) :], **dict(zip(names, given, strict=False))
    ),
    "equal": lambda a, b: bool(a == b) and not _equals_anything(a),
}


def _equals_anything(value: Any) -> bool:
    try:
        return bool(value == object())
    except Exception:
        return False


class Handle:
    """An object on the other side. It never equals a value on this one."""

    __slots__ = ("_bridge_", "_key_")

    def __init__(self, bridge: "Bridge", key: str) -> None:
        object.__setattr__(self, "_bridge_", bridge)
        object.__setattr__(self, "_key_", key)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._bridge_.ask("call", self, tuple(named), *named.values(), *arguments)

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for such names, as numpy does for __array_ufunc__, to hand over a comparison.
        if name.startswith(("__", "_pytest")) and name not in ("__name__", "__doc__", "__dict__"):
            raise AttributeError(name)
        return self._bridge_.ask("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Handle and self._bridge_.ask("equal", self, other) is True)

    def __exit__(self, *error: object) -> None:
        self._bridge_.ask("getattr", self, "__exit__")(None, None, None)

    def __deepcopy__(self, memo: object) -> Any:
        return self._bridge_.ask("deepcopy", self)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Handle, *operands: Any) -> Any:
        if name in _BETWEEN_HANDLES and type(operands[0]) is not Handle:
            return NotImplemented
        return self._bridge_.ask(name, self, *operands)

    return method


for _name in _OPERATIONS.keys() - {"getattr", "call", "equal"}:
    setattr(Handle, f"__{_name}__", _forwarded(_name))


class Bridge:
    """One side's end. While it waits for an answer, it answers the other side's own questions."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.operations = dict(_OPERATIONS)
        self.raised: BaseException | None = None  # the last exception that came across
        self._prefix = f"{os.getpid()}."  # so that a handle from before a restart finds nothing
        self._lent: dict[str, Any] = {}
        self._keys: dict[int, str] = {}
        self._borrowed: dict[str, Any] = {}

    def ask(self, operation: str, *operands: Any) -> Any:
        self.send(["ask", operation, [self._encode(operand) for operand in operands]])
        while True:
            kind, content = self.receive(operands)
            if kind == "return":
                return content
            if kind == "ask":
                self.answer(*content)
                continue
            if isinstance(content, StopIteration) and operation != "next":
                content = RuntimeError("StopIteration")  # which would quietly end a test's own loop
            self.raised = content
            raise content

    def answer(self, operation: str, sent: list[Any], operands: list[Any]) -> None:
        try:
            result = self.perform(operation, operands)
            places = [n for n, operand in enumerate(operands) if values.is_mutable(operand)]
            same = [n for n in places if operands[n] is result]
            changed = [[n, now] for n in places if (now := self._encode(operands[n])) != sent[n]]
            reply = ["operand", same[0], changed] if same else ["return", self._encode(result), changed]
        except (Exception, SystemExit) as error:
            arguments = error.args if all(type(a) in (str, int) for a in error.args) else (str(error),)
            reply = ["raise", self._encode(type(error)), self._encode(arguments)]
        self.send(reply)

    def perform(self, operation: str, operands: list[Any]) -> Any:
        return self.operations[operation](*operands)

    def send(self, message: list[Any]) -> None:
        self.wire.send(message)

    def receive(self, operands: tuple[Any, ...] = ()) -> tuple[str, Any]:
        """The next message, decoded. What the call changed in `operands` is changed here too."""
        kind, first, second = self.wire.receive()
        if kind == "ask":
            return kind, (str(first), second, [self._decode(operand) for operand in second])
        if kind == "raise":
            error_type = self._decode(first)
            if not issubclass(error_type, Exception | SystemExit):
                raise TypeError("not an exception")
            error = error_type.__new__(error_type)
            error.args = self._decode(second)
            if isinstance(error, SyntaxError) and error.args:
                error.msg = error.args[0]  # which it shows instead
            return kind, error
        for place, now in second:
            if values.is_mutable(operands[place]):
                values.overwrite(operands[place], self._decode(now))
        return "return", operands[first] if kind == "operand" else self._decode(first)

    @property
    def has_lent(self) -> bool:
        return bool(self._lent)

    def lend(self, value: Any, key: str | None = None) -> str:
        if id(value) not in self._keys:
            self._keys[id(value)] = key or f"{self._prefix}{len(self._lent)}"
            self._lent[self._keys[id(value)]] = value
        return self._keys[id(value)]

    async def _awaited(self, coroutine: Handle) -> Any:
        """asyncio takes only a real coroutine. Awaiting this one runs the other side's to its end."""
        return self.ask("await", coroutine)

    def _encode(self, value: Any) -> Any:
        return values.encode(value, self._encode_object)

    def _decode(self, data: Any) -> Any:
        return values.decode(data, self._decode_object)

    def _encode_object(self, value: Any) -> list[Any]:
        if type(value) is Handle:
            return ["yours", value._key_]
        if type(value) is CoroutineType:
            return ["coroutine", self.lend(value)]
        if not (isinstance(value, type) and issubclass(value, BaseException)):
            return ["mine", self.lend(value)]
        if "_key_" in vars(value):
            return ["yours", vars(value)["_key_"]]
        if values.known_error(value.__module__, value.__name__) is value:
            return ["known error", value.__module__, value.__name__]
        base = value.__base__ if issubclass(value, Exception) else Exception
        return ["new error", self.lend(value), value.__name__, self._encode_object(base)]

    def _decode_object(self, tag: str, key: str, *parts: Any) -> Any:
        if tag == "yours":
            return self._lent.get(key)
        if tag == "coroutine":
            return self._awaited(Handle(self, key))
        if tag == "known error":
            return values.known_error(key, parts[0]) or Exception
        if key not in self._borrowed:
            if tag == "mine":
                self._borrowed[key] = Handle(self, key)
            elif issubclass(parts[1], Exception):
                self._borrowed[key] = type(parts[0], (parts[1],), {"_key_": key})
        return self._borrowed[key]
