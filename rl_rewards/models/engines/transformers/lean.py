"""The same arithmetic with fewer passes over memory, for the layers that most reward models have.

transformers keeps every intermediate for a backward pass, which never comes here.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_rewards.models.engines.transformers.forward_pass import this_thread
from rl_rewards.models.engines.transformers.onednn import OneDnnLinear

_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3")


def make_lean(model: nn.Module) -> None:
    """Replace the forward methods of this model's norms, MLPs and attention layers."""
    for module in model.modules():
        kind = type(module).__name__
        if kind.removesuffix("RMSNorm") in _LLAMA_LIKE:
            replace_forward(module, functools.partial(_rms_norm, module))
        elif kind.removesuffix("MLP") in _LLAMA_LIKE and model.config.hidden_act == "silu":
            replace_forward(module, functools.partial(_gated_mlp, module))
        elif kind.removesuffix("Attention") in _LLAMA_LIKE:
            replace_forward(module, functools.partial(_self_attention, module, forward_of(module)))


def forward_of(module: nn.Module) -> Callable[..., Any]:
    return getattr(module, _forward_name(module))


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    setattr(module, _forward_name(module), forward)


def _forward_name(module: nn.Module) -> str:
    """Under a device map, `forward` is accelerate's wrapper, which fetches weights and moves inputs."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _rms_norm(norm: Any, states: Tensor) -> Tensor:
    if states.device.type != "cpu":  # one fused kernel
        return functional.rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)
    wide = states.to(torch.float32, copy=True)
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = length.square_().div_(states.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return wide.mul_(scale).to(states.dtype).mul_(norm.weight)


def _gated_mlp(mlp: Any, states: Tensor) -> Tensor:
    if isinstance(mlp.gate_proj, OneDnnLinear):
        return mlp.down_proj(mlp.up_proj(states).mul_(mlp.gate_proj(states, "swish")))
    return mlp.down_proj(functional.silu(mlp.gate_proj(states), inplace=True).mul_(mlp.up_proj(states)))


def _self_attention(layer: Any, usual: Callable[..., Any], **inputs: Any) -> Any:
    if not (forward_pass := this_thread.forward_pass):
        return usual(**inputs)
    states, (cos, sin) = inputs["hidden_states"], inputs["position_embeddings"]
    query, key, value = (
        project(states)[0].unflatten(-1, (-1, layer.head_dim))
        for project in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    query, key = (_rotate(heads, cos[0, :, None], sin[0, :, None]) for heads in (query, key))
    # Qwen sets a window for each layer, and Mistral one for all.
    window = layer.config.sliding_window if layer.config.model_type == "mistral" else None
    window = getattr(layer, "sliding_window", window)
    output = forward_pass.attend(layer.layer_idx, query, key, value, layer.scaling, window, None)
    return layer.o_proj(output.flatten(1)[None]), None


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = heads.shape[-1] // 2
    rotated = heads * cos
    rotated[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-1)
    rotated[..., half:].addcmul_(heads[..., :half], sin[..., half:])
    return rotated
