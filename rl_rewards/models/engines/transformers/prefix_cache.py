"""The keys and values of recent tokens, kept between batches and between calls."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ROOT = -1
_INDEX_BYTES = 256  # what one token takes in the Python index


class PrefixCache:
    """A trie of tokens, each with a slot in every layer's store. The least recently used goes first.

    A token is always marked as used after its descendants, so only leaves are ever evicted.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()  # by parent's slot and token
        self._stores: dict[int, tuple[Tensor, Tensor]] = {}

    def find(self, ids: Sequence[int]) -> list[int]:
        """The slots of the longest prefix that is here."""
        slots: list[int] = []
        slot: int | None = _ROOT
        for token in ids:
            if slot is None or (slot := self._slots.get((slot, token))) is None:
                break
            slots.append(slot)
        return slots

    def add(self, ids: Sequence[int]) -> tuple[int, list[int]]:
        """Make room for as much of `ids` as fits. Returns how many were here, and slots for the next."""
        ids = ids[: self.capacity]
        slots = self.find(ids)
        known = len(slots)
        self._mark_used(ids, slots)
        unused = range(len(self._slots), self.capacity)[: len(ids) - known]
        slots += unused
        slots += [self._slots.popitem(last=False)[1] for _ in range(len(ids) - len(slots))]
        self._mark_used(ids, slots)
        return known, slots[known:]

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._stores[layer]
        return keys.index_select(0, slots), values.index_select(0, slots)

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        if layer not in self._stores:  # all at once, so that memory does not creep up during a run
            shape = (self.capacity, *keys.shape[1:])
            self._stores[layer] = keys.new_zeros(shape), values.new_zeros(shape)
        for store, states in zip(self._stores[layer], (keys, values), strict=True):
            store.index_copy_(0, slots, states)

    def clear(self) -> None:
        self._slots.clear()
        self._stores.clear()

    def _mark_used(self, ids: Sequence[int], slots: list[int]) -> None:
        for key, slot in reversed(list(zip(zip([_ROOT, *slots], ids, strict=False), slots, strict=False))):
            self._slots[key] = slot
            self._slots.move_to_end(key)


def bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * width * dtype.itemsize + _INDEX_BYTES
