"""Prepares a network for vLLM: checks that vLLM can run it, and converts its weights if necessary.

For a reward model, vLLM runs only the backbone, and the family's head is applied to the hidden states that
come back. So the head is the same as on the transformers engine, at any tensor-parallel size.
"""

import copy
import hashlib
import json
import logging
import os
import shutil
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers.core_model_loading import revert_weight_conversion

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint, read_shapes
from rl_rewards.models.engines.devices import FLOAT_DTYPES
from rl_rewards.models.families.weights import format_names
from rl_rewards.models.network import Backbone, Classifier, Head, LanguageModel, Network

logger = logging.getLogger(__name__)

Weights = Mapping[str, torch.Tensor]

USE_TRANSFORMERS = 'Use engine="transformers"'

_CONVERSION_VERSION = 1  # Raise this whenever the same files would be converted differently.
_SHARD_BYTES = 2 << 30
# The arguments of `vllm.LLM` that a type of model needs.
_ARGUMENTS_BY_MODEL_TYPE: dict[str, dict[str, Any]] = {
    # vLLM's own text-only Gemma 3n leaves out the embeddings that each layer has.
    "gemma3n_text": {"model_impl": "transformers"},
    # This class reads the same files without their vision and audio towers, and needs no processor. Before
    # 0.32, vLLM does not start a checkpoint that transformers saved with shared key-value layers.
    "gemma4": {"hf_overrides": {"architectures": ["Gemma4ForCausalLM"]}},
}


@dataclass(frozen=True)
class VllmModel:
    """A model that is ready for vLLM to load."""

    name: str
    config: Any
    parameters: int  # This counts only the weights that are not quantised.
    arguments: Mapping[str, Any]  # These arguments of `vllm.LLM` say what to load.
    head: Head | None = None  # A language model has none.
    quantised_bytes: int = 0
    sees: bool = False  # vLLM runs its vision tower too.


def prepare_model(network: Network, max_length: int) -> VllmModel:
    if isinstance(network, Classifier):
        raise UsageError(
            f"vLLM cannot run '{network.checkpoint.name}', an encoder or a model with code of its own. "
            f"{USE_TRANSFORMERS}"
        )
    if isinstance(network, LanguageModel):
        return _prepare_language_model(network, max_length)
    return _prepare_backbone(network, max_length)


def _prepare_backbone(network: Backbone, max_length: int) -> VllmModel:
    """Present the backbone as a causal language model, since vLLM can pool any of those."""
    checkpoint = network.checkpoint
    config = copy.deepcopy(network.config)
    causal_lm_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal_lm_class is None or config.get_text_config() is not config:
        raise UsageError(
            f"vLLM cannot run '{checkpoint.name}', a {config.model_type} model. {USE_TRANSFORMERS}"
        )
    _check_longrope(checkpoint, config, max_length)
    _check_weights(checkpoint, transformers.MODEL_MAPPING[type(config)], config, network.weights)

    config.architectures = [causal_lm_class.__name__]
    vars(config).pop("auto_map", None)
    prefix = causal_lm_class.base_model_prefix
    weights = {f"{prefix}.{name}": tensor for name, tensor in network.weights.items()}
    folder = convert(checkpoint, config, weights)

    arguments = {"model": str(folder), "runner": "pooling", "max_model_len": max_length}
    arguments |= _ARGUMENTS_BY_MODEL_TYPE.get(config.model_type, {})
    parameters, quantised_bytes = _count_weights(weights)
    return VllmModel(checkpoint.name, config, parameters, arguments, network.head, quantised_bytes)


def _prepare_language_model(network: LanguageModel, max_length: int) -> VllmModel:
    checkpoint = network.checkpoint
    config = checkpoint.config
    weights = checkpoint.tensors()
    if config.model_type == "gemma3n" and not getattr(config, "quantization_config", None):
        config, weights = _text_model_of_gemma3n(config, weights)
    _check_longrope(checkpoint, config, max_length)
    if config.get_text_config() is config and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        _check_weights(checkpoint, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, weights)

    # vLLM reads the original files, unless an adapter has to be merged or a text model taken out.
    location = checkpoint.location
    revision = checkpoint.revision
    if checkpoint.adapter_config or config is not checkpoint.config:
        location = str(convert(checkpoint, config, weights))
        revision = None
    # A converted folder has no processor, and Gemma 4 runs as its text model.
    sees = network.sees and location == checkpoint.location and config.model_type != "gemma4"
    if sees:
        _check_weight_count(checkpoint, weights)

    arguments = {
        "model": location,
        "revision": revision,
        "trust_remote_code": checkpoint.trust_remote_code,
        "runner": "generate",
        "max_model_len": max_length,
        "skip_tokenizer_init": not sees,  # vLLM's processor lays out pictures with the tokenizer.
        "logprobs_mode": "raw_logprobs",
        **_ARGUMENTS_BY_MODEL_TYPE.get(config.model_type, {}),
    }
    parameters, quantised_bytes = _count_weights(weights)
    return VllmModel(checkpoint.name, config, parameters, arguments, None, quantised_bytes, sees)


def _text_model_of_gemma3n(config: Any, weights: Weights) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return the language model alone. A judge has no use for the vision and audio towers."""
    text_config = copy.deepcopy(config.get_text_config())
    text_config.architectures = ["Gemma3nForCausalLM"]
    text_weights = {
        name.replace("model.language_model.", "model."): tensor
        for name, tensor in weights.items()
        if name.startswith(("model.language_model.", "lm_head."))
    }
    return text_config, text_weights


def _check_longrope(checkpoint: Checkpoint, config: Any, max_length: int) -> None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return
    threshold = rope["original_max_position_embeddings"]
    if max_length > threshold:
        raise UsageError(
            f"vLLM would run even short inputs to '{checkpoint.name}' with its long-context scaling, which "
            f"changes the scores. {USE_TRANSFORMERS}, or set max_length to {threshold} or less"
        )


def _check_weights(checkpoint: Checkpoint, model_class: Any, config: Any, weights: Weights) -> None:
    """Raise an error if a weight is missing or has the wrong shape.

    vLLM's own check skips linear layers, so a missing one would run with arbitrary numbers.
    """
    if getattr(config, "quantization_config", None):
        return
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    # Some checkpoints, such as GPT-2's, leave the backbone's prefix off their names.
    shapes |= {f"{model.base_model_prefix}.{name}": shape for name, shape in shapes.items()}

    def wrong_names(expected: Weights) -> list[str]:
        return [name for name, parameter in expected.items() if shapes.get(name) != parameter.shape]

    # Some architectures are saved under other names than they have in memory, such as one name for each
    # expert. The checkpoint may use either set of names.
    in_memory = dict(model.named_parameters())
    as_saved = revert_weight_conversion(model, dict(in_memory))
    wrong = min(wrong_names(as_saved), wrong_names(in_memory), key=len)
    if wrong:
        raise UsageError(
            f"'{checkpoint.name}' does not match its config, so its scores would be wrong. "
            f"These weights are missing or have another shape: {format_names(wrong)}"
        )


def _check_weight_count(checkpoint: Checkpoint, weights: Weights) -> None:
    """Raise an error if a vision-language model's files hold too few numbers.

    The names of such a model's weights vary with the release that saved it, so they are not compared.
    """
    if getattr(checkpoint.config, "quantization_config", None):
        return
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(checkpoint.config))
    missing = model.num_parameters() - sum(tensor.numel() for tensor in weights.values())
    if missing > 0:
        raise UsageError(
            f"'{checkpoint.name}' does not match its config, so its scores would be wrong. "
            f"It lacks {missing:,} of the model's parameters"
        )


def _count_weights(weights: Weights) -> tuple[int, int]:
    """Return the number of unquantised parameters, and the bytes that the quantised ones take."""
    parameters = 0
    quantised_bytes = 0
    for tensor in weights.values():
        if tensor.dtype in FLOAT_DTYPES:
            parameters += tensor.numel()
        else:
            quantised_bytes += tensor.nbytes
    return parameters, quantised_bytes


def convert(checkpoint: Checkpoint, config: Any, weights: Weights) -> Path:
    """Return a cached folder that holds the config and weights, and write it first if necessary.

    The folder appears complete or not at all, however many processes race to write it.
    """
    cache = Path(constants.HF_ASSETS_CACHE, "rl-rewards", "vllm").absolute()
    folder = cache / _fingerprint(checkpoint, config, weights)
    if folder.is_dir():
        return folder

    # Each machine has its own draft, because a lock on a shared file system may not hold between machines.
    draft = cache / f"{folder.name}.{socket.gethostname()}.draft"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{folder.name}.lock"):
            if folder.is_dir():
                return folder
            logger.info("Converting '%s' for vLLM, into %s", checkpoint.name, folder)
            shutil.rmtree(draft, ignore_errors=True)  # A killed process may have left one.
            try:
                _write_folder(draft, checkpoint, config, weights)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        # The rename also fails if another machine finished first, and then the folder is ready.
        if not folder.is_dir():
            raise UsageError(
                f"'{checkpoint.name}' could not be converted for vLLM: {error}. "
                "Set HF_ASSETS_CACHE to a writable folder with room for a copy of the model"
            ) from error
    return folder


def _fingerprint(checkpoint: Checkpoint, config: Any, weights: Weights) -> str:
    """Return a name that changes whenever the source files or the result of converting them would."""
    files = list(checkpoint.weight_files)
    adapter_config = checkpoint.adapter_config
    if adapter_config and checkpoint.base_model:
        files += checkpoint.base_model.weight_files
    versions = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    description = [_CONVERSION_VERSION, versions, adapter_config, config.to_json_string(), sorted(weights)]
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:24]


def _write_folder(folder: Path, checkpoint: Checkpoint, config: Any, weights: Weights) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(config.to_json_string())

    # vLLM is given token ids, but its embedding path does not start without some tokenizer.
    Tokenizer(models.WordLevel({"?": 0}, unk_token="?")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))

    # Link to each file that vLLM can read as it is, so that a 70B model needs no copy.
    unlinked = dict(weights)
    for number, path in enumerate(checkpoint.weight_files):
        if checkpoint.adapter_config or path.suffix != ".safetensors":
            continue
        # vLLM ignores a language model's head in a backbone's files, but no other extra tensor.
        names = set(read_shapes(path)) - {"lm_head.weight"}
        if names and names <= unlinked.keys():
            (folder / f"linked-{number:05}.safetensors").symlink_to(path.resolve())
            for name in names:
                del unlinked[name]
    for number, shard in enumerate(_split_into_shards(unlinked)):
        save_file(shard, folder / f"written-{number:05}.safetensors")

    # The files must be on disk before the rename makes the folder visible.
    for path in folder.iterdir():
        if not path.is_symlink():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _split_into_shards(weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    shard_bytes = 0
    for name, tensor in weights.items():
        # Copy the tensor, because safetensors refuses tensors that share storage.
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        shard_bytes += tensor.nbytes
        if shard_bytes >= _SHARD_BYTES:
            yield shard
            shard = {}
            shard_bytes = 0
    if shard:
        yield shard
