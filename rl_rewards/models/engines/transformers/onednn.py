"""Linear layers on a CPU, with their weights laid out once for oneDNN.

torch lays a bf16 weight out again for every product. It gives fp32 products to MKL, which on AMD's CPUs is
as little as half as fast.
"""

import platform

import torch
from torch import Tensor, nn

_USUAL_ROWS = 1024  # a hint for the layout; any number of rows works
# Layers that the decoders we pack only ever call. They may read other layers' weights.
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class OneDnnLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_ROWS)
        self._bias = layer.bias

    def forward(self, states: Tensor, activation: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self._weight, self._bias, activation, [], "")


def use_onednn(model: nn.Module) -> None:
    """Replace a decoder's projections, where oneDNN can run them."""
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if name in _PROJECTIONS and type(layer) is nn.Linear and _supported(layer.weight.dtype):
                setattr(parent, name, OneDnnLinear(layer))


def _supported(dtype: torch.dtype) -> bool:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
