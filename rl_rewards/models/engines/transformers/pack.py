"""Laying inputs out as one row of tokens, in which each shared prefix appears once.

Inputs come in sorted order, so each shares the most with the one before it. The tokens it adds are a
*run* of rows. A *key* is a token that rows attend to: a row, or a token from the cache. The rows that
see a key are its descendants in the trie, and in sorted order those are one unbroken range.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rl_rewards.models.engines.transformers.prefix_cache import PrefixCache
from rl_rewards.models.network import Tokens

# An input costs more than its new tokens: the keys gathered for it, and a judge's row of logits.
_SHARED_TOKENS_PER_TOKEN = 16
_MIN_COST = 16


@dataclass(frozen=True)
class Run:
    tokens: Tokens
    shared: int  # how many tokens come from the run before
    cached: list[int]  # the cache slots of those that follow; the rest are computed

    @property
    def start(self) -> int:
        return self.shared + len(self.cached)

    @property
    def cost(self) -> int:
        length = len(self.tokens.ids)
        return max(length - self.start, length // _SHARED_TOKENS_PER_TOKEN, _MIN_COST)


class Pack:
    """As many of the sorted inputs as fit the budget, and at least one.

    Keys are numbered with the rows first, then the cached tokens, whose slots are `cached_slots`.
    """

    def __init__(self, inputs: Iterable[Tokens], budget: int, cache: PrefixCache) -> None:
        runs = _take(inputs, budget, cache)
        self.cache = cache
        self.inputs = [run.tokens for run in runs]
        self.cost = sum(run.cost for run in runs)
        self.ids = np.array([token for run in runs for token in run.tokens.ids[run.start :]], np.int64)
        self.cached_slots = np.array([slot for run in runs for slot in run.cached], np.int64)
        self.run_ends = np.cumsum([len(run.tokens.ids) - run.start for run in runs])
        self.shared = [run.shared for run in runs]
        self.paths: list[np.ndarray] = []  # for each input, the key of each of its tokens
        # For each key: its position in its inputs, and the range of rows that see it.
        self.depth, self.seen_from, self.seen_until = np.empty(
            (3, len(self.ids) + len(self.cached_slots)), np.int64
        )

        path, row, cached_key = np.empty(0, np.int64), 0, len(self.ids)
        for run, end in zip(runs, self.run_ends, strict=True):
            cached, rows = np.arange(cached_key, cached_key + len(run.cached)), np.arange(row, end)
            path = np.concatenate([path[: run.shared], cached, rows])
            self.paths.append(path)
            self.depth[path] = np.arange(len(path))
            self.seen_from[cached], self.seen_from[rows], self.seen_until[path] = row, rows, end
            row, cached_key = end, cached_key + len(run.cached)
        self.scored_rows = np.concatenate(
            [path[list(tokens.positions)] for tokens, path in zip(self.inputs, self.paths, strict=True)]
        )

    def first_depth(self, rows: np.ndarray, window: int | None) -> np.ndarray:
        """The position of the earliest key that each row sees."""
        return self.depth[rows] - window + 1 if window else np.zeros_like(rows)

    def keys_in_reach(self, rows: np.ndarray, window: int | None) -> np.ndarray:
        """Every key that any of the rows sees, and perhaps more."""
        in_window = self.depth >= self.first_depth(rows, window).min()
        return np.flatnonzero((self.seen_from <= rows.max()) & (self.seen_until > rows.min()) & in_window)

    def seen_by_all(self, rows: np.ndarray, keys: np.ndarray, window: int | None) -> np.ndarray:
        in_window = self.depth[keys] >= self.first_depth(rows, window).max()
        return (self.seen_from[keys] <= rows.min()) & (self.seen_until[keys] > rows.max()) & in_window

    def reserve(self) -> tuple[np.ndarray, np.ndarray]:
        """Enter the inputs in the cache. Returns the slots to fill, and the key that goes in each."""
        keys: dict[int, int] = {}  # a slot may change hands, and then its last owner has it
        for tokens, path in zip(self.inputs, self.paths, strict=True):
            known, slots = self.cache.add(tokens.ids)
            keys.update(zip(slots, path[known:].tolist(), strict=False))
        return np.fromiter(keys, np.int64), np.fromiter(keys.values(), np.int64)


def _take(inputs: Iterable[Tokens], budget: int, cache: PrefixCache) -> list[Run]:
    runs: list[Run] = []
    for tokens in inputs:
        reusable = tokens.ids[: tokens.positions[0]]  # the head needs a hidden state, which only rows have
        shared = _common_length(runs[-1].tokens.ids, reusable) if runs else 0
        run = Run(tokens, shared, cache.find(reusable)[shared:])
        budget -= run.cost
        if runs and budget < 0:
            break
        runs.append(run)
    return runs


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
