"""Remote calls between the test runner and the solution process.

A `Channel` carries messages, and an `Endpoint` on each side makes and answers calls over it. Plain values are
copied. Any other object stays in its own process, and the other side gets a `Proxy` for it.

Each message is a list of three items:

- `["request", operation, operands]`
- `["return", result, changes]`, where `changes` holds the index and new value of each changed operand
- `["return operand", index, changes]`, if the result is one of the mutable operands itself
- `["raise", exception class, arguments]`
"""

import json
import operator
import os
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from rl_rewards.rewards.code.inside import values
from rl_rewards.rewards.code.inside.limits import MAX_OUTPUT_BYTES

# These are looked up now, because a program may later replace the modules' attributes.
_read = os.read
_write = os.write
_to_json = json.JSONEncoder(check_circular=False).encode
_from_json = json.JSONDecoder().decode


class MessageTooLarge(Exception):
    pass


class Channel:
    """Sends and receives messages on a descriptor. Each has an 8-byte length, and then that many bytes.

    A non-blocking descriptor needs `wait`, which blocks until the descriptor is ready. Its argument is True
    for writing and False for reading.
    """

    def __init__(self, descriptor: int, wait: Callable[[bool], None] = lambda writing: None) -> None:
        self.descriptor = descriptor
        self._wait = wait
        self._buffer = bytearray()

    def send(self, message: Any) -> None:
        self.send_bytes(_to_json(message).encode())

    def receive(self, max_bytes: float = MAX_OUTPUT_BYTES) -> Any:
        return _from_json(self.receive_bytes(max_bytes).decode())

    def send_bytes(self, data: bytes) -> None:
        unsent = memoryview(len(data).to_bytes(8, "big") + data)
        while unsent:
            try:
                written = _write(self.descriptor, unsent)
                unsent = unsent[written:]
            except BlockingIOError:
                self._wait(True)

    def receive_bytes(self, max_bytes: float) -> bytearray:
        size = int.from_bytes(self._read_exactly(8), "big")
        if size > max_bytes:
            raise MessageTooLarge
        return self._read_exactly(size)

    def _read_exactly(self, size: int) -> bytearray:
        while len(self._buffer) < size:
            self._wait(False)
            chunk = _read(self.descriptor, min(max(size, 4096), 1 << 20))
            if not chunk:
                raise EOFError
            self._buffer += chunk
        data = self._buffer[:size]
        del self._buffer[:size]
        return data


class Endpoint:
    """One side of the connection. While it waits for a reply, it answers the other side's requests."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.operations = dict(_OPERATIONS)
        self.last_remote_error: BaseException | None = None
        # Keys start with the pid, so that a proxy from before a restart finds nothing.
        self._key_prefix = f"{os.getpid()}."
        self._exported: dict[str, Any] = {}
        self._key_by_id: dict[int, str] = {}
        self._imported: dict[str, Any] = {}

    def request(self, operation: str, *operands: Any) -> Any:
        """Have the other side perform an operation. Return its result, or raise its exception."""
        self.send(["request", operation, [self._encode(operand) for operand in operands]])
        while True:
            kind, content = self.receive(operands)
            if kind == "return":
                return content
            if kind == "request":
                self.handle_request(*content)
                continue
            error = content
            if isinstance(error, StopIteration) and operation != "next":
                error = RuntimeError("StopIteration")  # A StopIteration would quietly end a test's own loop.
            self.last_remote_error = error
            raise error

    def handle_request(self, operation: str, encoded_operands: list[Any], operands: list[Any]) -> None:
        """Perform an operation for the other side, and send the reply."""
        try:
            result = self.perform(operation, operands)
            changes = []
            result_index = None
            for index, operand in enumerate(operands):
                if not values.is_mutable(operand):
                    continue
                encoded = self._encode(operand)
                if encoded != encoded_operands[index]:
                    changes.append([index, encoded])
                if operand is result and result_index is None:
                    result_index = index
            if result_index is None:
                reply = ["return", self._encode(result), changes]
            else:
                reply = ["return operand", result_index, changes]
        except (Exception, SystemExit) as error:
            arguments = error.args
            if not all(type(argument) in (str, int) for argument in arguments):
                arguments = (str(error),)
            reply = ["raise", self._encode(type(error)), self._encode(arguments)]
        self.send(reply)

    def perform(self, operation: str, operands: list[Any]) -> Any:
        return self.operations[operation](*operands)

    def send(self, message: list[Any]) -> None:
        self.channel.send(message)

    def receive(self, operands: tuple[Any, ...] = ()) -> tuple[str, Any]:
        """Return the next message's kind and decoded content.

        `operands` belong to the pending request. Changes that the other side made to its copies are applied
        to them.
        """
        kind, first, second = self.channel.receive()
        if kind == "request":
            operation, encoded_operands = str(first), second
            decoded_operands = [self._decode(operand) for operand in encoded_operands]
            return "request", (operation, encoded_operands, decoded_operands)
        if kind == "raise":
            return "raise", self._decode_exception(first, second)
        result, changes = first, second
        for index, new_value in changes:
            if values.is_mutable(operands[index]):
                values.overwrite(operands[index], self._decode(new_value))
        if kind == "return operand":
            return "return", operands[result]
        return "return", self._decode(result)

    @property
    def has_exports(self) -> bool:
        return bool(self._exported)

    def export(self, value: Any, key: str | None = None) -> str:
        """Let the other side refer to an object. Return the key by which it does so."""
        if id(value) not in self._key_by_id:
            key = key or f"{self._key_prefix}{len(self._exported)}"
            self._key_by_id[id(value)] = key
            self._exported[key] = value
        return self._key_by_id[id(value)]

    def _encode(self, value: Any) -> Any:
        return values.encode(value, self._encode_reference)

    def _decode(self, data: Any) -> Any:
        return values.decode(data, self._decode_reference)

    def _encode_reference(self, value: Any) -> list[Any]:
        """Encode an object that cannot be copied. The tag says what the receiver is to make of it."""
        if type(value) is Proxy:
            return ["original", value._key_]
        if type(value) is CoroutineType:
            return ["coroutine", self.export(value)]
        if not (isinstance(value, type) and issubclass(value, BaseException)):
            return ["proxy", self.export(value)]
        # The value is an exception class. A proxy would not work in an `except` clause.
        if "_key_" in vars(value):  # This class stands in for one that the other side defined.
            return ["original", vars(value)["_key_"]]
        if values.shared_exception(value.__module__, value.__name__) is value:
            return ["shared exception", value.__module__, value.__name__]
        base = value.__base__ if issubclass(value, Exception) else Exception
        return ["new exception", self.export(value), value.__name__, self._encode_reference(base)]

    def _decode_reference(self, tag: str, key: str, *parts: Any) -> Any:
        if tag == "original":
            return self._exported.get(key)
        if tag == "coroutine":
            return self._await_remotely(Proxy(self, key))
        if tag == "shared exception":
            module, name = key, parts[0]
            return values.shared_exception(module, name) or Exception
        if key not in self._imported:
            if tag == "proxy":
                self._imported[key] = Proxy(self, key)
            else:
                name, base = parts[:2]
                if issubclass(base, Exception):
                    self._imported[key] = type(name, (base,), {"_key_": key})
        return self._imported[key]

    def _decode_exception(self, encoded_class: Any, encoded_arguments: Any) -> BaseException:
        error_class = self._decode(encoded_class)
        if not issubclass(error_class, Exception | SystemExit):
            raise TypeError("not an exception")
        error = error_class.__new__(error_class)
        error.args = self._decode(encoded_arguments)
        if isinstance(error, SyntaxError) and error.args:
            error.msg = error.args[0]  # A SyntaxError prints `msg` instead of `args`.
        return error

    async def _await_remotely(self, coroutine: "Proxy") -> Any:
        """Run the other side's coroutine to its end. asyncio accepts this wrapper, but not a proxy."""
        return self.request("await", coroutine)


class Proxy:
    """Stands in for an object in the other process. A proxy never equals a value in this process.

    The end of this file adds the rest of its special methods, such as `__len__`.
    """

    __slots__ = ("_endpoint_", "_key_")

    def __init__(self, endpoint: Endpoint, key: str) -> None:
        object.__setattr__(self, "_endpoint_", endpoint)
        object.__setattr__(self, "_key_", key)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._endpoint_.request("call", self, tuple(keywords), *keywords.values(), *arguments)

    def __getattr__(self, name: str) -> Any:
        # Libraries look for special attributes, as numpy does for __array_ufunc__. If a library found one,
        # it would let the program make the comparison.
        if name.startswith(("__", "_pytest")) and name not in ("__name__", "__doc__", "__dict__"):
            raise AttributeError(name)
        return self._endpoint_.request("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return type(other) is Proxy and self._endpoint_.request("equal", self, other) is True

    def __exit__(self, *error: object) -> None:
        # The remote object neither sees a test's exception nor gets to suppress it.
        self._endpoint_.request("getattr", self, "__exit__")(None, None, None)

    def __deepcopy__(self, memo: object) -> Any:
        return self._endpoint_.request("deepcopy", self)


def _call(function: Any, keyword_names: tuple[str, ...], *arguments: Any) -> Any:
    """Call a function. `arguments` holds the keywords' values first, and then the positional arguments."""
    keywords = dict(zip(keyword_names, arguments, strict=False))
    return function(*arguments[len(keyword_names) :], **keywords)


def _equals_anything(value: Any) -> bool:
    try:
        return bool(value == object())
    except Exception:
        return False


_BUILTIN_FUNCTIONS = (bool, len, iter, next, reversed, str, repr, int, float, hash, abs)
_OPERATORS = ("neg", "invert", "index", "getitem", "setitem", "delitem", "mul")
# These operators work only between two proxies. With a plain operand, they would show the program an expected
# value and let it choose the outcome.
_PROXY_ONLY_OPERATORS = (
    *("lt", "le", "gt", "ge"),
    *("add", "sub", "truediv", "floordiv", "mod", "matmul", "and", "or"),
)
# Either side may ask the other for these operations.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _BUILTIN_FUNCTIONS},
    **{name: getattr(operator, f"__{name}__") for name in (*_OPERATORS, *_PROXY_ONLY_OPERATORS)},
    "getattr": getattr,
    "setattr": setattr,
    "rmul": lambda target, factor: factor * target,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "enter": lambda target: target.__enter__(),
    "call": _call,
    "equal": lambda left, right: bool(left == right) and not _equals_anything(left),
}


def _forwarding_method(operation: str) -> Callable[..., Any]:
    def method(self: Proxy, *operands: Any) -> Any:
        if operation in _PROXY_ONLY_OPERATORS and type(operands[0]) is not Proxy:
            return NotImplemented
        return self._endpoint_.request(operation, self, *operands)

    return method


for _operation in _OPERATIONS.keys() - {"getattr", "call", "equal"}:
    setattr(Proxy, f"__{_operation}__", _forwarding_method(_operation))
