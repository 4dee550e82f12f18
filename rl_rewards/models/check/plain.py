"""A model as transformers itself runs it: one input at a time, with no packing, cache or changed layers."""

import dataclasses
import gc
from collections.abc import Sequence
from typing import Any

import torch

from rl_rewards.models.engine_reward import LOADING
from rl_rewards.models.engines.transformers.loading import load_model
from rl_rewards.models.host import Host
from rl_rewards.models.network import Backbone, Classifier, Network, Tokens


def plain_outputs(
    host: Host, device: torch.device, dtype: torch.dtype, inputs: Sequence[Tokens], token_ids: Sequence[int]
) -> list[list[float]]:
    """Loads the host's network anew, and frees it again."""
    options = host.options
    if host.engine_name != "transformers":
        spread = "auto" if options.tensor_parallel_size > 1 else None
        options = dataclasses.replace(options, engine_args={}, device_map=spread)
    with LOADING:
        network = host.network()
        model = load_model(network, options, device, dtype)
    try:
        with torch.inference_mode():
            return [_forward(model, network, tokens, token_ids).flatten().tolist() for tokens in inputs]
    finally:
        del model
        gc.collect()
        torch.cuda.empty_cache()


def _forward(model: Any, network: Network, tokens: Tokens, token_ids: Sequence[int]) -> torch.Tensor:
    device = "cpu" if model.device.type == "meta" else model.device  # offloaded weights are on "meta"
    rows = {
        "input_ids": tokens.ids,
        "attention_mask": [1] * len(tokens.ids),
        "token_type_ids": tokens.type_ids,
    }
    output = model(**{name: torch.tensor([row], device=device) for name, row in rows.items() if row})
    if isinstance(network, Backbone):
        return network.head(output.last_hidden_state[0, list(tokens.positions)])
    if isinstance(network, Classifier):
        return output.logits
    return output.logits[0, -1].float().log_softmax(-1)[list(token_ids)]
