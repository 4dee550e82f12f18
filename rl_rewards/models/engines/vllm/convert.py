"""A cached folder that holds a model under the names vLLM knows.

Files that vLLM can read as they are get a link, so a 70B model costs no copy. Only the other tensors
are written.
"""

import hashlib
import json
import logging
import os
import shutil
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint, read_shapes

logger = logging.getLogger(__name__)

Weights = Mapping[str, torch.Tensor]

_FORMAT = 1  # raise it when the same files would be converted differently
_SHARD_BYTES = 2 << 30


def converted(checkpoint: Checkpoint, config: Any, weights: Weights) -> Path:
    """The folder, written now if need be. It appears whole or not at all, however many processes race."""
    cache = Path(constants.HF_ASSETS_CACHE, "rl-rewards", "vllm").absolute()
    folder = cache / _fingerprint(checkpoint, config, weights)
    if folder.is_dir():
        return folder
    # Named by machine, since a lock on a shared file system may not hold between machines.
    draft = cache / f"{folder.name}.{socket.gethostname()}.draft"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{folder.name}.lock"):
            if not folder.is_dir():
                logger.info("Converting '%s' for vLLM, into %s", checkpoint.name, folder)
                shutil.rmtree(draft, ignore_errors=True)  # what a killed process left
                try:
                    _write(draft, checkpoint, config, weights)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        if not folder.is_dir():
            raise UsageError(
                f"'{checkpoint.name}' could not be converted for vLLM: {error}. "
                "Set HF_ASSETS_CACHE to a writable folder with room for a copy of the model"
            ) from error
    return folder


def _fingerprint(checkpoint: Checkpoint, config: Any, weights: Weights) -> str:
    files = list(checkpoint.weight_files)
    if adapter := checkpoint.adapter_config:
        files += Checkpoint(checkpoint.base or adapter["base_model_name_or_path"]).weight_files
    versions = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    description = [_FORMAT, versions, adapter, config.to_json_string(), sorted(weights)]
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:24]


def _write(folder: Path, checkpoint: Checkpoint, config: Any, weights: Weights) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(config.to_json_string())
    _write_empty_tokenizer(folder)
    unwritten = dict(weights)
    for number, path in enumerate(checkpoint.weight_files):
        # vLLM passes over a language model's head in a backbone's files, but over no other tensor.
        names = set(read_shapes(path)) - {"lm_head.weight"} if path.suffix == ".safetensors" else set()
        if names and names <= unwritten.keys() and not checkpoint.adapter_config:
            (folder / f"linked-{number:05}.safetensors").symlink_to(path.resolve())
            unwritten = {name: tensor for name, tensor in unwritten.items() if name not in names}
    for number, shard in enumerate(_shards(unwritten)):
        save_file(shard, folder / f"written-{number:05}.safetensors")
    for path in folder.iterdir():
        if not path.is_symlink():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _write_empty_tokenizer(folder: Path) -> None:
    """vLLM gets token ids, but its embedding path does not start without a tokenizer."""
    Tokenizer(models.WordLevel({"?": 0}, unk_token="?")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def _shards(weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights.items():
        # A copy, because safetensors refuses tensors that share storage.
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        size += tensor.nbytes
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard
