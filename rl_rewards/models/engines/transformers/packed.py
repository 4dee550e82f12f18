"""Running a decoder on packs: each shared prefix once, and no padding.

The model is transformers' own. Only its attention function is ours.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from rl_rewards.models.engines.transformers.attention import upload
from rl_rewards.models.engines.transformers.forward_pass import (
    Exchange,
    ForwardPass,
    cache_exchange,
    this_thread,
)
from rl_rewards.models.engines.transformers.lanes import Lanes
from rl_rewards.models.engines.transformers.lean import make_lean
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


def can_pack(config: Any) -> bool:
    return (
        config.model_type in PACKABLE
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and "longrope" not in str(getattr(config, "rope_parameters", ""))  # it depends on the input's length
    )


class PackedRunner:
    def __init__(self, model: nn.Module, readout: Readout, cache: PrefixCache, lanes: Lanes | None) -> None:
        self._model, self._readout, self._cache, self._lanes = model, readout, cache, lanes
        self._kernels_used: set[str] = set()
        make_lean(model)
        self._layers = next(m for m in model.base_model.children() if isinstance(m, nn.ModuleList))

    @property
    def attention_path(self) -> str:
        return ", ".join(["packed", *sorted(self._kernels_used)])

    def order(self, inputs: Iterable[Tokens]) -> list[Tokens]:
        return sorted(inputs, key=lambda tokens: tokens.ids)

    def take(self, inputs: Iterable[Tokens], budget: int) -> Pack:
        """A budget of 0 is the last resort: one input, and no memory for the cache."""
        return Pack(inputs, budget, self._cache if budget else PrefixCache(0))

    def run(self, pack: Pack, device: torch.device) -> Tensor:
        def forward(rows: slice, exchange: Exchange) -> Tensor:
            forward_pass = ForwardPass(pack, rows, exchange, last_layer=len(self._layers) - 1)
            this_thread.forward_pass = forward_pass
            try:
                outputs = self._readout(
                    forward_pass.scored_rows(device),
                    input_ids=upload(pack.ids[rows], device)[None],
                    position_ids=upload(pack.depth[rows], device)[None],
                )
            finally:
                this_thread.forward_pass = None
            self._kernels_used.update(forward_pass.kernel_names)
            return outputs[: forward_pass.scored_count]

        try:
            with self._packed():
                if self._lanes and self._lanes.suit(pack):
                    return self._lanes.run(forward, pack, cache_exchange(pack))
                return forward(slice(0, len(pack.ids)), cache_exchange(pack))
        except BaseException:
            self._cache.clear()  # it lists tokens that some layers have not written
            raise

    def free(self) -> None:
        self._cache.clear()

    @contextmanager
    def _packed(self) -> Iterator[None]:
        """Afterwards the model is as it was, and can generate."""
        config, hooks = self._model.config, []
        for name, module in self._layers[-1].named_modules():
            if name.rpartition(".")[2] in _AFTER_KEYS_AND_VALUES:
                hooks += [
                    module.register_forward_pre_hook(lambda _, inputs: _pass().keep_scored_rows(*inputs)),
                    module.register_forward_hook(lambda _, inputs, output: _pass().restore_rows(output)),
                ]
        # In transformers 5.15, GPT-J calls a method of its own and not the attention interface.
        old_style = [layer.attn for layer in self._layers if hasattr(getattr(layer, "attn", None), "_attn")]
        for module in old_style:
            module._attn = _gptj_attention.__get__(module)
        usual, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            yield
        finally:
            config._attn_implementation = usual
            for hook in hooks:
                hook.remove()
            for module in old_style:
                del module._attn


def _pass() -> ForwardPass:
    forward_pass = this_thread.forward_pass
    assert forward_pass
    return forward_pass


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    window, softcap = options.get("sliding_window"), options.get("softcap")
    return _pass().attend(module.layer_idx, query, key, value, scaling, window, softcap)[None], None


def _gptj_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None
) -> tuple[Tensor, None]:
    output, _ = _attention(module, query, key, value, None, scaling=module.head_dim**-0.5)
    return output.transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attention)
