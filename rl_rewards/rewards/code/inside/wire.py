"""Messages on a descriptor: a length, then that many bytes."""

import json
import os
from collections.abc import Callable
from typing import Any

from rl_rewards.rewards.code.inside.limits import OUTPUT_BYTES

# Bound now, since a program may replace what is in a module.
_read, _write = os.read, os.write
_to_json, _from_json = json.JSONEncoder(check_circular=False).encode, json.JSONDecoder().decode


class Oversized(Exception):
    pass


class Wire:
    """On a descriptor that does not block, `wait` is called with whether the wait is to write."""

    def __init__(self, descriptor: int, wait: Callable[[bool], None] = lambda writing: None) -> None:
        self.descriptor, self._wait = descriptor, wait
        self._buffer = bytearray()

    def send(self, message: Any) -> None:
        self.send_bytes(_to_json(message).encode())

    def receive(self, most: float = OUTPUT_BYTES) -> Any:
        return _from_json(self.receive_bytes(most).decode())

    def send_bytes(self, data: bytes) -> None:
        left = memoryview(len(data).to_bytes(8, "big") + data)
        while left:
            try:
                left = left[_write(self.descriptor, left) :]
            except BlockingIOError:
                self._wait(True)

    def receive_bytes(self, most: float) -> bytearray:
        if (size := int.from_bytes(self._take(8), "big")) > most:
            raise Oversized
        return self._take(size)

    def _take(self, size: int) -> bytearray:
        while len(self._buffer) < size:
            self._wait(False)
            if not (chunk := _read(self.descriptor, min(max(size, 4096), 1 << 20))):
                raise EOFError
            self._buffer += chunk
        taken = self._buffer[:size]
        del self._buffer[:size]
        return taken
