"""Faster replacements for the layers that most reward models have. They do the same arithmetic."""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_rewards.models.engines.transformers.forward_pass import this_thread

# These architectures define their norm, MLP and attention as Llama does.
_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3")

# The packable decoders only ever call these linear layers. They may read other layers' weights directly,
# so those cannot be replaced.
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_TYPICAL_ROWS = 1024  # oneDNN takes this as a hint for the layout. Any number of rows works.


def use_in_place_layers(model: nn.Module) -> None:
    """Give a Llama-like model's norms, MLPs and attention layers forward methods that work in place.

    transformers keeps every intermediate result for a backward pass, which never comes here. Overwriting
    those results takes fewer passes over memory.
    """
    for module in model.modules():
        class_name = type(module).__name__
        if class_name.removesuffix("RMSNorm") in _LLAMA_LIKE:
            set_forward(module, partial(_rms_norm, module))
        elif class_name.removesuffix("MLP") in _LLAMA_LIKE and model.config.hidden_act == "silu":
            set_forward(module, partial(_gated_mlp, module))
        elif class_name.removesuffix("Attention") in _LLAMA_LIKE:
            set_forward(module, partial(_self_attention, module, get_forward(module)))


def get_forward(module: nn.Module) -> Callable[..., Any]:
    return getattr(module, _forward_attribute(module))


def set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    setattr(module, _forward_attribute(module), forward)


def _forward_attribute(module: nn.Module) -> str:
    # Under a device map, `forward` is accelerate's wrapper, which fetches weights and moves inputs. The
    # wrapper has to stay, and it calls `_old_forward`.
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _rms_norm(norm: Any, states: Tensor) -> Tensor:
    if states.device.type != "cpu":
        # On a GPU, torch does this in one fused kernel.
        return functional.rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)
    fp32_states = states.to(torch.float32, copy=True)
    mean_square = torch.linalg.vector_norm(fp32_states, dim=-1, keepdim=True).square_().div_(states.shape[-1])
    scale = mean_square.add_(norm.variance_epsilon).rsqrt_()
    return fp32_states.mul_(scale).to(states.dtype).mul_(norm.weight)


def _gated_mlp(mlp: Any, states: Tensor) -> Tensor:
    if isinstance(mlp.gate_proj, OneDnnLinear):
        # oneDNN fuses SiLU, which it calls swish, into the matrix product.
        hidden = mlp.up_proj(states).mul_(mlp.gate_proj(states, "swish"))
    else:
        hidden = functional.silu(mlp.gate_proj(states), inplace=True).mul_(mlp.up_proj(states))
    return mlp.down_proj(hidden)


def _self_attention(layer: Any, original_forward: Callable[..., Any], **inputs: Any) -> Any:
    forward_pass = this_thread.forward_pass
    if forward_pass is None:  # The model is generating, which does not use packs.
        return original_forward(**inputs)

    # A pack is a batch of one sequence. Drop that dimension, to get [tokens, heads, head size].
    states = inputs["hidden_states"]
    head_shape = (-1, layer.head_dim)
    query = layer.q_proj(states)[0].unflatten(-1, head_shape)
    key = layer.k_proj(states)[0].unflatten(-1, head_shape)
    value = layer.v_proj(states)[0].unflatten(-1, head_shape)
    if hasattr(layer, "q_norm"):
        query = layer.q_norm(query)
        key = layer.k_norm(key)

    cos, sin = (table[0, :, None] for table in inputs["position_embeddings"])
    query = _apply_rotary(query, cos, sin)
    key = _apply_rotary(key, cos, sin)

    window = None
    if hasattr(layer, "sliding_window"):  # Qwen sets a window for each layer.
        window = layer.sliding_window
    elif layer.config.model_type == "mistral":
        window = layer.config.sliding_window

    output = forward_pass.attend(layer.layer_idx, query, key, value, layer.scaling, window, softcap=None)
    return layer.o_proj(output.flatten(1)[None]), None


def _apply_rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = heads.shape[-1] // 2
    rotated = heads * cos
    rotated[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-1)
    rotated[..., half:].addcmul_(heads[..., :half], sin[..., half:])
    return rotated


def use_onednn(model: nn.Module) -> None:
    """Replace a decoder's projections with `OneDnnLinear`, if this CPU can run them."""
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if name in _PROJECTIONS and type(layer) is nn.Linear and _onednn_supports(layer.weight.dtype):
                setattr(parent, name, OneDnnLinear(layer))


class OneDnnLinear(nn.Module):
    """A linear layer for a CPU, whose weight is converted to oneDNN's layout once.

    `nn.Linear` converts a bf16 weight again for every product. It gives fp32 products to MKL, which can be
    half as fast on AMD's CPUs.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
        self._bias = layer.bias

    def forward(self, states: Tensor, activation: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self._weight, self._bias, activation, [], "")


def _onednn_supports(dtype: torch.dtype) -> bool:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32
