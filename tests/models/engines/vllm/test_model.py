"""A checkpoint is checked, and converted into a folder that vLLM can load."""

import errno
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engines.vllm import model
from rl_rewards.models.engines.vllm.model import prepare_model
from rl_rewards.models.families import load_family
from rl_rewards.models.families.base import FamilyOptions
from rl_rewards.models.network import LanguageModel
from tests.support import checkpoints, families


def network(tiny):
    return load_family(FamilyOptions(**tiny.settings)).load_network()


def folder_of(network):
    return Path(prepare_model(network, 512).arguments["model"])


def tensors(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in Checkpoint(str(path)).tensors().items()}


def test_links_the_shards_without_a_head_and_writes_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "_SHARD_BYTES", 1000)
    tiny = checkpoints.classifier(tmp_path / "model", shard_size="300KB")
    folder, original = folder_of(network(tiny)), Checkpoint(tiny.path)
    assert sum(path.is_symlink() for path in folder.iterdir()) == len(original.weight_files) - 1
    backbone = {name: t for name, t in original.tensors().items() if name != "score.weight"}
    torch.testing.assert_close(tensors(folder), backbone, rtol=0, atol=0)
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def test_copies_nothing_of_a_nemotron(tmp_path):
    folder = folder_of(network(families.nemotron(tmp_path / "model")))
    assert [path.is_symlink() for path in folder.glob("*.safetensors")] == [True]


def test_converts_once_and_again_when_the_weights_change(tmp_path, monkeypatch):
    tiny = checkpoints.classifier(tmp_path / "model")
    first = folder_of(network(tiny))
    with monkeypatch.context() as patch:
        patch.delattr(model, "_write_folder")
        assert folder_of(network(tiny)) == first
    checkpoints.edit_weights(tiny.path, {"model.norm.weight": torch.full((128,), 7.0)})
    assert tensors(folder_of(network(tiny)))["model.norm.weight"].tolist() == [7] * 128


def test_an_adapter_is_merged_again_when_its_base_changes(tmp_path):
    base, adapter = checkpoints.classifier(tmp_path / "base"), tmp_path / "adapter"
    shutil.copytree(base.path, adapter, ignore=shutil.ignore_patterns("config.json", "model.safetensors"))
    settings = {"peft_type": "LORA", "lora_alpha": 3, "base_model_name_or_path": base.path}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    layer = "model.layers.0.self_attn.o_proj"
    update = {"lora_A": torch.ones(1, 128), "lora_B": torch.ones(128, 1)}
    save_file(
        {f"base_model.model.{layer}.{k}.weight": t for k, t in update.items()},
        adapter / "adapter_model.safetensors",
    )
    for value in (1.0, 2.0):
        checkpoints.edit_weights(base.path, {f"{layer}.weight": torch.full((128, 128), value)})
        folder = folder_of(load_family(FamilyOptions(str(adapter))).load_network())
        assert tensors(folder)[f"{layer}.weight"].unique().tolist() == [value + 3]


@pytest.mark.parametrize("locks_work", [True, False])
def test_eight_racing_threads_each_get_the_whole_folder(tmp_path, monkeypatch, conversions, locks_work):
    source = network(families.internlm2(tmp_path / "model"))
    writes, write, start = [], model._write_folder, threading.Barrier(8)
    monkeypatch.setattr(model, "_write_folder", lambda *arguments: writes.append(write(*arguments)))
    if not locks_work:  # Locks may not hold between machines.
        monkeypatch.setattr(model, "FileLock", lambda path: nullcontext())
        monkeypatch.setattr(model.socket, "gethostname", threading.get_ident)

    def race(_):
        start.wait()
        return tensors(model.convert(source.checkpoint, source.config, source.weights))

    with ThreadPoolExecutor(8) as pool:
        for seen in pool.map(race, range(8)):
            torch.testing.assert_close(seen, source.weights, rtol=0, atol=0)
    assert len(writes) == 1 or not locks_work
    assert sum(path.is_dir() for path in conversions.iterdir()) == 1


def test_a_full_disk_leaves_nothing_behind(tiny_classifier, monkeypatch, conversions):
    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(model, "save_file", full)
    with pytest.raises(UsageError, match=r"No space left.*HF_ASSETS_CACHE"):
        folder_of(network(tiny_classifier))
    assert not any(path.is_dir() for path in conversions.iterdir())


@pytest.mark.parametrize("replacement", [None, torch.zeros(3, 3)])
def test_refuses_a_missing_or_misshapen_weight(tmp_path, replacement):
    tiny = checkpoints.classifier(tmp_path / "reward")
    judge = checkpoints.language_model(tmp_path / "judge")
    for path in (tiny.path, judge):
        checkpoints.edit_weights(path, {"model.layers.1.mlp.up_proj.weight": replacement})
    for broken in (network(tiny), LanguageModel(Checkpoint(judge))):
        with pytest.raises(UsageError, match=r"layers\.1\.mlp\.up_proj\.weight"):
            prepare_model(broken, 512)


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "mixtral", "gpt_neox"])
def test_accepts_tied_and_renamed_weights(tmp_path, architecture):
    assert folder_of(network(checkpoints.classifier(tmp_path / "reward", architecture))).is_dir()
    judge = checkpoints.language_model(tmp_path / "judge", architecture)
    assert folder_of(LanguageModel(Checkpoint(judge))) == Path(judge)


def test_refuses_long_rope_past_its_short_range(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
    tiny = checkpoints.classifier(
        tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=512
    )
    assert prepare_model(network(tiny), 512).head
    with pytest.raises(UsageError, match="max_length to 512"):
        prepare_model(network(tiny), 513)
