"""Loads a model with transformers, and refuses it unless every weight is accounted for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import deepspeed
from transformers.utils import is_accelerate_available

from rl_rewards.errors import UsageError
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.families.weights import base_model_class, format_names
from rl_rewards.models.network import Backbone, Classifier, LanguageModel, Network

_FSDP_VARIABLE = "FSDP_CPU_RAM_EFFICIENT_LOADING"


def load_model(
    network: Network, options: EngineOptions, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """Return the model in eval mode, on `device` unless the options have a device map."""
    checkpoint = network.checkpoint
    arguments: dict[str, Any] = {
        "dtype": dtype,
        "device_map": options.device_map or None,
        "use_kernels": False,  # Those kernels are code from the Hub.
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # `_check_loading_info` reports them, with a clearer message.
    }
    if not options.device_map and is_accelerate_available():
        arguments["device_map"] = {"": device}  # This sends each weight straight to the GPU.
    if getattr(network.config.get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"  # SDPA has no soft cap.
    arguments |= options.engine_args

    with _without_sharding():
        if isinstance(network, Backbone):
            model, loading_info = base_model_class(checkpoint, network.config).from_pretrained(
                None, config=network.config, state_dict=dict(network.weights), **arguments
            )
        else:
            model, loading_info = _auto_class(network).from_pretrained(
                checkpoint.location,
                revision=checkpoint.revision,
                trust_remote_code=checkpoint.trust_remote_code,
                **arguments,
            )
    _check_loading_info(checkpoint.name, loading_info)

    if not arguments["device_map"]:
        model.to(device)
    model.eval().requires_grad_(False)
    if isinstance(network, Classifier) and dtype != torch.float32:
        _run_head_in_fp32(model, network)
    return model


@contextmanager
def _without_sharding() -> Iterator[None]:
    """Hide the trainer's ZeRO-3 or FSDP setup, under which a rank would load only a shard of the weights."""
    deepspeed_config = deepspeed._hf_deepspeed_config_weak_ref
    fsdp_setting = os.environ.pop(_FSDP_VARIABLE, None)
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        # The trainer may have set a new config meanwhile, and that one must stay.
        if deepspeed._hf_deepspeed_config_weak_ref is None:
            deepspeed._hf_deepspeed_config_weak_ref = deepspeed_config
        if fsdp_setting is not None:
            os.environ[_FSDP_VARIABLE] = fsdp_setting


def _auto_class(network: Classifier | LanguageModel) -> Any:
    if isinstance(network, Classifier):
        return transformers.AutoModelForSequenceClassification
    if network.sees:  # For some of these, the class for causal models is the text model alone.
        return transformers.AutoModelForImageTextToText
    config_class = type(network.config)
    if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM  # Remote code is in neither mapping.


def _check_loading_info(model_name: str, loading_info: dict[str, Any]) -> None:
    mismatched = [name for name, *_ in loading_info["mismatched_keys"]]
    # Older checkpoints saved the constant `position_ids` with their weights.
    unexpected = [name for name in loading_info["unexpected_keys"] if not name.endswith(".position_ids")]
    problems = {
        "lacks weights that the model needs": loading_info["missing_keys"],
        "has weights of another shape than its config says": mismatched,
        "has weights that would not be loaded": unexpected,
    }
    for problem, names in problems.items():
        if names:
            raise UsageError(f"'{model_name}' {problem}, so its scores would be wrong: {format_names(names)}")


def _run_head_in_fp32(model: nn.Module, network: Classifier) -> None:
    """Convert every module outside the classifier's backbone to fp32."""
    saved = network.checkpoint.tensors()
    for module_name, module in model.named_children():
        if module is model.base_model:
            continue
        module.float()
        # Loading rounded these weights to half precision, so copy them from the checkpoint again.
        for name, parameter in module.named_parameters(prefix=module_name):
            if name in saved:
                parameter.copy_(saved[name])
        module.register_forward_pre_hook(_cast_inputs_to_fp32)


def _cast_inputs_to_fp32(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.float() if torch.is_floating_point(tensor) else tensor for tensor in inputs)
