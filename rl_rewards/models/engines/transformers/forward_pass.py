"""The state of one forward pass over a pack, which the model's layers reach through `current_pass`."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_rewards.models.engines.transformers.attention import (
    FlashAttention,
    MaskedAttention,
    Shape,
    flash_works,
    upload,
)
from rl_rewards.models.engines.transformers.pack import Pack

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
        self._kernels: dict[tuple[Any, ...], FlashAttention | MaskedAttention] = {}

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
        flash = not softcap and flash_works(shape)
        scored_only = layer == self._last_layer and not flash
        kernel = self._kernel(query.device, window, flash, scored_only)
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

    def _kernel(
        self, device: torch.device, window: int | None, flash: bool, scored_only: bool
    ) -> FlashAttention | MaskedAttention:
        kind, pack = (device, window, flash, scored_only), self._pack
        if kind not in self._kernels:
            rows = pack.scored_rows if scored_only else np.arange(len(pack.ids))
            self._kernels[kind] = (
                FlashAttention(pack, window, device) if flash else MaskedAttention(pack, rows, window, device)
            )
        return self._kernels[kind]
