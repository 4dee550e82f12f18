"""The vLLM engine takes the right GPU, and no more of it than it needs."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, LlamaConfig

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.engines.devices import Gpu
from rl_rewards.models.engines.transformers.offload import WeightOffloader
from rl_rewards.models.engines.vllm import memory
from rl_rewards.models.engines.vllm.memory import MemoryEstimate
from rl_rewards.models.engines.vllm.model import VllmModel, prepare_model
from rl_rewards.models.families import FamilyOptions, load_family
from rl_rewards.models.network import Head, LanguageModel
from tests.support import checkpoints, families
from tests.support.colocation import GIB, SAMPLES, fake_gpus

# Llama 3.1 70B has 320 KiB of keys and values a token in bf16.
SEVENTY_B = VllmModel(
    "seventy",
    LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    ),
    parameters=69_503_033_344,
    arguments={},
    head=Head([]),
)


def memory_arguments(free, shards=8, **options):
    estimate = MemoryEstimate(
        SEVENTY_B, EngineOptions(4096, tensor_parallel_size=shards, **options), itemsize=2
    )
    return estimate.vllm_arguments(Gpu("3", int(free * GIB), 80 * GIB))


@pytest.mark.parametrize(
    ("visible", "count", "local_rank", "settings", "expected"),
    [
        (None, 8, "5", {}, "5"),
        ("4,6, 7", 3, "2", {}, "7"),
        ("GPU-aa,GPU-bb", 2, "1", {}, "GPU-bb"),
        ("6", 1, "3", {}, "6"),
        ("4,6,7", 3, "0", {"device": "cuda:1"}, "6"),
        ("4,6,7", 3, "0", {"tensor_parallel_size": 2}, "4,6"),
    ],
)
def test_uses_the_ranks_own_gpu(fake_vllm, monkeypatch, visible, count, local_rank, settings, expected):
    fake_gpus(monkeypatch, fake_vllm, count)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert fake_vllm.reward(colocate=True, **settings).score(SAMPLES)[0].status == "ok"
    assert fake_vllm.entries("load")[0]["environment"]["CUDA_VISIBLE_DEVICES"] == expected


def test_refuses_more_shards_than_gpus(fake_vllm, monkeypatch):
    fake_gpus(monkeypatch, fake_vllm, 2)
    with pytest.raises(UsageError, match="tensor_parallel_size is 4, but this process sees 2 GPUs"):
        fake_vllm.reward(tensor_parallel_size=4).start()


def test_takes_a_modest_cache_and_less_when_room_is_short():
    bytes_per_token = 320 * 1024 // 8
    assert memory_arguments(free=70)["kv_cache_memory_bytes"] == 65536 * bytes_per_token
    # The weights take 16.2 GiB and the cache 2.5 GiB.
    assert 18.7 < memory_arguments(free=70)["gpu_memory_utilization"] * 80 < 21
    assert 4096 * bytes_per_token < memory_arguments(free=19)["kv_cache_memory_bytes"] < GIB
    assert memory_arguments(free=19)["gpu_memory_utilization"] * 80 <= 18
    assert memory_arguments(free=70, cache_bytes=10 * GIB)["kv_cache_memory_bytes"] == 10 * GIB
    assert memory_arguments(free=70, cache_bytes=1)["kv_cache_memory_bytes"] > 4096 * bytes_per_token


def test_quantised_weights_count_by_their_bytes(tmp_path):
    checkpoints.classifier(tmp_path)
    checkpoints.edit_config(tmp_path, quantization_config={"quant_method": "awq", "bits": 4})
    layer = "model.layers.0.mlp.up_proj"
    packed = {f"{layer}.qweight": torch.zeros(1000, 1000, dtype=torch.int32), f"{layer}.weight": None}
    checkpoints.edit_weights(tmp_path, packed)
    floats = sum(
        t.numel() for name, t in load_file(tmp_path / "model.safetensors").items() if name not in packed
    )
    model = prepare_model(LanguageModel(Checkpoint(str(tmp_path))), 512)
    assert MemoryEstimate(model, EngineOptions(512), itemsize=2).weight_bytes == 4_000_000 + 2 * floats


def test_only_the_layers_with_attention_have_keys_and_values():
    config = AutoConfig.for_model("qwen3_5")  # Of its 32 layers, every fourth has 4 key heads of 256.
    estimate = MemoryEstimate(VllmModel("hybrid", config, 0, {}), EngineOptions(4096), itemsize=2)
    assert estimate.cache_bytes_per_token == 8 * 2 * 4 * 256 * 2
    assert estimate.state_bytes >= 24 * 32 * 128 * 128 * 4  # The other 24 layers keep states in fp32.


def estimate_for(architecture, shards=1, **sizes):
    config = AutoConfig.for_model(architecture, **sizes)
    options = EngineOptions(512, tensor_parallel_size=shards, batch_tokens=100)
    return MemoryEstimate(VllmModel(architecture, config, 0, {}, Head([])), options, itemsize=2)


def test_layers_may_differ_in_size():
    # Each has two key heads. Two of Gemma 4's four layers have heads of 64 rather than 32.
    gemma_4 = estimate_for("gemma4_text", **checkpoints.ARCHITECTURES["gemma4_text"])
    assert gemma_4.cache_bytes_per_token == 2 * 2 * (32 + 64 + 32 + 64) * 2
    gemma_3n = estimate_for("gemma3n_text", **checkpoints.ARCHITECTURES["gemma3n_text"])
    assert gemma_3n.cache_bytes_per_token == 2 * 2 * (4 * 32) * 2
    assert gemma_3n.workspace_bytes == 100 * (6 * 128 + 3 * 256) * 2  # Its widest layer has 256.


@pytest.mark.parametrize("shards", [1, 8])
def test_every_gpu_holds_the_whole_of_a_compressed_cache(shards):
    assert estimate_for("deepseek_v3", shards).cache_bytes_per_token == 61 * (512 + 64) * 2


def test_text_only_gemma_3n_avoids_vllms_own_class_which_scores_wrongly(tmp_path):
    tiny = families.nemotron(tmp_path, "gemma3n_text")
    network = load_family(FamilyOptions(**tiny.settings)).load_network()
    assert prepare_model(network, 512).arguments["model_impl"] == "transformers"


def test_says_what_is_needed_what_is_free_and_what_to_change():
    message = (
        r"needs 13\d\.\d GiB on GPU 3, which has 50\.0 GiB free.* 129\.5 GiB of weights.*tensor_parallel_size"
    )
    with pytest.raises(UsageError, match=message):
        memory_arguments(free=50, shards=1)


def test_a_fixed_share_is_left_to_vllm_once_it_is_known_to_fit():
    assert memory_arguments(free=30, engine_args={"gpu_memory_utilization": 0.25}) == {}
    with pytest.raises(UsageError, match=r"needs 17\.\d GiB.*allows it 8\.0 GiB"):
        memory_arguments(free=30, engine_args={"gpu_memory_utilization": 0.1})
    with pytest.raises(UsageError, match=r"needs 40\.0 GiB.*has 30\.0 GiB free.*Lower gpu_memory_util"):
        memory_arguments(free=30, engine_args={"gpu_memory_utilization": 0.5})


def test_does_not_wake_once_the_trainer_has_taken_the_room(fake_vllm, monkeypatch):
    free_bytes = fake_gpus(monkeypatch, fake_vllm)
    reward = fake_vllm.reward(colocate=True)
    reward.start()
    free_bytes[0] = GIB // 100
    with pytest.raises(UsageError, match=r"needs 1\.0 GiB on GPU 0, which has 0\.0 GiB free"):
        reward.score(SAMPLES)
    assert "wake" not in fake_vllm.events()
    free_bytes[0] = GIB
    assert reward.score(SAMPLES)[0].status == "ok"
    assert len(fake_vllm.entries("load")) == 1


def test_restarts_with_a_smaller_cache_when_that_is_enough(fake_vllm, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_DEFAULT_CACHE_TOKENS", 8 * GIB // 1024)  # A token takes 1 KiB.
    free_bytes = fake_gpus(monkeypatch, fake_vllm)
    reward = fake_vllm.reward(colocate=True)
    reward.start()
    free_bytes[0] = 5 * GIB
    for _ in range(2):
        assert reward.score(SAMPLES)[0].status == "ok"
    caches = [load["arguments"]["kv_cache_memory_bytes"] / GIB for load in fake_vllm.entries("load")]
    assert caches == pytest.approx([8, 2], abs=0.05)


def test_the_transformers_engine_says_when_it_cannot_fit(fake_vllm, monkeypatch):
    fake_gpus(monkeypatch, fake_vllm, free=GIB // 5)
    with pytest.raises(UsageError, match=r"needs 0\.5 GiB on GPU 0, which has 0\.2 GiB free.*dtype"):
        WeightOffloader(torch.nn.Linear(4, 4), torch.device("cuda:0"))
