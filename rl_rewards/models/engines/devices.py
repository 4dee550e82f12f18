"""Chooses a model's device and dtype, and measures the free memory on a GPU."""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint, read_tensors

logger = logging.getLogger(__name__)

GIB = 1 << 30
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # Weights of any other dtype are quantised.
# Different kernels round half precision differently. The tolerance is relative to the largest output,
# or absolute if all outputs are below 1.
TOLERANCE = {torch.float32: 0.001, torch.float16: 0.02, torch.bfloat16: 0.08}


def pick_device(setting: str) -> torch.device:
    """Resolve the `device` setting. "auto" and "cuda" mean this rank's own GPU."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if setting == "auto" and gpu_count == 0:
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            logger.warning(
                "The model runs on the CPU, because CUDA_VISIBLE_DEVICES hides the GPUs from this process, "
                "as TRL's async trainer does. To use a GPU, run the reward server (rl-rewards serve) on one "
                'and score through RemoteReward. Set device="cpu" if the CPU is what you want.'
            )
        return torch.device("cpu")

    try:
        device = torch.device("cuda" if setting == "auto" else setting)
    except RuntimeError as error:
        raise UsageError(f'device must be "auto", "cpu", "cuda" or like "cuda:1", not {setting!r}') from error
    if device.type != "cuda":
        return device
    if (device.index or 0) >= gpu_count:
        raise UsageError(f"device is {setting!r}, but this process sees {gpu_count} GPUs")
    if device.index is not None:
        return device

    local_rank = os.environ.get("LOCAL_RANK", "")
    if not local_rank.isdecimal():
        return torch.device("cuda", 0)
    # Some launchers show a rank only its own GPU, which then has index 0.
    return torch.device("cuda", int(local_rank) % gpu_count)


def pick_dtype(
    setting: str, device: torch.device, config: Any, checkpoint: Checkpoint | None = None
) -> torch.dtype:
    """Resolve the `dtype` setting. "auto" means the checkpoint's dtype on a GPU, and float32 on a CPU."""
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cpu":
        return torch.float32  # Most CPUs emulate half precision, which is several times slower.

    dtype = _dtype_in_config(config)
    if dtype is None:
        dtype = _dtype_of_weights(checkpoint) if checkpoint else torch.float32
    if dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        # GPUs before Ampere lack bfloat16, and some models trained in it would overflow in float16.
        return torch.float32
    return dtype


def _dtype_in_config(config: Any) -> torch.dtype | None:
    dtype = getattr(config, "dtype", None)
    if not dtype:
        text_config = getattr(config, "text_config", None)
        dtype = getattr(text_config, "dtype", None)
    if isinstance(dtype, str):
        return getattr(torch, dtype)
    return dtype


def _dtype_of_weights(checkpoint: Checkpoint) -> torch.dtype:
    """Return the dtype that most of the unquantised weights have."""
    if checkpoint.adapter_config:
        checkpoint = checkpoint.config_source
    parameters: Counter[torch.dtype] = Counter()
    for path in checkpoint.weight_files:
        for tensor in read_tensors(path).values():
            parameters[tensor.dtype] += tensor.numel()
    return max(FLOAT_DTYPES, key=lambda dtype: parameters[dtype])


@dataclass(frozen=True)
class Gpu:
    """A snapshot of one GPU's memory, in bytes. `name` is its entry in `CUDA_VISIBLE_DEVICES`."""

    name: str
    free: int
    total: int

    @classmethod
    def measure(cls, device: torch.device) -> "Gpu | None":
        """Release this process's cached blocks, then measure the GPU. Return None for any other device."""
        if device.type != "cuda":
            return None
        empty_cache(device)
        [name] = gpu_names(device, 1)
        free, total = torch.cuda.mem_get_info(device)
        return cls(name, free, total)

    def require_free(self, needed: int, model_name: str, advice: str) -> None:
        """Raise an error that includes `advice` unless `needed` bytes are free."""
        if needed > self.free:
            raise UsageError(
                f"'{model_name}' needs {format_gib(needed)} on GPU {self.name}, which has "
                f"{format_gib(self.free)} free of {format_gib(self.total)}. {advice}. To free the trainer's "
                "memory, let its own vLLM sleep (vllm_enable_sleep_mode in TRL), or use ZeRO-3 or offload "
                "the optimizer. Or serve the reward from other GPUs"
            )


def gpu_names(device: torch.device, count: int) -> list[str]:
    """Return the `CUDA_VISIBLE_DEVICES` entries of `count` consecutive GPUs, starting at `device`.

    Another process needs these names, because a device's index counts only the GPUs that this process sees.
    """
    gpu_count = torch.cuda.device_count()
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    if variable:
        visible = [name.strip() for name in variable.split(",")][:gpu_count]
    else:
        visible = [str(index) for index in range(gpu_count)]

    names = visible[device.index :][:count]
    if len(names) < count:
        raise UsageError(
            f"tensor_parallel_size is {count}, but this process sees {len(names)} GPUs from {device} up. "
            "In a trainer with several ranks, colocate=True makes them share one engine"
        )
    return names


def empty_cache(device: torch.device) -> None:
    # Select the device first, or a thread that has not chosen a GPU would touch GPU 0.
    with torch.cuda.device(device):
        torch.cuda.empty_cache()


def format_gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"
