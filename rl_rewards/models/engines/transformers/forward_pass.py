"""The state of one forward pass over a pack, which the model's layers reach through `this_thread`."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_rewards.models.engines.transformers.attention import MaskedAttention, upload
from rl_rewards.models.engines.transformers.flash import (
    FlashAttention,
    Shape,
    SharedPrefixAttention,
    flash_works,
    prefix_groups,
)
from rl_rewards.models.engines.transformers.pack import Pack
from rl_rewards.models.engines.transformers.products import ProductAttention, products_pay

Kernel = FlashAttention | SharedPrefixAttention | ProductAttention | MaskedAttention
# A layer's number, and its keys and values for the rows -> those for all of the pack's keys
Exchange = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class _ThreadState(threading.local):
    forward_pass: "ForwardPass | None" = None


this_thread = _ThreadState()


class _Indices:
    """Arrays by name, each uploaded once to each device that a device map uses."""

    def __init__(self, **arrays: np.ndarray) -> None:
        self._arrays = arrays
        self._uploaded: dict[tuple[torch.device, str], Tensor] = {}

    def on(self, device: torch.device, name: str) -> Tensor:
        if (device, name) not in self._uploaded:
            self._uploaded[device, name] = upload(self._arrays[name], device)
        return self._uploaded[device, name]


def cache_exchange(pack: Pack) -> Exchange:
    """Enter the pack in the cache. The function returned must then be called for every layer."""
    new_slots, new_keys = pack.reserve()
    indices = _Indices(cached_slots=pack.cached_slots, new_slots=new_slots, new_keys=new_keys)

    def exchange(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        # Read before writing: a new token may be given the slot of one that this pack uses.
        if len(slots := indices.on(key.device, "cached_slots")):
            cached_key, cached_value = pack.cache.read(layer, slots)
            key, value = torch.cat([key, cached_key]), torch.cat([value, cached_value])
        if len(slots := indices.on(key.device, "new_slots")):
            new = indices.on(key.device, "new_keys")
            pack.cache.write(layer, slots, key.index_select(0, new), value.index_select(0, new))
        return key, value

    return exchange


class ForwardPass:
    """A range of a pack's rows, on a GPU all of them. Its masks are made once for all layers."""

    def __init__(self, pack: Pack, rows: slice, exchange: Exchange, last_layer: int) -> None:
        self._pack, self._exchange, self._last_layer = pack, exchange, last_layer
        self._rows = np.arange(rows.start, rows.stop)
        scored = pack.scored_rows[np.isin(pack.scored_rows, self._rows)] - rows.start
        self.scored_count = len(scored)
        self._scored = scored if len(scored) else np.zeros(1, np.int64)  # a layer cannot run on no rows
        self._indices = _Indices(scored=self._scored)
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

    @property
    def kernel_names(self) -> set[str]:
        return {kernel.name for kernel in self._kernels.values()}

    def scored_rows(self, device: torch.device) -> Tensor:
        return self._indices.on(device, "scored")

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """One layer's attention. All are [tokens, heads, head size]."""
        key, value = self._exchange(layer, key, value)
        shape = Shape(query.device, query.dtype, query.shape[1], key.shape[1], key.shape[2], bool(window))
        flash = not softcap and flash_works(FlashAttention, shape)
        scored_only = layer == self._last_layer and not flash
        kind = (shape, window, bool(softcap), scored_only)
        if kind not in self._kernels:
            self._kernels[kind] = self._flash_kernel(shape, window) if flash else self._block_kernel(*kind)
        kernel = self._kernels[kind]
        if not scored_only:
            return kernel(query, key, value, scale, softcap)
        rows = self.scored_rows(query.device)
        return query.new_zeros(query.shape).index_copy_(
            0, rows, kernel(query[rows], key, value, scale, softcap)
        )

    def keep_scored_rows(self, states: Tensor) -> Tensor:
        return states.index_select(1, self.scored_rows(states.device))

    def restore_rows(self, states: Tensor) -> Tensor:
        whole = states.new_zeros(1, len(self._rows), states.shape[-1])
        return whole.index_copy_(1, self.scored_rows(states.device), states)

    def _flash_kernel(self, shape: Shape, window: int | None) -> Kernel:
        shares = not window and prefix_groups(self._pack) and flash_works(SharedPrefixAttention, shape)
        return (SharedPrefixAttention if shares else FlashAttention)(self._pack, window, shape.device)

    def _block_kernel(self, shape: Shape, window: int | None, capped: bool, scored_only: bool) -> Kernel:
        rows = self._rows[self._scored] if scored_only else self._rows
        products = not capped and products_pay(shape.device, shape.dtype)
        return (ProductAttention if products else MaskedAttention)(self._pack, rows, window, shape.device)
