"""The state of one forward pass over a pack, which the model's layers reach through `current_pass`."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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

current_pass: ContextVar["ForwardPass | None"] = ContextVar("current_pass", default=None)


class ForwardPass:
    """Indices and masks are made once for all layers, on each device that a device map uses."""

    def __init__(self, pack: Pack, last_layer: int) -> None:
        self._pack, self._cache, self._last_layer = pack, pack.cache, last_layer
        new_slots, new_keys = pack.reserve()
        self._indices = {
            "scored_rows": pack.scored_rows,
            "cached_slots": pack.cached_slots,
            "new_slots": new_slots,
            "new_keys": new_keys,
        }
        self._uploaded: dict[tuple[torch.device, str], Tensor] = {}
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

    @property
    def kernel_names(self) -> set[str]:
        return {kernel.name for kernel in self._kernels.values()}

    def on(self, device: torch.device, name: str) -> Tensor:
        if (device, name) not in self._uploaded:
            self._uploaded[device, name] = upload(self._indices[name], device)
        return self._uploaded[device, name]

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
        key, value = self._exchange_with_cache(layer, key, value)
        shape = Shape(query.device, query.dtype, query.shape[1], key.shape[1], key.shape[2], bool(window))
        flash = not softcap and flash_works(FlashAttention, shape)
        scored_only = layer == self._last_layer and not flash
        kind = (shape, window, bool(softcap), scored_only)
        if kind not in self._kernels:
            self._kernels[kind] = self._flash_kernel(shape, window) if flash else self._block_kernel(*kind)
        kernel = self._kernels[kind]
        if not scored_only:
            return kernel(query, key, value, scale, softcap)
        rows = self.on(query.device, "scored_rows")
        return query.new_zeros(query.shape).index_copy_(
            0, rows, kernel(query[rows], key, value, scale, softcap)
        )

    def keep_scored_rows(self, module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        (states,) = inputs
        return (states.index_select(1, self.on(states.device, "scored_rows")),)

    def restore_rows(self, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        whole = output.new_zeros(1, len(self._pack.ids), output.shape[-1])
        return whole.index_copy_(1, self.on(output.device, "scored_rows"), output)

    def _exchange_with_cache(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Read before writing: a new token may be given the slot of one that this pack uses."""
        if len(slots := self.on(key.device, "cached_slots")):
            cached_key, cached_value = self._cache.read(layer, slots)
            key, value = torch.cat([key, cached_key]), torch.cat([value, cached_value])
        if len(slots := self.on(key.device, "new_slots")):
            new = self.on(key.device, "new_keys")
            self._cache.write(layer, slots, key.index_select(0, new), value.index_select(0, new))
        return key, value

    def _flash_kernel(self, shape: Shape, window: int | None) -> Kernel:
        shares = not window and prefix_groups(self._pack) and flash_works(SharedPrefixAttention, shape)
        return (SharedPrefixAttention if shares else FlashAttention)(self._pack, window, shape.device)

    def _block_kernel(self, shape: Shape, window: int | None, capped: bool, scored_only: bool) -> Kernel:
        rows = self._pack.scored_rows if scored_only else np.arange(len(self._pack.ids))
        products = not capped and products_pay(shape.device, shape.dtype)
        return (ProductAttention if products else MaskedAttention)(self._pack, rows, window, shape.device)
