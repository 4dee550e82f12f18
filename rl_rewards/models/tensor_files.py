"""Reading one file of weights, without running any code that is in it."""

import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import UsageError, require

if TYPE_CHECKING:
    from torch import Tensor


def read_shapes(path: Path) -> Mapping[str, Sequence[int]]:
    """Each tensor's shape. For safetensors this needs no torch."""
    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _unpickle(path).items()}
    return _read_safetensors(path, "numpy", lambda file, name: file.get_slice(name).get_shape())


def read_tensors(path: Path) -> Mapping[str, "Tensor"]:
    """The tensors, mapped from disk where the format allows."""
    if path.suffix != ".safetensors":
        return _unpickle(path)
    return _read_safetensors(path, "pt", lambda file, name: file.get_tensor(name))


def _read_safetensors(path: Path, framework: str, read: Callable[[Any, str], Any]) -> dict[str, Any]:
    safetensors = require("safetensors", "models")
    try:
        with safetensors.safe_open(path, framework) as file:
            return {name: read(file, name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from error


def _unpickle(path: Path) -> Mapping[str, "Tensor"]:
    torch = require("torch", "models")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is damaged or holds more than tensors. Pickles are loaded with weights_only, since "
            "anything else in them could run code. Save the model's state_dict() alone"
        ) from error
    except (RuntimeError, EOFError, OSError, LookupError) as error:
        raise _damaged(path, error) from error
    if not isinstance(tensors, Mapping) or not all(map(torch.is_tensor, tensors.values())):
        raise UsageError(f"{path} is not a state dict: it must map names to tensors")
    return tensors


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is damaged, or is not a file of weights. Fetch it again. ({error})")
