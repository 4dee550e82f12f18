"""Attention in bf16 as plain matrix products, for CPUs with bf16 instructions and no AMX.

There, torch's fused kernel leaves those instructions unused, and is half as fast.
"""

import numpy as np
import torch
from torch import Tensor

from rl_rewards.models.engines.transformers.attention import Mask, fold, unfold
from rl_rewards.models.engines.transformers.pack import Pack

# Small blocks skip more of the masked pairs, and large ones copy their keys less often.
_SHORT_BLOCK_ROWS, _LONG_BLOCK_ROWS, _LONG_DEPTH = 64, 128, 768
_LARGEST_ROUNDED_SCORE = 32  # beyond it, bf16 would blur the differences between scores


def products_pay(device: torch.device, dtype: torch.dtype) -> bool:
    if (device.type, dtype) != ("cpu", torch.bfloat16):
        return False
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


class ProductAttention:
    """Blocks of consecutive rows. oneDNN compiles code for each new shape, so all are padded to a few."""

    name = "products"

    def __init__(self, pack: Pack, rows: np.ndarray, window: int | None, device: torch.device) -> None:
        size = _LONG_BLOCK_ROWS if pack.depth[rows].mean() > _LONG_DEPTH else _SHORT_BLOCK_ROWS
        self._blocks = [_Block(pack, rows[i : i + size], window, device) for i in range(0, len(rows), size)]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        assert not softcap
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        output, sizes = query.new_empty(query.shape), [block.size for block in self._blocks]
        for block, rows, place in zip(self._blocks, query.split(sizes), output.split(sizes), strict=True):
            place.copy_(block.attend(rows, key, value, scale))
        return output


class _Block:
    """The keys that every row sees come first, so that only the others need a mask."""

    def __init__(self, pack: Pack, rows: np.ndarray, window: int | None, device: torch.device) -> None:
        self.size = len(rows)
        self._padded_size = _round_up(len(rows), 16)
        keys = pack.keys_in_reach(rows, window)
        common = pack.seen_by_all(rows, keys, window)
        self._common, self._real = int(common.sum()), len(keys)
        self._mask = Mask(pack, np.resize(rows, self._padded_size), keys[~common], window, device)
        step = max(32, 2 ** len(keys).bit_length() // 32)  # 16 widths for each doubling
        keys = np.concatenate([keys[common], keys[~common]])
        self._keys = torch.from_numpy(np.resize(keys, _round_up(len(keys), step)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """`key` and `value` are [heads, tokens, head size]."""
        heads = query.shape[1]
        if padding := self._padded_size - self.size:
            query = torch.cat([query, query.new_zeros(padding, *query.shape[1:])])
        query, key = fold(query, len(key)), key.index_select(1, self._keys).mT
        scores = torch.baddbmm(query.new_empty(()), query, key, beta=0, alpha=scale)
        if _largest(scores) > _LARGEST_ROUNDED_SCORE:
            # Again, less each row's best score. That is taken off in fp32, before the rounding.
            best = self._masked(scores).amax(-1, keepdim=True)
            scores = torch.baddbmm(best.neg_(), query, key, alpha=scale)
        output = self._masked(scores).softmax(-1) @ value.index_select(1, self._keys)
        return unfold(output, heads)[: self.size]

    def _masked(self, scores: Tensor) -> Tensor:
        by_head = scores.view(-1, self._padded_size, len(self._keys))
        by_head[..., self._common : self._real].add_(self._mask.to(scores.dtype))
        by_head[..., self._real :].fill_(-torch.inf)
        return scores


def _largest(scores: Tensor) -> float:
    """A bound on the size of each row's best score. Comparing the bits as integers is six times as fast."""
    return scores.view(torch.int16).amax(-1).view(scores.dtype).abs_().max().item()


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
