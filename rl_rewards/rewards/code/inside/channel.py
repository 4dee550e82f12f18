"""Messages between two of the sandbox's processes, or between one of them and the trainer."""

from collections.abc import Callable
from json import JSONDecoder, JSONEncoder
from math import nan
from os import read, write
from sys import modules
from typing import Any

from rl_rewards.rewards.code.inside.limits import MAX_OUTPUT_BYTES

to_json = JSONEncoder(check_circular=False, separators=(",", ":")).encode


def _constant(name: str) -> float:
    """Lists that hold NaN are equal only if it is the same object, which is usually numpy's or math's."""
    return getattr(modules.get("numpy"), "nan", nan) if name == "NaN" else float(name)


from_json = JSONDecoder(parse_constant=_constant).decode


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
        self.send_bytes(to_json(message).encode())

    def receive(self, max_bytes: float = MAX_OUTPUT_BYTES) -> Any:
        return from_json(self.receive_bytes(max_bytes).decode())

    def send_bytes(self, data: bytes) -> None:
        unsent = memoryview(len(data).to_bytes(8, "big") + data)
        while unsent:
            try:
                written = write(self.descriptor, unsent)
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
            chunk = read(self.descriptor, min(max(size, 4096), 1 << 20))
            if not chunk:
                raise EOFError
            self._buffer += chunk
        data = self._buffer[:size]
        del self._buffer[:size]
        return data
