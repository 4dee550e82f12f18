"""Keeps a colocated model's weights in pinned host memory, and copies them to the GPU for each batch."""

import logging
import math

import torch
from torch import Tensor, nn

from rl_rewards.models.engines.devices import GIB, Gpu, empty_cache, format_gib
from rl_rewards.runtime.process import finalize

logger = logging.getLogger("rl_rewards.models.colocate")  # The manual names this logger for colocation.

_ALIGNMENT_BYTES = 256  # The fastest matrix kernels need this alignment.
_MIN_WORKSPACE_BYTES = GIB // 2  # The engine shrinks its batches to fit.


class WeightOffloader:
    """Moves a module's tensors between host memory and the GPU.

    The weights never change, so waking takes one copy and sleeping takes none.

    All tensors share one buffer, which is pinned in place. torch's pinned allocator would round each
    tensor up to a power of two, and for some models that doubles the host memory of every rank.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._model_name = getattr(module, "name_or_path", "") or type(module).__name__
        self._device = device
        self._has_warned = False
        self._tensors = _all_tensors(module)
        self._offsets, self._buffer_bytes = _plan_buffer(self._tensors)
        self._spare_bytes = self._check_fit()

        self._host_buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, device="cpu")
        for tensor, offset in zip(self._tensors, self._offsets, strict=True):
            tensor.data = _view_as(self._host_buffer, offset, tensor).copy_(tensor.data)

        if device.type == "cuda":
            with torch.cuda.device(device):
                address = self._host_buffer.data_ptr()
                status = torch.cuda.cudart().cudaHostRegister(address, self._buffer_bytes, 0)
                torch.cuda.check_error(status)
            finalize(self, _unpin, self._host_buffer, device).atexit = False

    def wake(self) -> None:
        self._spare_bytes = self._check_fit()
        if self._device.type == "cuda":
            self._point_tensors_at(self._host_buffer.to(self._device))

    def sleep(self) -> None:
        if self._device.type == "cuda":
            self._point_tensors_at(self._host_buffer)
            torch.cuda.synchronize(self._device)
            empty_cache(self._device)

    def limit_cache_bytes(self, wanted: int) -> int:
        """Return how many of the prefix cache's `wanted` bytes fit, as measured at the last wake."""
        if self._spare_bytes is None:
            return wanted
        allowed = min(wanted, self._spare_bytes // 2)  # Batches of the usual size need the other half.
        if allowed < wanted and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "'%s' has room for %s of prefix cache, not %s. Set cache_bytes, or free more of the GPU.",
                self._model_name,
                format_gib(allowed),
                format_gib(wanted),
            )
        return allowed

    def _check_fit(self) -> int | None:
        """Raise an error unless the model fits on the GPU. Return the bytes left over, or None on a CPU."""
        gpu = Gpu.measure(self._device)
        if gpu is None:
            return None
        needed = self._buffer_bytes + _MIN_WORKSPACE_BYTES
        advice = (
            f"That is {format_gib(self._buffer_bytes)} of weights and {format_gib(_MIN_WORKSPACE_BYTES)} to "
            'work in. Set dtype="bfloat16", or split it over the ranks with engine="vllm" and '
            "tensor_parallel_size"
        )
        gpu.require_free(needed, self._model_name, advice)
        return gpu.free - needed

    def _point_tensors_at(self, buffer: Tensor) -> None:
        for tensor, offset in zip(self._tensors, self._offsets, strict=True):
            tensor.data = _view_as(buffer, offset, tensor)


def _all_tensors(module: nn.Module) -> list[Tensor]:
    """Return the module's parameters, buffers and quantisation state, each once."""
    tensors = [*module.parameters(), *module.buffers()]
    # bitsandbytes keeps its scales in plain attributes of layers, weights and nested state objects.
    owners = [part for part in (*module.modules(), *module.parameters()) if _is_bitsandbytes(part)]
    while owners:
        for value in vars(owners.pop(0)).values():
            if isinstance(value, Tensor):
                tensors.append(value)
            elif _is_bitsandbytes(value) and not isinstance(value, nn.Module):
                owners.append(value)
    return list({id(tensor): tensor for tensor in tensors}.values())


def _is_bitsandbytes(value: object) -> bool:
    return type(value).__module__.startswith("bitsandbytes.")


def _plan_buffer(tensors: list[Tensor]) -> tuple[list[int], int]:
    """Return each tensor's offset in one shared buffer, and the size of that buffer in bytes."""
    offsets = []
    size = 0
    # Tensors that alias the same memory share an offset. An 8-bit weight and its state's copy do that.
    offset_by_memory: dict[tuple[int, int, bool], int] = {}
    for tensor in tensors:
        memory = (tensor.data_ptr(), tensor.nbytes, tensor.is_contiguous())
        if memory not in offset_by_memory:
            offset_by_memory[memory] = size
            size += math.ceil(tensor.nbytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        offsets.append(offset_by_memory[memory])
    return offsets, size


def _view_as(buffer: Tensor, offset: int, tensor: Tensor) -> Tensor:
    """Return the bytes at `offset` in the buffer, viewed with the dtype and shape of `tensor`."""
    return buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def _unpin(buffer: Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
