"""Mutable values that have a copy on each side. Each message brings the other side's copies up to date."""

from collections import deque
from collections.abc import Callable
from marshal import dumps
from operator import is_
from sys import getrefcount
from typing import Any

from rl_rewards.rewards.code.inside.bridge.copies import Codec

# A value with this many references is held only by its entry here, and by the call that counts them.
_UNUSED = 2
_MARSHAL_VERSION = 2  # Later versions write equal values differently, depending on their references.


class _Entry:
    __slots__ = ("codec", "reference", "snapshot", "value")

    def __init__(self, value: Any, codec: Codec, reference: list[Any]) -> None:
        self.value, self.codec = value, codec
        self.reference = reference  # It stands for the value in a message. Its second item is the key.
        self.snapshot: Any = None  # These are the contents that both sides last agreed on, if any yet.


class SharedValues:
    def __init__(self, encode_all: Callable[[list[Any]], list[Any]]) -> None:
        self._encode_all = encode_all
        self._entries: dict[str, _Entry] = {}
        self._entry_by_id: dict[int, _Entry] = {}
        self._unsent: deque[_Entry] = deque()

    def reference_to(self, value: Any) -> list[Any] | None:
        entry = self._entry_by_id.get(id(value))
        return entry.reference if entry else None

    def value_of(self, key: str) -> Any:
        entry = self._entries.get(key)
        return entry.value if entry else None

    def add(self, value: Any, codec: Codec, reference: list[Any], is_ours: bool) -> None:
        """Start to share a value. If it is ours, the next message has its contents."""
        entry = _Entry(value, codec, reference)
        self._entries[reference[1]] = self._entry_by_id[id(value)] = entry
        if is_ours:
            self._unsent.append(entry)

    def find_changes(self, may_release: bool) -> list[str]:
        """Have the next message carry the values that changed. Return the keys of those no longer in use."""
        released = []
        # A container comes before its items, so releasing it lets them go in the same pass.
        for key, entry in list(self._entries.items()):
            if entry.snapshot is None:
                continue
            if self._has_changed(entry):
                self._unsent.append(entry)
            elif may_release and getrefcount(entry.value) <= _UNUSED:
                released.append(key)
                self.release(key)
        return released

    def take_updates(self) -> list[list[Any]]:
        """Return each unsent value's reference and contents. Encoding those may add more values."""
        updates = []
        while self._unsent:
            entry = self._unsent.popleft()
            parts = list(entry.codec.split(entry.value))
            encoded = self._encode_all(parts)
            entry.snapshot = parts if entry.codec.has_own_parts else dumps(encoded, _MARSHAL_VERSION)
            updates.append([entry.reference, encoded])
        return updates

    def fill(self, key: str, parts: list[Any]) -> None:
        entry = self._entries[key]
        assert entry.codec.fill
        entry.codec.fill(entry.value, parts)
        entry.snapshot = self._snapshot(entry)

    def release(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            del self._entry_by_id[id(entry.value)]
            entry.value = entry.snapshot = None

    def _has_changed(self, entry: _Entry) -> bool:
        current = self._snapshot(entry)
        if not entry.codec.has_own_parts:
            return current != entry.snapshot
        # Equality would miss a change from 1 to True, and would ask the other side about each proxy.
        return len(current) != len(entry.snapshot) or not all(map(is_, current, entry.snapshot))

    def _snapshot(self, entry: _Entry) -> Any:
        parts = list(entry.codec.split(entry.value))
        return parts if entry.codec.has_own_parts else dumps(self._encode_all(parts), _MARSHAL_VERSION)
