"""Attention over a pack, in which each row sees only its own ancestors.

Queries, keys and values are [tokens, heads, head size].
"""

import functools
import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rl_rewards.models.engines.transformers.pack import Pack
from rl_rewards.models.engines.transformers.prefix_cache import PrefixCache
from rl_rewards.models.network import Tokens

logger = logging.getLogger(__name__)

# Small blocks skip more of the masked pairs. On a GPU, few calls matter more.
_CPU_BLOCK_ROWS, _GPU_BLOCK_ROWS = 96, 1024
_KEPT_MASK_KEYS = 4096  # wider masks are rebuilt in each layer, or long inputs would take quadratic memory


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)  # a blocking copy waits for the GPU


class MaskedAttention:
    """Blocks of consecutive rows, each against the keys that any of them sees. Runs anywhere."""

    name = "masked"

    def __init__(self, pack: Pack, rows: np.ndarray, window: int | None, device: torch.device) -> None:
        size = _CPU_BLOCK_ROWS if device.type == "cpu" else _GPU_BLOCK_ROWS
        parts = np.array_split(rows, -(-len(rows) // size))
        self._blocks = [_Block(pack, part, window, device) for part in parts]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        queries = query.split([block.size for block in self._blocks])
        outputs = []
        for block, rows in zip(self._blocks, queries, strict=True):
            keys, values = key.index_select(0, block.keys), value.index_select(0, block.keys)
            outputs.append(_attend(rows, keys, values, block.mask(query.dtype), scale, softcap))
        return torch.cat(outputs)


class _Block:
    def __init__(self, pack: Pack, rows: np.ndarray, window: int | None, device: torch.device) -> None:
        last_depth = pack.depth[rows]
        first_depth = last_depth - window + 1 if window else np.zeros_like(rows)
        in_reach = (
            (pack.seen_from <= rows[-1]) & (pack.seen_until > rows[0]) & (pack.depth >= first_depth.min())
        )
        keys = np.flatnonzero(in_reach)
        self.size, self.keys = len(rows), upload(keys, device)
        self._rows = upload(np.stack([rows, first_depth])[..., None], device)
        self._columns = upload(
            np.stack([pack.seen_from[keys], pack.seen_until[keys], pack.depth[keys]]), device
        )
        self._mask: Tensor | None = None

    def mask(self, dtype: torch.dtype) -> Tensor:
        if self._mask is not None:
            return self._mask
        (row, first_depth), (seen_from, seen_until, depth) = self._rows, self._columns
        visible = (seen_from <= row) & (row < seen_until) & (depth >= first_depth)
        mask = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
        if len(self.keys) <= _KEPT_MASK_KEYS:
            self._mask = mask
        return mask


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None
) -> Tensor:
    query, key, value = (states.transpose(0, 1) for states in (query, key, value))
    groups = len(query) // len(key)
    if groups > 1 and (softcap or query.device.type != "cpu"):  # no GPU kernel takes a mask and groups
        key, value = key.repeat_interleave(groups, 0), value.repeat_interleave(groups, 0)
    if softcap:
        scores = (query.float() @ key.float().mT).mul_(scale / softcap).tanh_().mul_(softcap).add_(mask)
        return (scores.softmax(-1).to(value.dtype) @ value).transpose(0, 1)
    return scaled_dot_product_attention(
        query[None], key[None], value[None], mask, scale=scale, enable_gqa=len(query) != len(key)
    )[0].transpose(0, 1)


class FlashAttention:
    """One call of the GPU's variable-length kernel: each run against the keys on its own path."""

    name = "flash"

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        row_offsets = np.concatenate([[0], pack.run_ends]).astype(np.int32)
        key_offsets = np.cumsum([0, *map(len, pack.paths)]).astype(np.int32)
        self._keys = upload(np.concatenate(pack.paths), device)
        self._offsets = upload(row_offsets, device), upload(key_offsets, device)
        self._longest = int(np.diff(row_offsets).max()), int(np.diff(key_offsets).max())
        self._window = (window - 1 if window else -1, 0)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        # Releases of torch that lack this argument can still run models that do not need it.
        grouped = {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
        return varlen_attn(
            query,
            key,
            value,
            *self._offsets,
            *self._longest,
            scale=scale,
            window_size=self._window,
            **grouped,
        )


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
def flash_works(shape: Shape) -> bool:
    """Whether the kernel runs here and agrees with the masks. It varies with the GPU and with torch."""
    if shape.device.type == "cpu" or shape.dtype == torch.float32:
        return False
    return flash_agrees(shape)


def flash_agrees(shape: Shape) -> bool:
    inputs = [Tokens.read_at_end([0] * 9 + [branch] * 3 * branch) for branch in (1, 2, 3)]
    pack, window = Pack(inputs, 100, PrefixCache(0)), 5 if shape.windowed else None
    rows, generator = np.arange(len(pack.ids)), torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(len(rows), heads, shape.head_size, generator=generator).to(shape.device, shape.dtype)
        for heads in (shape.query_heads, shape.key_heads, shape.key_heads)
    )
    expected = MaskedAttention(pack, rows, window, shape.device)(query, key, value, 0.05, None)
    try:
        found = FlashAttention(pack, window, shape.device)(query, key, value, 0.05, None)
        return torch.allclose(found, expected, atol=0.05)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logger.debug("Masked attention stands in for the flash kernel: %s", error)
        return False
