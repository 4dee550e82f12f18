"""The kernels that compute attention over a pack, in which a row attends only to its own input's tokens.

A kernel is built once for a forward pass, and is then called for each layer. Its queries, keys, values and
output have the shape [tokens, heads, head size]. `pack.py` defines rows and keys.
"""

import functools
import inspect
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rl_rewards.models.engines.transformers.pack import Pack, PrefixCache
from rl_rewards.models.network import Tokens

logger = logging.getLogger(__name__)

# Masked attention. Small blocks skip more of the masked pairs, but on a GPU few calls matter more.
_CPU_BLOCK_ROWS = 96
_GPU_BLOCK_ROWS = 1024
# A wider mask is rebuilt in each layer, because keeping it would make memory quadratic in an input's length.
_MAX_CACHED_MASK_KEYS = 4096

# Product attention. Small blocks skip more of the masked pairs, and large blocks copy their keys less often.
_SHORT_INPUT_BLOCK_ROWS = 64
_LONG_INPUT_BLOCK_ROWS = 128
_LONG_INPUT_MEAN_POSITION = 768
_MAX_BF16_SCORE = 32  # Above this size, bf16 blurs the differences between attention scores.

# Flash attention. Merging two outputs moves about eight times as many bytes for a row as copying moves for
# a key. So attending to a prefix separately pays only if the prefix is long beside the rows that share it.
_MIN_PREFIX_TOKENS_PER_ROW = 8
_MIN_PREFIX_TOKENS = 256
# The flash kernel's window is (tokens before, tokens after), where -1 means no limit.
_CAUSAL = (-1, 0)
_UNMASKED = (-1, -1)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without waiting for the GPU's queued work."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class MaskedAttention:
    """Works on any device. Each block of rows attends, through a mask, to the keys that any of them sees."""

    name = "masked"

    def __init__(self, pack: Pack, rows: np.ndarray, window: int | None, device: torch.device) -> None:
        max_block_rows = _CPU_BLOCK_ROWS if device.type == "cpu" else _GPU_BLOCK_ROWS
        self._block_sizes: list[int] = []
        self._blocks: list[tuple[Tensor, _Mask]] = []
        for block_rows in np.array_split(rows, math.ceil(len(rows) / max_block_rows)):
            keys = pack.keys_visible_to_any(block_rows, window)
            self._block_sizes.append(len(block_rows))
            self._blocks.append((upload(keys, device), _Mask(pack, block_rows, keys, window, device)))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        outputs = []
        for (keys, mask), block_query in zip(self._blocks, query.split(self._block_sizes), strict=True):
            block_key = key.index_select(0, keys)
            block_value = value.index_select(0, keys)
            block_mask = mask.tensor(query.dtype)
            outputs.append(_attend_with_mask(block_query, block_key, block_value, block_mask, scale, softcap))
        return torch.cat(outputs)


def _attend_with_mask(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None
) -> Tensor:
    heads = query.shape[1]
    key_heads = key.shape[1]
    query = _fold_heads(query, key_heads)
    key = key.transpose(0, 1)
    value = value.transpose(0, 1)
    # Repeat the mask for each query head that was folded into the rows.
    mask = mask.expand(heads // key_heads, -1, -1).flatten(0, 1)
    if softcap:  # torch's fused kernel has no soft cap.
        scores = query.float() @ key.float().mT
        scores.mul_(scale / softcap).tanh_().mul_(softcap).add_(mask)
        output = scores.softmax(-1).to(value.dtype) @ value
    else:
        output = scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=scale)[0]
    return _unfold_heads(output, heads)


class _Mask:
    """An additive mask: zero where a row can attend to a key, and minus infinity elsewhere."""

    def __init__(
        self, pack: Pack, rows: np.ndarray, keys: np.ndarray, window: int | None, device: torch.device
    ) -> None:
        per_row = np.stack([rows, pack.window_starts(rows, window)])
        per_key = np.stack([pack.visible_from[keys], pack.visible_until[keys], pack.position_ids[keys]])
        self._per_row = upload(per_row[..., None], device)
        self._per_key = upload(per_key, device)
        self._cached: Tensor | None = None

    def tensor(self, dtype: torch.dtype) -> Tensor:
        """Return the mask as [rows, keys]."""
        if self._cached is not None:
            return self._cached
        row, window_start = self._per_row
        visible_from, visible_until, position = self._per_key
        visible = (visible_from <= row) & (row < visible_until) & (position >= window_start)
        mask = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
        if len(position) <= _MAX_CACHED_MASK_KEYS:
            self._cached = mask
        return mask


def _fold_heads(query: Tensor, key_heads: int) -> Tensor:
    """Reshape to [key heads, rows, head size]. Query heads that share a key head become further rows."""
    return query.transpose(0, 1).reshape(key_heads, -1, query.shape[-1])


def _unfold_heads(output: Tensor, heads: int) -> Tensor:
    return output.reshape(heads, -1, output.shape[-1]).transpose(0, 1)


def products_are_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether this is bf16 on a CPU that has bf16 instructions and no AMX.

    On such a CPU, torch's fused attention leaves those instructions unused, and is half as fast as plain
    matrix products.
    """
    if device.type != "cpu" or dtype != torch.bfloat16:
        return False
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


class ProductAttention:
    """Computes attention on a CPU as plain bf16 matrix products, one block of rows at a time."""

    name = "products"

    def __init__(self, pack: Pack, rows: np.ndarray, window: int | None, device: torch.device) -> None:
        is_long = pack.position_ids[rows].mean() > _LONG_INPUT_MEAN_POSITION
        size = _LONG_INPUT_BLOCK_ROWS if is_long else _SHORT_INPUT_BLOCK_ROWS
        self._blocks = [
            _ProductBlock(pack, rows[start : start + size], window, device)
            for start in range(0, len(rows), size)
        ]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        assert not softcap
        key = key.transpose(0, 1).contiguous()
        value = value.transpose(0, 1).contiguous()
        output = query.new_empty(query.shape)
        sizes = [block.row_count for block in self._blocks]
        parts = zip(self._blocks, query.split(sizes), output.split(sizes), strict=True)
        for block, block_query, block_output in parts:
            block_output.copy_(block.attend(block_query, key, value, scale))
        return output


class _ProductBlock:
    """A block of rows, and the keys that they attend to.

    oneDNN compiles code for each new shape, so rows and keys are padded to a few sizes. The keys that every
    row sees come first, then the keys that need a mask, and then the padding.
    """

    def __init__(self, pack: Pack, rows: np.ndarray, window: int | None, device: torch.device) -> None:
        self.row_count = len(rows)
        self._padded_row_count = _round_up(len(rows), 16)

        keys = pack.keys_visible_to_any(rows, window)
        is_common = pack.is_visible_to_all(rows, keys, window)
        common_keys = keys[is_common]
        masked_keys = keys[~is_common]
        self._mask_start = len(common_keys)
        self._padding_start = len(keys)
        # np.resize pads an array by repeating it.
        self._mask = _Mask(pack, np.resize(rows, self._padded_row_count), masked_keys, window, device)

        step = max(32, 2 ** len(keys).bit_length() // 32)  # This gives 16 sizes between two powers of two.
        ordered_keys = np.concatenate([common_keys, masked_keys])
        self._keys = torch.from_numpy(np.resize(ordered_keys, _round_up(len(keys), step)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Return the block's output. Here `key` and `value` have the shape [heads, tokens, head size]."""
        heads = query.shape[1]
        padding = self._padded_row_count - self.row_count
        if padding:
            query = torch.cat([query, query.new_zeros(padding, *query.shape[1:])])
        query = _fold_heads(query, key_heads=len(key))
        key = key.index_select(1, self._keys).mT

        scores = torch.baddbmm(query.new_empty(()), query, key, beta=0, alpha=scale)
        if _top_score_bound(scores) > _MAX_BF16_SCORE:
            # Compute the scores again, minus each row's top score. baddbmm subtracts in fp32, before it
            # rounds to bf16, so the differences between scores survive.
            top_scores = self._apply_mask(scores).amax(-1, keepdim=True)
            scores = torch.baddbmm(top_scores.neg_(), query, key, alpha=scale)
        output = self._apply_mask(scores).softmax(-1) @ value.index_select(1, self._keys)
        return _unfold_heads(output, heads)[: self.row_count]

    def _apply_mask(self, scores: Tensor) -> Tensor:
        """Mask the scores in place, and return them."""
        by_head = scores.view(-1, self._padded_row_count, len(self._keys))
        by_head[..., self._mask_start : self._padding_start].add_(self._mask.tensor(scores.dtype))
        by_head[..., self._padding_start :].fill_(-torch.inf)
        return scores


def _top_score_bound(scores: Tensor) -> float:
    """Return an upper bound on the absolute value of every row's top score.

    Comparing the bits as integers is six times as fast as comparing bf16. It finds a row's top score if
    that is positive, and otherwise the row's most negative score.
    """
    extremes = scores.view(torch.int16).amax(-1).view(scores.dtype)
    return extremes.abs_().max().item()


def _round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step


class FlashAttention:
    """Calls the GPU's variable-length flash kernel, which needs no mask.

    Each input's rows attend to a copy of all of that input's keys, including the shared ones.
    """

    name = "flash"

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        window_size = (window - 1, 0) if window else _CAUSAL
        self._attend = _VarlenAttention(pack.row_counts.tolist(), pack.paths, window_size, device)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        output, _ = self._attend(query, key, value, scale)
        return output


class SharedPrefixAttention:
    """Flash attention that does not copy a long prefix for each of the short inputs that share it.

    In one call, each input attends to its own keys. In a second, each group attends to its shared prefix.
    The two outputs are then weighted by their log-sum-exps, which gives the softmax over all the keys.
    """

    name = "flash with shared prefixes"

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        assert not window
        own_keys = list(pack.paths)
        group_rows = []
        group_prefixes = []
        for group in shared_prefix_groups(pack):
            first, last = group[0], group[-1]
            prefix_length = min(pack.shared_lengths[index] for index in group)
            group_rows.append(np.arange(pack.row_ends[first - 1], pack.row_ends[last]))
            group_prefixes.append(pack.paths[first][:prefix_length])
            for index in group:
                own_keys[index] = pack.paths[index][prefix_length:]

        group_sizes = [len(rows) for rows in group_rows]
        self._grouped_rows = upload(np.concatenate(group_rows), device)
        self._attend_to_own_keys = _VarlenAttention(pack.row_counts.tolist(), own_keys, _CAUSAL, device)
        self._attend_to_prefixes = _VarlenAttention(group_sizes, group_prefixes, _UNMASKED, device)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        rows = self._grouped_rows
        output, own_lse = self._attend_to_own_keys(query, key, value, scale)
        prefix_output, prefix_lse = self._attend_to_prefixes(query.index_select(0, rows), key, value, scale)
        # The prefix's share of the softmax is exp(prefix) / (exp(prefix) + exp(own)), which is a sigmoid.
        prefix_share = (prefix_lse - own_lse.index_select(1, rows)).sigmoid_().T[..., None]
        merged = output.index_select(0, rows).float().lerp_(prefix_output.float(), prefix_share)
        return output.index_copy_(0, rows, merged.to(output.dtype))


def shared_prefix_groups(pack: Pack) -> list[list[int]]:
    """Return the groups of consecutive inputs that each add few rows to a long shared prefix.

    An input shares its prefix with the input before it, so the pack's first input is never in a group.
    """
    min_prefix_lengths = np.maximum(_MIN_PREFIX_TOKENS_PER_ROW * pack.row_counts, _MIN_PREFIX_TOKENS)
    has_long_prefix = np.array(pack.shared_lengths) >= min_prefix_lengths
    runs = itertools.groupby(range(len(pack.inputs)), key=lambda index: has_long_prefix[index])
    return [list(indices) for is_group, indices in runs if is_group]


class _VarlenAttention:
    """One call of torch's `varlen_attn`. Sequence i is the next `row_counts[i]` rows, against `keys[i]`."""

    def __init__(
        self,
        row_counts: Sequence[int],
        keys: Sequence[np.ndarray],
        window_size: tuple[int, int],
        device: torch.device,
    ) -> None:
        key_counts = [len(sequence) for sequence in keys]
        self._window_size = window_size
        self._keys = upload(np.concatenate(keys), device)
        self._row_offsets = upload(np.cumsum([0, *row_counts], dtype=np.int32), device)
        self._key_offsets = upload(np.cumsum([0, *key_counts], dtype=np.int32), device)
        # These only have to be upper bounds. A maximum of 1 would switch the kernel to its decoding layout,
        # which `flash_works` does not test.
        self._max_rows = max(2, *row_counts)
        self._max_keys = max(2, *key_counts)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Return the output, and the log-sum-exp of the scores as [heads, rows]."""
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        return varlen_attn(
            query,
            key.index_select(0, self._keys),
            value.index_select(0, self._keys),
            self._row_offsets,
            self._key_offsets,
            self._max_rows,
            self._max_keys,
            return_aux=AuxRequest(lse=True),
            scale=scale,
            window_size=self._window_size,
            **_grouped_query_arguments(varlen_attn),
        )


@functools.cache
def _grouped_query_arguments(varlen_attn: Callable[..., Any]) -> dict[str, bool]:
    """torch 2.11 accepts grouped-query attention without being told. From 2.12 it needs `enable_gqa`."""
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        return {"enable_gqa": True}
    return {}


FlashKernel = type[FlashAttention | SharedPrefixAttention]


@dataclass(frozen=True)
class LayerSpec:
    """The properties of an attention layer that decide whether a flash kernel can run it."""

    device: torch.device
    dtype: torch.dtype
    query_heads: int
    key_heads: int
    head_size: int
    has_window: bool


@functools.cache
def flash_works(kernel: FlashKernel, spec: LayerSpec) -> bool:
    """Return whether the kernel gives the right result here. That depends on the GPU and on torch."""
    if spec.device.type == "cpu" or spec.dtype == torch.float32:
        return False
    failure = flash_failure(kernel, spec)
    if failure:
        logger.warning(
            "Slower attention stands in for '%s', which needs at least torch 2.11 and an Ampere GPU: %s",
            kernel.name,
            failure,
        )
    return failure is None


def flash_failure(kernel: FlashKernel, spec: LayerSpec) -> str | None:
    """Compare the kernel with masked attention on a small pack. Return what went wrong, or None."""
    inputs = []
    for prompt_token in (1, 2):
        for length in (3, 5, 9):
            inputs.append(Tokens.read_at_end([prompt_token] * _MIN_PREFIX_TOKENS + [length] * length))
    pack = Pack(inputs, 4 * _MIN_PREFIX_TOKENS, PrefixCache(0))
    rows = np.arange(len(pack.ids))
    window = 5 if spec.has_window else None

    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(len(rows), heads, spec.head_size, generator=generator).to(spec.device, spec.dtype)
        for heads in (spec.query_heads, spec.key_heads, spec.key_heads)
    )
    scale = 3 * spec.head_size**-0.5  # A sharp softmax makes one wrong key stand out among hundreds.
    expected = MaskedAttention(pack, rows, window, spec.device)(query, key, value, scale, None)
    try:
        actual = kernel(pack, window, spec.device)(query, key, value, scale, None)
        agrees = torch.allclose(actual, expected, atol=0.1, rtol=0.02)
    except torch.OutOfMemoryError:
        raise  # This says nothing about the kernel, and the engine recovers from it.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if agrees else "it disagrees with masked attention"
