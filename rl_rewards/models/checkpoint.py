"""A model's files, in a folder or on the Hugging Face Hub. Each is fetched when first needed."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import UsageError, require
from rl_rewards.models.tensor_files import read_shapes, read_tensors
from rl_rewards.runtime.process import fork_safe

if TYPE_CHECKING:
    from torch import Tensor

_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_SIDE_HEADS = ("value_head.safetensors", "value_head.bin")
_RAW_WEIGHTS = ("*.safetensors", "*.pt", "*.pth", "*.bin")
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "value_head")


@fork_safe
@dataclass(frozen=True)
class Checkpoint:
    """`name` is a folder, one file of weights or a Hub name. `base` supplies the config if given."""

    name: str
    base: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in self.__dataclass_fields__}

    def file(self, filename: str) -> Path | None:
        """Where one of its files is on this machine, or None if it has no such file."""
        if self._folder:
            return path if (path := self._folder / filename).is_file() else None
        hub = require("transformers.utils.hub", "models")
        try:
            found = hub.cached_file(
                self.name, filename, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"'{self.name}' is not a file or folder here, and could not be fetched from the Hub: {error}"
            ) from error
        return Path(found) if found else None

    def json(self, filename: str) -> dict[str, Any] | None:
        if not (path := self.file(filename)):
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{path} is not a JSON object: {error}") from error

    @property
    def location(self) -> str:
        """What to give `from_pretrained`."""
        return str(self._folder or self.name)

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The PEFT settings, if the weights are an adapter's."""
        if self._is_file or (self.file("config.json") and self._first(_WEIGHTS)):
            return None
        return self.json("adapter_config.json")

    @cached_property
    def origin(self) -> "Checkpoint":
        """The checkpoint that has the config: the base model if there is one, or else this one."""
        base = self.base
        if not base and not self.file("config.json") and self.adapter:
            base = self.adapter.get("base_model_name_or_path")
        return Checkpoint(base, trust_remote_code=self.trust_remote_code) if base else self

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        if (config := self.origin.json("config.json")) is None:
            raise UsageError(
                f"'{self.origin.name}' has no config.json. For bare weights, set base= to the model "
                "that they were trained from"
            )
        return config

    @cached_property
    def config(self) -> Any:
        """The config as transformers reads it, by its native class where there is one."""
        transformers = require("transformers", "models")
        model_type = self.raw_config.get("model_type")
        needs_own_code = model_type not in transformers.CONFIG_MAPPING
        if needs_own_code and "auto_map" not in self.raw_config:
            raise UsageError(
                f"transformers {transformers.__version__} does not know the model type {model_type!r} "
                f"of '{self.origin.name}'"
            )
        if needs_own_code and not self.trust_remote_code:
            raise UsageError(
                f"'{self.origin.name}' needs code of its own. Read it, then set trust_remote_code=True"
            )
        return transformers.AutoConfig.from_pretrained(
            self.origin.location, revision=self.origin.revision, trust_remote_code=needs_own_code
        )

    @cached_property
    def weight_files(self) -> list[Path]:
        """Every file of weights, with a value head that is kept beside them."""
        main = Path(self.name).expanduser() if self._is_file else self._first(_WEIGHTS)
        adapter = self._first(_ADAPTERS) if self.adapter else None  # TRL saves its head beside one, as `main`
        if not main and not adapter:
            main = self._raw_file()
        files = self._shards(main) if main and main.name.endswith(".index.json") else [main]
        return list(dict.fromkeys(filter(None, [*files, adapter, self.side_head])))

    @cached_property
    def side_head(self) -> Path | None:
        return self._first(_SIDE_HEADS)

    @cached_property
    def shapes(self) -> Mapping[str, Sequence[int]]:
        """The shape of each tensor in the files."""
        return {name: shape for path in self.weight_files for name, shape in read_shapes(path).items()}

    def tensors(self) -> dict[str, "Tensor"]:
        """Every weight, mapped from disk. An adapter comes merged into its base model."""
        tensors = {name: t for path in self.weight_files for name, t in read_tensors(path).items()}
        if not self.adapter:
            return tensors
        from rl_rewards.models.lora import merge

        base = self.base or self.adapter.get("base_model_name_or_path")
        if not base:
            raise UsageError(f"'{self.name}' is an adapter. Set base= to the model it was trained on")
        return merge(Checkpoint(base).tensors(), tensors, self.adapter)

    @property
    def _is_file(self) -> bool:
        return Path(self.name).expanduser().is_file()

    @cached_property
    def _folder(self) -> Path | None:
        path = Path(self.name).expanduser()
        if path.exists():
            return path.parent if path.is_file() else path
        if path.is_absolute() or self.name.startswith(".") or len(path.parts) not in (1, 2):
            raise UsageError(f"there is no file or folder '{self.name}'")
        return None

    def _first(self, filenames: Collection[str]) -> Path | None:
        return next(filter(None, map(self.file, filenames)), None)

    def _shards(self, index: Path) -> list[Path]:
        shards = []
        for name in sorted(set((self.json(index.name) or {}).get("weight_map", {}).values())):
            if not (shard := self.file(name)):
                raise UsageError(f"'{self.name}' lacks {name}, which {index.name} lists")
            shards.append(shard)
        return shards

    def _raw_file(self) -> Path:
        folder = self._folder or Path(
            require("huggingface_hub", "models").snapshot_download(
                self.name, revision=self.revision, allow_patterns=list(_RAW_WEIGHTS)
            )
        )
        found = [p for pattern in _RAW_WEIGHTS for p in folder.glob(pattern)]
        found = sorted(path for path in found if not path.name.startswith(_NOT_WEIGHTS))
        if not found:
            raise UsageError(f"'{self.name}' has no weights: no .safetensors, .bin or .pt file")
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise UsageError(f"{folder} has several files of weights and no index ({names}). Name one")
        return found[0]
