"""Which device a model runs on, and in which precision."""

import logging
import os
from collections import Counter

import torch

from rl_rewards.errors import UsageError
from rl_rewards.models.network import Network
from rl_rewards.models.tensor_files import read_tensors

logger = logging.getLogger(__name__)

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # weights of any other type are quantised


def pick_device(device: str) -> torch.device:
    """Resolve the `device` setting. "auto" and "cuda" mean this rank's own GPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto" and not gpus:
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            logger.warning(
                "The model runs on the CPU, because CUDA_VISIBLE_DEVICES hides the GPUs from this process, "
                "as TRL's async trainer does. To use a GPU, run the reward server (rl-rewards serve) on one "
                'and score through RemoteReward. Set device="cpu" if the CPU is what you want.'
            )
        return torch.device("cpu")
    try:
        chosen = torch.device("cuda" if device == "auto" else device)
    except RuntimeError as error:
        raise UsageError(f'device must be "auto", "cpu", "cuda" or like "cuda:1", not {device!r}') from error
    if chosen.type != "cuda":
        return chosen
    if (chosen.index or 0) >= gpus:
        raise UsageError(f"device is {device!r}, but this process sees {gpus} GPUs")
    if chosen.index is not None:
        return chosen
    # Some launchers show each rank every GPU, and others only its own.
    local_rank = os.environ.get("LOCAL_RANK", "")
    return torch.device("cuda", int(local_rank) % gpus if local_rank.isdecimal() else 0)


def pick_dtype(dtype: str, device: torch.device, network: Network) -> torch.dtype:
    """Resolve the `dtype` setting. "auto" is the checkpoint's on a GPU and float32 on a CPU."""
    if dtype != "auto":
        return getattr(torch, dtype)
    if device.type == "cpu":  # most CPUs emulate half precision, several times slower
        return torch.float32
    saved = _saved_dtype(network)
    if saved == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return torch.float32  # float16 would overflow in some models trained in bfloat16
    return saved


def _saved_dtype(network: Network) -> torch.dtype:
    """What the config says, or its text part, or else what most of the unquantised weights are."""
    for config in (network.config, network.config.get_text_config()):
        stated = getattr(config, "dtype", None)
        if (stated := getattr(torch, stated, None) if isinstance(stated, str) else stated) in FLOATS:
            return stated
    checkpoint, sizes = network.checkpoint, Counter[torch.dtype]()
    for path in (checkpoint.origin if checkpoint.adapter else checkpoint).weight_files:
        for tensor in read_tensors(path).values():
            sizes[tensor.dtype] += tensor.numel()
    return max(FLOATS, key=sizes.__getitem__)
