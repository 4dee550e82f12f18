"""A torch module that keeps its weights in pinned host memory and visits the GPU."""

import logging
from collections.abc import Iterator
from itertools import accumulate

import torch

from rl_rewards.models.colocate.gpu import GIB, Gpu, gibibytes, release_cache
from rl_rewards.runtime.process import finalize

logger = logging.getLogger(__package__)

_ALIGNMENT = 256  # bytes; the fastest matrix kernels want it
_WORKSPACE = GIB // 2  # the engine shrinks its batches to fit


class Offload:
    """The weights never change, so waking is one copy and sleeping is none.

    They share one buffer, pinned in place: torch's own pinned allocator would round each tensor up to
    a power of two, which for some models doubles the host memory that every rank takes.
    """

    def __init__(self, module: torch.nn.Module, device: torch.device) -> None:
        self._name = getattr(module, "name_or_path", "") or type(module).__name__
        self._device = device
        self._tensors = list({id(tensor): tensor for tensor in _tensors_of(module)}.values())
        # Several tensors can be the same memory, as an 8-bit weight and its state's are.
        sizes = {_memory(tensor): -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in self._tensors}
        *offsets, self._size = accumulate(sizes.values(), initial=0)
        places = dict(zip(sizes, offsets, strict=True))
        self._offsets = [places[_memory(tensor)] for tensor in self._tensors]
        self._has_warned = False
        self._spare = self._check_room()
        self._host = torch.empty(self._size, dtype=torch.uint8, device="cpu")
        for tensor, offset in zip(self._tensors, self._offsets, strict=True):
            tensor.data = _view(self._host, offset, tensor).copy_(tensor.data)
        if device.type != "cuda":
            return
        with torch.cuda.device(device):
            pinned = torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), self._size, 0)
            torch.cuda.check_error(pinned)
        finalize(self, _unpin, self._host, device).atexit = False

    def wake(self) -> None:
        self._spare = self._check_room()
        if self._device.type == "cuda":
            self._point_at(self._host.to(self._device))

    def room_for(self, cache_bytes: int) -> int:
        """How much of a prefix cache of that size fits beside the weights, since the last wake."""
        if self._spare is None:
            return cache_bytes
        room = min(cache_bytes, self._spare // 2)  # the other half is for batches of the usual size
        if room < cache_bytes and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "'%s' has room for %s of prefix cache, not %s. Set cache_bytes, or free more of the GPU.",
                *(self._name, gibibytes(room), gibibytes(cache_bytes)),
            )
        return room

    def sleep(self) -> None:
        if self._device.type == "cuda":
            self._point_at(self._host)
            torch.cuda.synchronize(self._device)
            release_cache(self._device)

    def _check_room(self) -> int | None:
        """The bytes that are free beyond the least that it needs. None on a CPU."""
        if not (gpu := Gpu.measure(self._device)):
            return None
        advice = (
            f"That is {gibibytes(self._size)} of weights and {gibibytes(_WORKSPACE)} to work in. "
            'Set dtype="bfloat16", or split it over the ranks with engine="vllm" and tensor_parallel_size'
        )
        gpu.require(self._name, self._size + _WORKSPACE, advice)
        return gpu.free - self._size - _WORKSPACE

    def _point_at(self, buffer: torch.Tensor) -> None:
        for tensor, offset in zip(self._tensors, self._offsets, strict=True):
            tensor.data = _view(buffer, offset, tensor)


def _tensors_of(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """bitsandbytes keeps its scales in plain attributes, of the weights and of objects of its own."""
    yield from (*module.parameters(), *module.buffers())
    holders = [part for part in (*module.modules(), *module.parameters()) if _is_of_bitsandbytes(part)]
    for holder in holders:  # it grows meanwhile
        for value in vars(holder).values():
            if isinstance(value, torch.Tensor):
                yield value
            elif _is_of_bitsandbytes(value) and not isinstance(value, torch.nn.Module):
                holders.append(value)


def _is_of_bitsandbytes(value: object) -> bool:
    return type(value).__module__.startswith("bitsandbytes.")


def _memory(tensor: torch.Tensor) -> tuple[int, int, bool]:
    return tensor.data_ptr(), tensor.nbytes, tensor.is_contiguous()


def _view(buffer: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    return buffer[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


def _unpin(host: torch.Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
