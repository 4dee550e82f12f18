"""Naming a GPU to another process, and making room on it."""

import os
from dataclasses import dataclass

import torch

from rl_rewards.errors import UsageError

GIB = 1 << 30


@dataclass(frozen=True)
class Gpu:
    """One GPU at one moment. `name` is what `CUDA_VISIBLE_DEVICES` calls it."""

    name: str
    free: int
    total: int

    @classmethod
    def measure(cls, device: torch.device) -> "Gpu | None":
        """Free this process's cached blocks and see what room that leaves. None for the CPU."""
        if device.type != "cuda":
            return None
        release_cache(device)
        return cls(gpu_names(device, 1)[0], *torch.cuda.mem_get_info(device))

    def require(self, model: str, needed: int, advice: str) -> None:
        if needed > self.free:
            raise UsageError(
                f"'{model}' needs {gibibytes(needed)} on GPU {self.name}, which has {gibibytes(self.free)} "
                f"free of {gibibytes(self.total)}. {advice}. To free the trainer's memory, let its own vLLM "
                "sleep (vllm_enable_sleep_mode in TRL), or use ZeRO-3 or offload the optimizer. "
                "Or serve the reward from other GPUs"
            )


def gpu_names(device: torch.device, count: int) -> list[str]:
    """The device and those after it. An index counts only the GPUs that this process sees."""
    seen = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in listed.split(",")][:seen] if listed else list(map(str, range(seen)))
    if len(chosen := names[device.index :][:count]) < count:
        raise UsageError(
            f"tensor_parallel_size is {count}, but this process sees {len(chosen)} GPUs from {device} up. "
            "In a trainer with several ranks, colocate=True makes them share one engine"
        )
    return chosen


def release_cache(device: torch.device) -> None:
    with torch.cuda.device(device):  # or a thread that has chosen no GPU would touch the first
        torch.cuda.empty_cache()


def gibibytes(size: int) -> str:
    return f"{size / GIB:.1f} GiB"
