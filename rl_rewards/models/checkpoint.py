"""Reads a model's config and weights from a folder or the Hugging Face Hub.

Each file is fetched when it is first needed. Reading weights never runs code that is stored in them.
"""

import json
import math
import pickle
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import UsageError, require
from rl_rewards.runtime.process import fork_safe

if TYPE_CHECKING:
    from torch import Tensor

# The standard file names, in order of preference.
_MODEL_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")

# Without a standard name, the weights are the one file that fits a pattern and has none of the prefixes.
_WEIGHT_PATTERNS = ("*.safetensors", "*.pt", "*.pth", "*.bin")
_IGNORED_PREFIXES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "value_head")

_LORA_A = ".lora_A.weight"
_LORA_B = ".lora_B.weight"
_UNSUPPORTED_LORA_SETTINGS = (
    "use_dora",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
)


@fork_safe
@dataclass(frozen=True)
class Checkpoint:
    """A model's files. `name` is a folder, one file of weights or a Hub name.

    If `base` is given, it names the model that supplies the config, and the weights that an adapter updates.
    """

    name: str
    base: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached properties out of a pickle."""
        return {field: getattr(self, field) for field in self.__dataclass_fields__}

    @property
    def location(self) -> str:
        """The folder or Hub name to pass to `from_pretrained`."""
        return str(self._folder or self.name)

    def file(self, filename: str) -> Path | None:
        """Return the local path of one of the checkpoint's files, or None if it has no such file."""
        if self._folder:
            path = self._folder / filename
            return path if path.is_file() else None
        hub = require("transformers.utils.hub", "models")
        try:
            cached = hub.cached_file(
                self.name, filename, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"'{self.name}' is not a file or folder here, and could not be fetched from the Hub: {error}"
            ) from error
        return Path(cached) if cached else None

    def json(self, filename: str) -> dict[str, Any] | None:
        """Return the contents of one of the checkpoint's JSON files, or None if it has no such file."""
        path = self.file(filename)
        if path is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{path} is not a JSON object: {error}") from error

    @cached_property
    def adapter_config(self) -> dict[str, Any] | None:
        """The PEFT config, or None if the checkpoint is not an adapter."""
        # The small file comes first, because looking for the weights fetches them.
        if self._is_single_file or not self.file("adapter_config.json"):
            return None
        if self.file("config.json") and self._first_existing(_MODEL_FILES):
            return None
        return self.json("adapter_config.json")

    @cached_property
    def base_model(self) -> "Checkpoint | None":
        """The model that `base` names, or else the one that an adapter was trained on."""
        adapter_config = self.adapter_config or {}
        trained_on = adapter_config.get("base_model_name_or_path")
        name = self.base or trained_on
        if not name:
            return None
        # PEFT records the base model's revision, which means nothing in another repository.
        revision = adapter_config.get("revision") if name == trained_on else None
        return Checkpoint(name, revision=revision, trust_remote_code=self.trust_remote_code)

    @cached_property
    def config_source(self) -> "Checkpoint":
        """The checkpoint that has config.json: the base model if there is one, or else this checkpoint."""
        if not self.base and self.file("config.json"):
            return self
        return self.base_model or self

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The contents of config.json."""
        config = self.config_source.json("config.json")
        if config is None:
            raise UsageError(
                f"'{self.config_source.name}' has no config.json. For bare weights, set base= to the model "
                "that they were trained from"
            )
        return config

    @cached_property
    def config(self) -> Any:
        """The transformers config. Remote code runs only if transformers lacks the model type."""
        transformers = require("transformers", "models")
        model_type = self.raw_config.get("model_type")
        source = self.config_source
        needs_remote_code = model_type not in transformers.CONFIG_MAPPING
        if needs_remote_code and "auto_map" not in self.raw_config:
            raise UsageError(
                f"transformers {transformers.__version__} does not know the model type {model_type!r} "
                f"of '{source.name}'"
            )
        if needs_remote_code and not self.trust_remote_code:
            raise UsageError(
                f"'{source.name}' needs code of its own. Read it, then set trust_remote_code=True"
            )
        return transformers.AutoConfig.from_pretrained(
            source.location, revision=source.revision, trust_remote_code=needs_remote_code
        )

    @cached_property
    def weight_files(self) -> list[Path]:
        """Every file of weights, including an adapter's file and a separately saved value head."""
        if self._is_single_file:
            model_file: Path | None = Path(self.name).expanduser()
        else:
            model_file = self._first_existing(_MODEL_FILES)
        # An adapter can have a model file too, because TRL saves its value head under that name.
        adapter_file = self._first_existing(_ADAPTER_FILES) if self.adapter_config else None
        if not model_file and not adapter_file:
            model_file = self._find_nonstandard_weights()

        files = []
        if model_file and model_file.name.endswith(".index.json"):
            files += self._shards(model_file)
        elif model_file:
            files.append(model_file)
        for extra_file in (adapter_file, self.value_head_file):
            if extra_file:
                files.append(extra_file)
        return list(dict.fromkeys(files))

    @cached_property
    def value_head_file(self) -> Path | None:
        """The file of a value head that was saved apart from the model, if there is one."""
        return self._first_existing(_VALUE_HEAD_FILES)

    @cached_property
    def shapes(self) -> Mapping[str, Sequence[int]]:
        """The shape of each tensor in the checkpoint's own files."""
        shapes: dict[str, Sequence[int]] = {}
        for path in self.weight_files:
            shapes.update(read_shapes(path))
        return shapes

    def tensors(self) -> dict[str, "Tensor"]:
        """Return every weight, memory-mapped where possible. An adapter is merged into its base model."""
        tensors: dict[str, Tensor] = {}
        for path in self.weight_files:
            tensors.update(read_tensors(path))
        if not self.adapter_config:
            return tensors
        if self.base_model is None:
            raise UsageError(f"'{self.name}' is an adapter. Set base= to the model it was trained on")
        return _merge_lora(self.base_model.tensors(), tensors, self.adapter_config)

    @property
    def _is_single_file(self) -> bool:
        return Path(self.name).expanduser().is_file()

    @cached_property
    def _folder(self) -> Path | None:
        """The local folder, or None for a Hub name."""
        path = Path(self.name).expanduser()
        if path.exists():
            return path.parent if path.is_file() else path
        # A Hub name is "model" or "owner/model".
        if path.is_absolute() or self.name.startswith(".") or len(path.parts) not in (1, 2):
            raise UsageError(f"there is no file or folder '{self.name}'")
        return None

    def _first_existing(self, filenames: Collection[str]) -> Path | None:
        for filename in filenames:
            path = self.file(filename)
            if path:
                return path
        return None

    def _shards(self, index_file: Path) -> list[Path]:
        index = self.json(index_file.name) or {}
        shards = []
        for filename in sorted(set(index.get("weight_map", {}).values())):
            shard = self.file(filename)
            if shard is None:
                raise UsageError(f"'{self.name}' lacks {filename}, which {index_file.name} lists")
            shards.append(shard)
        return shards

    def _find_nonstandard_weights(self) -> Path:
        folder = self._folder
        if folder is None:
            hub = require("huggingface_hub", "models")
            patterns = list(_WEIGHT_PATTERNS)
            folder = Path(hub.snapshot_download(self.name, revision=self.revision, allow_patterns=patterns))

        candidates = []
        for pattern in _WEIGHT_PATTERNS:
            candidates += [
                path for path in folder.glob(pattern) if not path.name.startswith(_IGNORED_PREFIXES)
            ]
        if not candidates:
            raise UsageError(f"'{self.name}' has no weights: no .safetensors, .bin or .pt file")
        if len(candidates) > 1:
            names = ", ".join(path.name for path in sorted(candidates))
            raise UsageError(f"{folder} has several files of weights and no index ({names}). Name one")
        return candidates[0]


def read_shapes(path: Path) -> Mapping[str, Sequence[int]]:
    """Return the shape of each tensor in a file. A safetensors file is read without torch."""
    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _load_pickle(path).items()}
    with _open_safetensors(path, "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def read_tensors(path: Path) -> Mapping[str, "Tensor"]:
    """Return the tensors in a file, memory-mapped where the format allows."""
    if path.suffix != ".safetensors":
        return _load_pickle(path)
    with _open_safetensors(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@contextmanager
def _open_safetensors(path: Path, framework: str) -> Iterator[Any]:
    safetensors = require("safetensors", "models")
    try:
        with safetensors.safe_open(path, framework) as file:
            yield file
    except safetensors.SafetensorError as error:
        raise _damaged_file_error(path, error) from error


def _load_pickle(path: Path) -> Mapping[str, "Tensor"]:
    torch = require("torch", "models")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is damaged or holds more than tensors. Pickles are loaded with weights_only, since "
            "anything else in them could run code. Save the model's state_dict() alone"
        ) from error
    except (RuntimeError, EOFError, OSError, LookupError) as error:
        raise _damaged_file_error(path, error) from error
    if not isinstance(tensors, Mapping) or not all(map(torch.is_tensor, tensors.values())):
        raise UsageError(f"{path} is not a state dict: it must map names to tensors")
    return tensors


def _damaged_file_error(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is damaged, or is not a file of weights. Fetch it again. ({error})")


def _merge_lora(
    base: Mapping[str, "Tensor"], adapter: Mapping[str, "Tensor"], config: Mapping[str, Any]
) -> dict[str, "Tensor"]:
    """Return the base model's weights with a LoRA adapter applied.

    PEFT can only merge into a loaded model, and the engines need plain weights.
    """
    merged = dict(base)
    factors = {}
    for peft_name, tensor in adapter.items():
        name = peft_name.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if name.endswith((_LORA_A, _LORA_B)):
            factors[name] = tensor
        else:
            merged[name] = tensor  # The adapter saved this module whole, as it does a head.
    modules = [name.removesuffix(_LORA_A) for name in factors if name.endswith(_LORA_A)]

    if (
        config.get("peft_type") != "LORA"
        or any(config.get(setting) for setting in _UNSUPPORTED_LORA_SETTINGS)
        # Other initialisations also change the base weights.
        or config.get("init_lora_weights", True) not in (True, False, "gaussian")
        or any("lora_" in name for name in merged)
        or any(f"{module}.weight" not in merged for module in modules)
    ):
        raise UsageError(
            "only a plain LoRA adapter on the linear layers of its base model can be loaded. "
            "Merge this one with PEFT's merge_and_unload() and save the result"
        )

    for module in modules:
        down = factors[module + _LORA_A]
        up = factors[module + _LORA_B]
        rank = len(down)
        scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        update = scale * (up.float() @ down.float())
        if config.get("fan_in_fan_out"):
            update = update.T
        weight = merged[f"{module}.weight"]
        merged[f"{module}.weight"] = (weight.float() + update).to(weight.dtype)
    return merged
