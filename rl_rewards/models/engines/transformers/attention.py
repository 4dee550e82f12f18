"""Attention over a pack, in which each row sees only its own ancestors.

Queries, keys and values are [tokens, heads, head size].
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rl_rewards.models.engines.transformers.pack import Pack

# Small blocks skip more of the masked pairs. On a GPU, few calls matter more.
_CPU_BLOCK_ROWS, _GPU_BLOCK_ROWS = 96, 1024
_KEPT_MASK_KEYS = 4096  # wider masks are rebuilt in each layer, or long inputs would take quadratic memory


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)  # a blocking copy waits for the GPU


class Mask:
    """Zero where a row sees a key, and minus infinity where it does not."""

    def __init__(
        self, pack: Pack, rows: np.ndarray, keys: np.ndarray, window: int | None, device: torch.device
    ) -> None:
        self._rows = upload(np.stack([rows, pack.first_depth(rows, window)])[..., None], device)
        self._columns = upload(
            np.stack([pack.seen_from[keys], pack.seen_until[keys], pack.depth[keys]]), device
        )
        self._kept: Tensor | None = None

    def to(self, dtype: torch.dtype) -> Tensor:
        if self._kept is not None:
            return self._kept
        (row, first_depth), (seen_from, seen_until, depth) = self._rows, self._columns
        visible = (seen_from <= row) & (row < seen_until) & (depth >= first_depth)
        mask = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
        if len(depth) <= _KEPT_MASK_KEYS:
            self._kept = mask
        return mask


class MaskedAttention:
    """Blocks of consecutive rows, each against the keys that any of them sees. Runs anywhere."""

    name = "masked"

    def __init__(self, pack: Pack, rows: np.ndarray, window: int | None, device: torch.device) -> None:
        size = _CPU_BLOCK_ROWS if device.type == "cpu" else _GPU_BLOCK_ROWS
        self._blocks: list[tuple[int, Tensor, Mask]] = []
        for block in np.array_split(rows, -(-len(rows) // size)):
            keys = pack.keys_in_reach(block, window)
            self._blocks.append((len(block), upload(keys, device), Mask(pack, block, keys, window, device)))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        queries = query.split([size for size, _, _ in self._blocks])
        outputs = []
        for (_, in_reach, mask), rows in zip(self._blocks, queries, strict=True):
            keys, values = key.index_select(0, in_reach), value.index_select(0, in_reach)
            outputs.append(_attend(rows, keys, values, mask.to(query.dtype), scale, softcap))
        return torch.cat(outputs)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None
) -> Tensor:
    heads = query.shape[1]
    query, key, value = fold(query, key.shape[1]), key.transpose(0, 1), value.transpose(0, 1)
    mask = mask.expand(heads // len(key), -1, -1).flatten(0, 1)
    if softcap:
        scores = (query.float() @ key.float().mT).mul_(scale / softcap).tanh_().mul_(softcap).add_(mask)
        return unfold(scores.softmax(-1).to(value.dtype) @ value, heads)
    output = scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=scale)
    return unfold(output[0], heads)


def fold(query: Tensor, key_heads: int) -> Tensor:
    """To [key heads, rows, head size], where the query heads that share a key head are further rows."""
    return query.transpose(0, 1).reshape(key_heads, -1, query.shape[-1])


def unfold(output: Tensor, heads: int) -> Tensor:
    return output.reshape(heads, -1, output.shape[-1]).transpose(0, 1)
