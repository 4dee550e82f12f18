"""Which device a model runs on, and in which precision."""

import logging
import os
from collections import Counter
from typing import Any

import torch

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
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


def pick_dtype(
    dtype: str, device: torch.device, config: Any, checkpoint: Checkpoint | None = None
) -> torch.dtype:
    """Resolve the `dtype` setting. "auto" is the checkpoint's on a GPU and float32 on a CPU."""
    if dtype != "auto":
        return getattr(torch, dtype)
    if device.type == "cpu":  # most CPUs emulate half precision, several times slower
        return torch.float32
    saved = _stated_dtype(config) or (_weights_dtype(checkpoint) if checkpoint else torch.float32)
    if saved == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return torch.float32  # float16 would overflow in some models trained in bfloat16
    return saved


def _stated_dtype(config: Any) -> torch.dtype | None:
    stated = getattr(config, "dtype", None) or getattr(getattr(config, "text_config", None), "dtype", None)
    return getattr(torch, stated) if isinstance(stated, str) else stated


def _weights_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """That of most of the weights that are not quantised."""
    sizes: Counter[torch.dtype] = Counter()
    for path in (checkpoint.origin if checkpoint.adapter else checkpoint).weight_files:
        for tensor in read_tensors(path).values():
            sizes[tensor.dtype] += tensor.numel()
    return max(FLOATS, key=sizes.__getitem__)
