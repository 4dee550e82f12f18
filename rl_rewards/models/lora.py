"""Merging a LoRA adapter into its base model's weights.

PEFT merges into a loaded model. Engines are given weights, so this works on those.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

_VARIANTS = ("use_dora", "alpha_pattern", "layer_replication", "alora_invocation_tokens", "target_parameters")
_A, _B = ".lora_A.weight", ".lora_B.weight"


def merge(
    base: Mapping[str, "Tensor"], adapter: Mapping[str, "Tensor"], settings: Mapping[str, Any]
) -> dict[str, "Tensor"]:
    """The base's weights with the updates added, and with the modules that the adapter saved whole."""
    adapter = {
        n.removeprefix("base_model.model.").replace(".base_layer.", "."): t for n, t in adapter.items()
    }
    updated = [name.removesuffix(_A) for name in adapter if name.endswith(_A)]
    merged = {**base, **{name: t for name, t in adapter.items() if not name.endswith((_A, _B))}}
    if (
        settings.get("peft_type") != "LORA"
        or any(settings.get(variant) for variant in _VARIANTS)
        or settings.get("init_lora_weights", True) not in (True, False, "gaussian")  # others alter the base
        or any("lora_" in name for name in merged)
        or any(f"{module}.weight" not in merged for module in updated)
    ):
        raise UsageError(
            "only a plain LoRA adapter on the linear layers of its base model can be loaded. "
            "Merge this one with PEFT's merge_and_unload() and save the result"
        )
    for module in updated:
        down, up, weight = adapter[module + _A], adapter[module + _B], merged[f"{module}.weight"]
        rank = len(down)
        scale = settings["lora_alpha"] / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        update = scale * (up.float() @ down.float())
        if settings.get("fan_in_fan_out"):
            update = update.T
        merged[f"{module}.weight"] = (weight.float() + update).to(weight.dtype)
    return merged
