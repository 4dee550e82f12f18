"""A network as vLLM is given it.

Of a reward model, vLLM runs only the backbone, and the family's own head is applied to the hidden
states that come back. So the head is the same as on the other engine, at any tensor-parallel size.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engines.devices import FLOAT_DTYPES
from rl_rewards.models.engines.vllm.convert import converted
from rl_rewards.models.families.weights import format_names
from rl_rewards.models.network import Backbone, Classifier, Head, LanguageModel, Network

OTHER_ENGINE = 'Use engine="transformers"'


@dataclass(frozen=True)
class Model:
    """`arguments` are those of `vllm.LLM` that say what to load."""

    name: str
    config: Any
    parameters: int
    arguments: Mapping[str, Any]
    head: Head | None = None
    packed_bytes: int = 0  # of quantised weights, which `parameters` leaves out


def prepare(network: Network, max_length: int) -> Model:
    if isinstance(network, Classifier):
        raise UsageError(
            f"vLLM cannot run '{network.checkpoint.name}', an encoder or a model with code of its own. "
            f"{OTHER_ENGINE}"
        )
    if isinstance(network, LanguageModel):
        return _language_model(network.checkpoint, max_length)
    return _backbone(network, max_length)


def _backbone(network: Backbone, max_length: int) -> Model:
    checkpoint, config = network.checkpoint, copy.deepcopy(network.config)
    causal_lm = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal_lm is None or config.get_text_config() is not config:
        raise UsageError(f"vLLM cannot run '{checkpoint.name}', a {config.model_type} model. {OTHER_ENGINE}")
    _check_positions(checkpoint, config, max_length)
    _check_weights(checkpoint, transformers.MODEL_MAPPING[type(config)], config, network.weights)
    config.architectures = [causal_lm.__name__]
    vars(config).pop("auto_map", None)
    weights = {f"{causal_lm.base_model_prefix}.{name}": tensor for name, tensor in network.weights.items()}
    folder = converted(checkpoint, config, weights)
    arguments = {"model": str(folder), "runner": "pooling", "max_model_len": max_length}
    return Model(checkpoint.name, config, _count(weights), arguments, network.head, _packed_bytes(weights))


def _language_model(checkpoint: Checkpoint, max_length: int) -> Model:
    config, weights = checkpoint.config, checkpoint.tensors()
    _check_positions(checkpoint, config, max_length)
    if config.get_text_config() is config and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        _check_weights(checkpoint, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, weights)
    arguments = {
        "model": str(converted(checkpoint, config, weights))
        if checkpoint.adapter_config
        else checkpoint.location,
        "revision": None if checkpoint.adapter_config else checkpoint.revision,
        "trust_remote_code": checkpoint.trust_remote_code,
        "runner": "generate",
        "max_model_len": max_length,
        "skip_tokenizer_init": True,
        "logprobs_mode": "raw_logprobs",
    }
    return Model(checkpoint.name, config, _count(weights), arguments, None, _packed_bytes(weights))


def _check_positions(checkpoint: Checkpoint, config: Any, length: int) -> None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and length > (short := rope["original_max_position_embeddings"]):
        raise UsageError(
            f"vLLM would run even short inputs to '{checkpoint.name}' with its long-context scaling, which "
            f"changes the scores. {OTHER_ENGINE}, or set max_length to {short} or less"
        )


def _check_weights(
    checkpoint: Checkpoint, model_class: Any, config: Any, weights: Mapping[str, torch.Tensor]
) -> None:
    """vLLM's own check passes over linear layers, so a missing one would hold arbitrary numbers."""
    if getattr(config, "quantization_config", None):
        return
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    in_memory = dict(model.named_parameters())
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    shapes |= {f"{model.base_model_prefix}.{name}": shape for name, shape in shapes.items()}  # as GPT-2's
    # Some architectures are saved under other names than they have in memory, such as one for each expert.
    wrong = (
        [name for name, parameter in layout.items() if shapes.get(name) != parameter.shape]
        for layout in (revert_weight_conversion(model, dict(in_memory)), in_memory)
    )
    if names := min(wrong, key=len):
        raise UsageError(
            f"'{checkpoint.name}' does not match its config, so its scores would be wrong. "
            f"These weights are missing or have another shape: {format_names(names)}"
        )


def _count(weights: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in weights.values() if tensor.dtype in FLOAT_DTYPES)


def _packed_bytes(weights: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in weights.values() if tensor.dtype not in FLOAT_DTYPES)
