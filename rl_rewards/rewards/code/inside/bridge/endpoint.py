"""One side of the bridge. It makes requests, and while it waits for a reply it answers the other side's."""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import cache
from importlib import import_module
from math import inf
from operator import getitem
from threading import RLock, Thread, active_count, local
from typing import Any, NamedTuple

from rl_rewards.rewards.code.inside.bridge.conversations import Conversations
from rl_rewards.rewards.code.inside.bridge.proxies import find_member, own_members
from rl_rewards.rewards.code.inside.bridge.translator import Translator
from rl_rewards.rewards.code.inside.channel import Channel, from_json, to_json


class ProgramStopped(BaseException):
    """The program cannot go on, by its own fault. This is not an `Exception`, which a test might catch."""


class Message(NamedTuple):
    kind: str  # It is "request", "return" or "raise".
    values: list[Any]  # A request has its operation and then the operands.
    syncs: bool


class _ThreadState(local):
    # Filling a set may ask the other side for a hash. The shared values are then only partly up to date, so
    # the messages of that request must leave them alone.
    syncs = True


class Endpoint:
    max_message_bytes: float = inf

    def __init__(self, holds_tests: bool) -> None:
        self.translator = Translator(self, holds_tests)
        self.operations = dict(_OPERATIONS)
        self.holds_tests = holds_tests
        self._thread = _ThreadState()
        self._translating = RLock()

    def connect(self, channel: Channel) -> None:
        self.channel = channel
        side = "tests" if self.holds_tests else "program"
        self.conversations = Conversations(side, self.read_message, self.serve)
        self.peer_has_threads = False
        self.translator.forget_peer()

    def request(self, operation: str, *operands: Any) -> Any:
        """Have the other side perform an operation. Return its result, or raise its exception."""
        self._send("request", [operation, *operands])
        while (message := self.conversations.next_message()).kind == "request":
            self._answer(message)
        if message.kind == "raise":
            raise message.values[0]
        return message.values[0]

    def operate(self, target: Any, name: str, start: type | None, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a special method of the other side's object. The search for it begins at the class `start`."""
        return self.request("invoke", target, name, start, arguments, tuple(keywords.items()))

    async def await_remotely(self, awaitable: Any) -> Any:
        """Await the other side's coroutine. A thread does the waiting, so that several can run at once."""
        future = import_module("concurrent.futures").Future()

        def wait() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.request("await", awaitable))
                except BaseException as error:
                    future.set_exception(error)

        Thread(target=wait, daemon=True).start()
        return await import_module("asyncio").wrap_future(future)

    def serve(self) -> None:
        while True:
            self._answer(self.conversations.next_message())

    def perform(self, operation: str, operands: list[Any]) -> Any:
        return self.operations[operation](*operands)

    def before_message(self) -> None:
        """A subclass makes any requests here that must reach the other side ahead of the next message."""

    def _answer(self, request: Message) -> None:
        outer_syncs, self._thread.syncs = self._thread.syncs, request.syncs
        try:
            self._send("return", [self.perform(request.values[0], request.values[1:])])
        except ProgramStopped:
            raise
        except BaseException as error:
            self._send("raise", [error])
        finally:
            self._thread.syncs = outer_syncs

    def _send(self, kind: str, values: list[Any]) -> None:
        if self._thread.syncs:
            self.before_message()
        with self._translating:
            self.write_message(kind, values)

    def write_message(self, kind: str, values: list[Any]) -> None:
        self.channel.send_bytes(self.encode(kind, values))

    def read_message(self) -> tuple[str, Message]:
        return self.decode(self.channel.receive_bytes(self.max_message_bytes))

    def encode(self, kind: str, values: list[Any]) -> bytes:
        syncs, has_threads = self._thread.syncs, active_count() > 1
        # Between threads, a message that releases a value could cross with one that mentions it.
        packed = self.translator.pack(values, syncs, may_release=not (has_threads or self.peer_has_threads))
        return to_json([self.conversations.current(), kind, syncs, has_threads, *packed]).encode()

    def decode(self, data: bytearray) -> tuple[str, Message]:
        conversation, kind, syncs, self.peer_has_threads, *packed = from_json(data.decode())
        outer_syncs, self._thread.syncs = self._thread.syncs, False
        try:
            with self._translating:
                return str(conversation), Message(kind, self.translator.unpack(*packed), bool(syncs))
        finally:
            self._thread.syncs = outer_syncs


def _bound(member: Any, instance: Any, kind: type) -> Any:
    return type(member).__get__(member, instance, kind) if hasattr(type(member), "__get__") else member


def _member(owner: type, name: str, instance: Any) -> Any:
    return _bound(own_members(owner)[name], instance, owner if instance is None else type(instance))


def _invoke(target: Any, name: str, start: type | None, arguments: Any, keywords: Any) -> Any:
    try:
        method = find_member(start or type(target), name)
    except AttributeError:
        raise TypeError(f"'{type(target).__name__}' object has no method {name}") from None
    return _bound(method, target, type(target))(*arguments, **dict(keywords))


def _await(awaitable: Any) -> Any:
    async def wait() -> Any:
        return await awaitable

    return import_module("asyncio").run_coroutine_threadsafe(wait(), _background_loop()).result()


_starting_loop = RLock()


def _background_loop() -> Any:
    with _starting_loop:
        return _start_loop()


@cache
def _start_loop() -> Any:
    loop = import_module("asyncio").new_event_loop()  # An import at the top would make every fork slower.
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


# The first operand is the object that the operation concerns. `access` says which the program may ask for.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (getattr, setattr, delattr, dir, copy, deepcopy)},
    "subscript": getitem,
    "own member": lambda kind, name: own_members(kind)[name],
    "own names": lambda kind: list(own_members(kind)),
    "member": _member,
    "invoke": _invoke,
    "await": _await,
    "array": lambda target: import_module("numpy").asarray(target),
}
