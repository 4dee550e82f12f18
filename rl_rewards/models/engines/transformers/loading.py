"""Building the model, whole and with every weight accounted for, whatever the trainer has set up."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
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
    checkpoint = network.checkpoint
    arguments: dict[str, Any] = {
        "dtype": dtype,
        # A device map sends each weight straight to the GPU, but needs accelerate.
        "device_map": options.device_map or ({"": device} if is_accelerate_available() else None),
        "use_kernels": False,  # they are code from the Hub
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # reported below, in our own words
    }
    if getattr(network.config.get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"  # SDPA has no soft cap
    arguments |= options.engine_args
    with _unsharded():
        if isinstance(network, Backbone):
            model, report = base_model_class(checkpoint, network.config).from_pretrained(
                None, config=network.config, state_dict=dict(network.weights), **arguments
            )
        else:
            model, report = _auto_class(network).from_pretrained(
                checkpoint.location,
                revision=checkpoint.revision,
                trust_remote_code=checkpoint.trust_remote_code,
                **arguments,
            )
    _check(checkpoint.name, report)
    if not arguments["device_map"]:
        model.to(device)
    model.eval().requires_grad_(False)
    if isinstance(network, Classifier) and dtype != torch.float32:
        _run_head_in_fp32(model, network)
    return model


def _auto_class(network: Classifier | LanguageModel) -> Any:
    if isinstance(network, Classifier):
        return transformers.AutoModelForSequenceClassification
    if type(network.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        type(network.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _check(name: str, report: dict[str, Any]) -> None:
    faults = {
        "lacks weights that the model needs": report["missing_keys"],
        "has weights of another shape than its config says": [key for key, *_ in report["mismatched_keys"]],
        "has weights that would not be loaded": [
            key for key in report["unexpected_keys"] if not key.endswith(".position_ids")
        ],
    }
    for fault, keys in faults.items():
        if keys:
            raise UsageError(f"'{name}' {fault}, so its scores would be wrong: {format_names(keys)}")


def _run_head_in_fp32(model: nn.Module, network: Classifier) -> None:
    saved = network.checkpoint.tensors()
    for name, module in model.named_children():
        if module is model.base_model:
            continue
        module.float()
        for key, parameter in module.named_parameters(name):
            parameter.copy_(saved.get(key, parameter))  # loading had rounded it
        module.register_forward_pre_hook(
            lambda _, inputs: tuple(x.float() if torch.is_floating_point(x) else x for x in inputs)
        )


@contextmanager
def _unsharded() -> Iterator[None]:
    """Under ZeRO-3 or FSDP, transformers would give this rank a shard of the weights, or none."""
    zero, fsdp = deepspeed._hf_deepspeed_config_weak_ref, os.environ.pop(_FSDP_VARIABLE, None)
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if deepspeed._hf_deepspeed_config_weak_ref is None:
            deepspeed._hf_deepspeed_config_weak_ref = zero
        if fsdp is not None:
            os.environ[_FSDP_VARIABLE] = fsdp
