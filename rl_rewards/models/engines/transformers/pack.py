"""Avoids computing a shared prefix twice: `Pack` within a batch, and `PrefixCache` between batches.

A pack lays its inputs out as one sequence. The inputs are sorted, so each shares its longest prefix with
the input before it, and adds only its remaining tokens. The inputs [a b c] and [a b d e] become [a b c d e].

Two terms are used throughout this package:

- A *row* is a token that the forward pass computes.
- A *key* is a token that rows can attend to. It is either a row or a token from the cache.

The keys form a trie, and a key is visible to itself and its descendants. Because the inputs are sorted,
those rows are always one contiguous range.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_rewards.models.network import Tokens

# Even an input that adds few rows uses memory: its keys are gathered, and a judge computes a row of logits
# for it. So an input costs at least one token for every 16 in its length, and at least 16 tokens.
_MAX_LENGTH_PER_COST = 16
_MIN_COST = 16

_ROOT = -1  # The parent slot of a sequence's first token.
_INDEX_BYTES_PER_TOKEN = 256  # The size of a token's entry in the cache's Python dictionary.


class PrefixCache:
    """Keeps the keys and values of up to `capacity` recent tokens, between batches and between calls.

    The tokens form a trie. Each has a *slot*, which is its row in every layer's key and value tensors.
    The least recently used token is evicted first. A token is always marked as used after its descendants,
    so only leaves are ever evicted.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # Maps (parent's slot, token id) to the token's slot, from least to most recently used.
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def find(self, ids: Sequence[int]) -> list[int]:
        """Return the slots of the longest cached prefix of `ids`."""
        slots = []
        parent = _ROOT
        for token in ids:
            slot = self._slots.get((parent, token))
            if slot is None:
                break
            slots.append(slot)
            parent = slot
        return slots

    def add(self, ids: Sequence[int]) -> tuple[int, list[int]]:
        """Give a slot to as many of `ids` as fit.

        Return how many tokens were cached already, and the slots of the tokens that follow them.
        The caller must `write` those slots in every layer.
        """
        ids = ids[: self.capacity]
        slots = self.find(ids)
        cached_count = len(slots)
        self._mark_used(ids, slots)  # This protects the cached prefix from the eviction below.

        free_slots = range(len(self._slots), self.capacity)
        slots += free_slots[: len(ids) - cached_count]
        for _ in range(len(ids) - len(slots)):
            _, evicted_slot = self._slots.popitem(last=False)
            slots.append(evicted_slot)
        self._mark_used(ids, slots)
        return cached_count, slots[cached_count:]

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[layer]
        return keys.index_select(0, slots), values.index_select(0, slots)

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        if layer not in self._layers:
            # Allocate the full capacity now, so that memory does not creep up during a training run.
            shape = (self.capacity, *keys.shape[1:])
            self._layers[layer] = keys.new_zeros(shape), values.new_zeros(shape)
        cached_keys, cached_values = self._layers[layer]
        cached_keys.index_copy_(0, slots, keys)
        cached_values.index_copy_(0, slots, values)

    def clear(self) -> None:
        self._slots.clear()
        self._layers.clear()

    def _mark_used(self, ids: Sequence[int], slots: list[int]) -> None:
        """Record the first tokens of `ids` as being in `slots`, and as the most recently used."""
        parents = [_ROOT, *slots]
        for position in reversed(range(len(slots))):
            entry = (parents[position], ids[position])
            self._slots[entry] = slots[position]
            self._slots.move_to_end(entry)


def cache_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * head_size * dtype.itemsize + _INDEX_BYTES_PER_TOKEN


class Pack:
    """A batch that holds as many of the sorted inputs as fit the token budget, and at least one.

    Keys are numbered with the rows first, and then the cached tokens.

    Attributes:
        inputs: The inputs that were taken.
        cost: How much of the budget they used.
        ids: For each row, its token id.
        scored_rows: The rows at which the head is read, input by input.
        cached_slots: For each cached key, its slot in the cache.
        position_ids: For each key, its position in the inputs that contain it.
        visible_from: For each key, the first row that can attend to it.
        visible_until: For each key, the row after the last one that can attend to it.
        paths: For each input, the key of each of its tokens.
        shared_lengths: For each input, how many tokens it shares with the input before it.
        row_counts: For each input, how many rows it adds.
        row_ends: For each input, the row after its last.
    """

    def __init__(self, inputs: Iterable[Tokens], budget: int, cache: PrefixCache) -> None:
        entries = _take_within_budget(inputs, budget, cache)
        self.cache = cache
        self.inputs = [entry.tokens for entry in entries]
        self.cost = sum(entry.cost for entry in entries)
        self.shared_lengths = [entry.shared_length for entry in entries]
        self.row_counts = np.array([entry.row_count for entry in entries], np.int64)
        self.row_ends = np.cumsum(self.row_counts)

        ids: list[int] = []
        cached_slots: list[int] = []
        for entry in entries:
            ids += entry.tokens.ids[entry.reused_length :]
            cached_slots += entry.cached_slots
        self.ids = np.array(ids, np.int64)
        self.cached_slots = np.array(cached_slots, np.int64)

        key_count = len(ids) + len(cached_slots)
        self.position_ids = np.empty(key_count, np.int64)
        self.visible_from = np.empty(key_count, np.int64)
        self.visible_until = np.empty(key_count, np.int64)
        self.paths: list[np.ndarray] = []
        scored_rows = []
        path = np.empty(0, np.int64)
        next_row = 0
        next_cached_key = len(ids)
        for entry in entries:
            rows = np.arange(next_row, next_row + entry.row_count)
            cached_keys = np.arange(next_cached_key, next_cached_key + len(entry.cached_slots))
            path = np.concatenate([path[: entry.shared_length], cached_keys, rows])
            self.paths.append(path)
            scored_rows.append(path[list(entry.tokens.positions)])

            self.position_ids[path] = np.arange(len(path))
            self.visible_from[cached_keys] = next_row
            self.visible_from[rows] = rows
            # A later input that shares some of these keys extends their range.
            self.visible_until[path] = next_row + len(rows)
            next_row += len(rows)
            next_cached_key += len(cached_keys)
        self.scored_rows = np.concatenate(scored_rows)

    def window_starts(self, rows: np.ndarray, window: int | None) -> np.ndarray:
        """Return the earliest position that each row can attend to, given a sliding window's size."""
        if not window:
            return np.zeros_like(rows)
        return self.position_ids[rows] - window + 1

    def keys_visible_to_any(self, rows: np.ndarray, window: int | None) -> np.ndarray:
        """Return every key that some of the rows can attend to. The result may include other keys."""
        in_range = (self.visible_from <= rows.max()) & (self.visible_until > rows.min())
        in_window = self.position_ids >= self.window_starts(rows, window).min()
        return np.flatnonzero(in_range & in_window)

    def is_visible_to_all(self, rows: np.ndarray, keys: np.ndarray, window: int | None) -> np.ndarray:
        """Return, for each of the keys, whether all of the rows can attend to it."""
        in_range = (self.visible_from[keys] <= rows.min()) & (self.visible_until[keys] > rows.max())
        in_window = self.position_ids[keys] >= self.window_starts(rows, window).max()
        return in_range & in_window

    def reserve_cache_slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Add the inputs to the cache's trie. Return the slots to write, and the key that goes in each."""
        # A later input may evict an earlier one's token, and its entry then replaces the earlier entry.
        key_by_slot: dict[int, int] = {}
        for tokens, path in zip(self.inputs, self.paths, strict=True):
            cached_count, new_slots = self.cache.add(tokens.ids)
            # There are fewer slots than keys if the input is longer than the cache.
            key_by_slot.update(zip(new_slots, path[cached_count:].tolist(), strict=False))
        return np.fromiter(key_by_slot.keys(), np.int64), np.fromiter(key_by_slot.values(), np.int64)


@dataclass(frozen=True)
class _PackEntry:
    """One input's tokens: first those shared with the input before, then cached ones, and then its rows."""

    tokens: Tokens
    shared_length: int
    cached_slots: list[int]

    @property
    def reused_length(self) -> int:
        return self.shared_length + len(self.cached_slots)

    @property
    def row_count(self) -> int:
        return len(self.tokens.ids) - self.reused_length

    @property
    def cost(self) -> int:
        return max(self.row_count, len(self.tokens.ids) // _MAX_LENGTH_PER_COST, _MIN_COST)


def _take_within_budget(inputs: Iterable[Tokens], budget: int, cache: PrefixCache) -> list[_PackEntry]:
    entries: list[_PackEntry] = []
    previous_ids: Sequence[int] = ()
    for tokens in inputs:
        # The head needs hidden states, which only rows have. So reuse stops at the first scored position.
        reusable = tokens.ids[: tokens.positions[0]]
        shared_length = common_prefix_length(previous_ids, reusable)
        entry = _PackEntry(tokens, shared_length, cache.find(reusable)[shared_length:])
        budget -= entry.cost
        if entries and budget < 0:
            break
        entries.append(entry)
        previous_ids = tokens.ids
    return entries


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for position, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return position
    return min(len(first), len(second))
