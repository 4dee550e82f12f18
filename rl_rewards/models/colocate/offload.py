"""A torch module that keeps its weights in pinned host memory and visits the GPU."""

from itertools import accumulate

import torch

from rl_rewards.models.colocate.gpu import GIB, Gpu, gibibytes, release_cache
from rl_rewards.runtime.process import finalize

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
        self._tensors = [*module.parameters(), *module.buffers()]
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in self._tensors)
        *self._offsets, size = accumulate(sizes, initial=0)
        self._host = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._check_room()
        for tensor, offset in zip(self._tensors, self._offsets, strict=True):
            tensor.data = _view(self._host, offset, tensor).copy_(tensor.data)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), size, 0))
            finalize(self, _unpin, self._host, device).atexit = False

    def wake(self) -> None:
        self._check_room()
        self._point_at(self._host.to(self._device))

    def sleep(self) -> None:
        self._point_at(self._host)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            release_cache(self._device)

    def _check_room(self) -> None:
        if gpu := Gpu.measure(self._device):
            advice = (
                f"That is {gibibytes(self._host.nbytes)} of weights and {gibibytes(_WORKSPACE)} to work in. "
                'Set dtype="bfloat16", or split it over the ranks with engine="vllm" and tensor_parallel_size'
            )
            gpu.require(self._name, self._host.nbytes + _WORKSPACE, advice)

    def _point_at(self, buffer: torch.Tensor) -> None:
        for tensor, offset in zip(self._tensors, self._offsets, strict=True):
            tensor.data = _view(buffer, offset, tensor)


def _view(buffer: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    return buffer[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


def _unpin(host: torch.Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
