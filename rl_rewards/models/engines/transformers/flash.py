"""Attention over a pack with the GPU's variable-length flash kernel, which needs no mask."""

import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_rewards.models.engines.transformers.attention import MaskedAttention, upload
from rl_rewards.models.engines.transformers.pack import Pack
from rl_rewards.models.engines.transformers.prefix_cache import PrefixCache
from rl_rewards.models.network import Tokens

logger = logging.getLogger(__name__)

# Merging two results moves about eight times as many bytes for a row as copying moves for a key.
_MIN_PREFIX_PER_ROW, _MIN_PREFIX = 8, 256
_CAUSAL, _UNMASKED = (-1, 0), (-1, -1)


class FlashAttention:
    """One call: each run against a copy of the keys on its own path."""

    name = "flash"

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        reach = (window - 1, 0) if window else _CAUSAL
        self._launch = _Launch(np.diff(pack.run_ends, prepend=0), pack.paths, reach, device)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        return self._launch(query, key, value, scale)[0]


class SharedPrefixAttention:
    """Two calls, merged by log-sum-exp: each run against its own keys, and each group against its prefix."""

    name = "flash with shared prefixes"

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        assert not window
        sizes, paths = np.diff(pack.run_ends, prepend=0), list(pack.paths)
        rows, prefixes = [], []
        for group in prefix_groups(pack):
            length = min(pack.shared[run] for run in group)
            rows.append(np.arange(pack.run_ends[group[0] - 1], pack.run_ends[group[-1]]))
            prefixes.append(paths[group[0]][:length])
            for run in group:
                paths[run] = paths[run][length:]
        self._rows = upload(np.concatenate(rows), device)
        self._own = _Launch(sizes, paths, _CAUSAL, device)
        self._shared = _Launch(np.array([*map(len, rows)]), prefixes, _UNMASKED, device)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        rows = self._rows
        own, own_log_sum = self._own(query, key, value, scale)
        shared, shared_log_sum = self._shared(query.index_select(0, rows), key, value, scale)
        weight = (shared_log_sum - own_log_sum.index_select(1, rows)).sigmoid_().T[..., None]
        merged = own.index_select(0, rows).float().lerp_(shared.float(), weight)
        return own.index_copy_(0, rows, merged.to(own.dtype))


def prefix_groups(pack: Pack) -> list[list[int]]:
    """The stretches of runs that are short beside what each shares with the run before it."""
    least = np.maximum(_MIN_PREFIX_PER_ROW * np.diff(pack.run_ends, prepend=0), _MIN_PREFIX)
    stretches = itertools.groupby(range(len(least)), lambda run: pack.shared[run] >= least[run])
    return [list(runs) for is_short, runs in stretches if is_short]


class _Launch:
    """Consecutive stretches of rows, each against its own list of keys. `reach` is back and ahead."""

    def __init__(
        self, rows: np.ndarray, keys: Sequence[np.ndarray], reach: tuple[int, int], device: torch.device
    ) -> None:
        lengths = rows.tolist(), [*map(len, keys)]
        self._keys, self._reach = upload(np.concatenate(keys), device), reach
        self._offsets = [upload(np.cumsum([0, *sizes], dtype=np.int32), device) for sizes in lengths]
        # Upper bounds. At one row, the kernel would switch to its decoding layout, which is not checked here.
        self._longest = [max(2, *sizes) for sizes in lengths]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output, and the log of the softmax's denominator as [heads, rows]."""
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        return varlen_attn(
            query,
            key.index_select(0, self._keys),
            value.index_select(0, self._keys),
            *self._offsets,
            *self._longest,
            return_aux=AuxRequest(lse=True),
            scale=scale,
            window_size=self._reach,
            **_grouped_heads(varlen_attn),
        )


@functools.cache
def _grouped_heads(kernel: Callable[..., Any]) -> dict[str, bool]:
    """torch 2.11 passes grouped heads straight to the kernel. From 2.12 it has to be told."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(kernel).parameters else {}


FlashKernel = type[FlashAttention | SharedPrefixAttention]


@dataclass(frozen=True)
class Shape:
    """What decides whether a kernel can serve a layer."""

    device: torch.device
    dtype: torch.dtype
    query_heads: int
    key_heads: int
    head_size: int
    windowed: bool


@functools.cache
def flash_works(kernel: FlashKernel, shape: Shape) -> bool:
    """Whether the kernel runs here and agrees with the masks. It varies with the GPU and with torch."""
    if shape.device.type == "cpu" or shape.dtype == torch.float32:
        return False
    if fault := flash_fault(kernel, shape):
        logger.warning(
            "Slower attention stands in for '%s', which needs at least torch 2.11 and an Ampere GPU: %s",
            kernel.name,
            fault,
        )
    return not fault


def flash_fault(kernel: FlashKernel, shape: Shape) -> str | None:
    ends = [(prompt, branch) for prompt in (1, 2) for branch in (3, 5, 9)]
    inputs = [Tokens.read_at_end([prompt] * _MIN_PREFIX + [branch] * branch) for prompt, branch in ends]
    pack, window = Pack(inputs, 4 * _MIN_PREFIX, PrefixCache(0)), 5 if shape.windowed else None
    rows, generator = np.arange(len(pack.ids)), torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(len(rows), heads, shape.head_size, generator=generator).to(shape.device, shape.dtype)
        for heads in (shape.query_heads, shape.key_heads, shape.key_heads)
    )
    scale = 3 * shape.head_size**-0.5  # sharp, so that a single wrong key shows among hundreds
    expected = MaskedAttention(pack, rows, window, shape.device)(query, key, value, scale, None)
    try:
        found = kernel(pack, window, shape.device)(query, key, value, scale, None)
        agrees = torch.allclose(found, expected, atol=0.1, rtol=0.02)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if agrees else "it disagrees with masked attention"
