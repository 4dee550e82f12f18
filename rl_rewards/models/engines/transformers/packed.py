"""Running a decoder on packs: each shared prefix once, and no padding.

The model is transformers' own. Only its attention function is ours.
"""

import contextvars
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from rl_rewards.models.engines.transformers.attention import (
    FlashAttention,
    MaskedAttention,
    Shape,
    flash_works,
    upload,
)
from rl_rewards.models.engines.transformers.pack import Pack
from rl_rewards.models.engines.transformers.prefix_cache import PrefixCache
from rl_rewards.models.engines.transformers.readout import Readout
from rl_rewards.models.network import Tokens

# Decoders whose tokens meet only in attention, and which tell it of any window or soft cap.
# The tests check each against its plain forward pass.
PACKABLE = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt_neox", "gptj", "granite", "llama", "mistral"),
    *("mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
# Nothing attends to the last layer's output, so these parts of it are needed only where the head reads.
_AFTER_KEYS_AND_VALUES = ("q_proj", "o_proj", "out_proj", "dense", "mlp")
_ATTENTION = "rl_rewards_packed"

_current: contextvars.ContextVar["_Pass"] = contextvars.ContextVar("pass")


def can_pack(config: Any) -> bool:
    return (
        config.model_type in PACKABLE
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and "longrope" not in str(getattr(config, "rope_parameters", ""))  # it depends on the input's length
    )


class PackedRunner:
    def __init__(self, model: nn.Module, readout: Readout, cache: PrefixCache) -> None:
        self._model, self._readout, self._cache = model, readout, cache
        self._layers = next(m for m in model.base_model.children() if isinstance(m, nn.ModuleList))

    def order(self, inputs: Iterable[Tokens]) -> list[Tokens]:
        return sorted(inputs, key=lambda tokens: tokens.ids)

    def take(self, inputs: Iterable[Tokens], budget: int) -> Pack:
        return Pack(inputs, budget, self._cache)

    def run(self, pack: Pack, device: torch.device) -> Tensor:
        try:
            with self._packed(_Pass(pack, self._cache, last_layer=len(self._layers) - 1)) as forward_pass:
                return self._readout(
                    forward_pass.on(device, "scored_rows"),
                    input_ids=upload(pack.ids, device)[None],
                    position_ids=upload(pack.depth[: len(pack.ids)], device)[None],
                )
        except BaseException:
            self._cache.clear()  # it lists tokens that some layers have not written
            raise

    def free(self) -> None:
        self._cache.clear()

    @contextmanager
    def _packed(self, forward_pass: "_Pass") -> Iterator["_Pass"]:
        """Afterwards the model is as it was, and can generate."""
        config, hooks = self._model.config, []
        for name, module in self._layers[-1].named_modules():
            if name.rpartition(".")[2] in _AFTER_KEYS_AND_VALUES:
                hooks.append(module.register_forward_pre_hook(forward_pass.keep_scored_rows))
                hooks.append(module.register_forward_hook(forward_pass.restore_rows))
        # Before transformers 5.27, GPT-J calls a method of its own and not the attention interface.
        old_style = [layer.attn for layer in self._layers if hasattr(getattr(layer, "attn", None), "_attn")]
        for module in old_style:
            module._attn = _gptj_attention.__get__(module)
        usual, config._attn_implementation = config._attn_implementation, _ATTENTION
        token = _current.set(forward_pass)
        try:
            yield forward_pass
        finally:
            _current.reset(token)
            config._attn_implementation = usual
            for hook in hooks:
                hook.remove()
            for module in old_style:
                del module._attn


class _Pass:
    """What the layers share during one forward pass. With a device map, they are on several devices."""

    def __init__(self, pack: Pack, cache: PrefixCache, last_layer: int) -> None:
        self._pack, self._cache, self._last_layer = pack, cache, last_layer
        new_slots, new_keys = pack.reserve(cache)
        self._indices = {
            "scored_rows": pack.scored_rows,
            "cached_slots": pack.cached_slots,
            "new_slots": new_slots,
            "new_keys": new_keys,
        }
        self._uploaded: dict[tuple[torch.device, str], Tensor] = {}
        self._kernels: dict[tuple[Any, ...], FlashAttention | MaskedAttention] = {}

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
        softcap: Any,
    ) -> Tensor:
        key, value = self._exchange_with_cache(layer, key, value)
        shape = Shape(query.device, query.dtype, query.shape[1], *key.shape[1:], windowed=bool(window))  # type: ignore[call-arg,misc]
        flash = not softcap and query.device.type != "cpu" and flash_works(shape)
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


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    window, softcap = options.get("sliding_window"), options.get("softcap")
    return _current.get().attend(module.layer_idx, query, key, value, scaling, window, softcap)[None], None


def _gptj_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None
) -> tuple[Tensor, None]:
    output, _ = _attention(module, query, key, value, None, scaling=module.head_dim**-0.5)
    return output.transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attention)
