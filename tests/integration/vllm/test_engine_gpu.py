"""Runs the vLLM engine on real GPUs. They must be idle, and vLLM must be its CUDA build."""

import pytest
import torch
from huggingface_hub import constants
from pytest import approx

from rl_rewards import Judge, RewardModel, Sum
from tests.support import checkpoints
from tests.support.colocation import GIB, SAMPLES, free_memory, large_classifier, values, wait_until

pytestmark = pytest.mark.gpu

# The cache alone is well above what a sleeping engine may keep.
SETTINGS = {"engine": "vllm", "dtype": "float32", "max_length": 512, "cache_bytes": 4 * GIB}
CONTEXT = 1.5 * GIB


@pytest.fixture(autouse=True)
def conversions(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.mark.parametrize("gpus", [1, 2])
def test_each_call_returns_the_memory(tmp_path, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    tiny, size = large_classifier(tmp_path / "model")
    expected = [tiny.expected(sample.prompt, sample.completion) for sample in SAMPLES]
    idle = [free_memory(gpu) for gpu in range(gpus)]

    def used_bytes():
        return max(idle[gpu] - free_memory(gpu) for gpu in range(gpus))

    with RewardModel(tiny.path, colocate=True, tensor_parallel_size=gpus, **SETTINGS) as reward:
        assert used_bytes() < CONTEXT
        engine = reward._engine_thread.engine
        asleep = used_bytes()
        engine.wake()
        assert used_bytes() - asleep > 0.95 * (size / gpus + SETTINGS["cache_bytes"])
        engine.sleep()
        for _ in range(3):
            assert values(reward.score(SAMPLES)) == approx(expected, rel=2e-2, abs=2e-2)
            assert used_bytes() < asleep + GIB / 2
    wait_until(lambda: used_bytes() < GIB / 4, seconds=30)


def test_a_model_and_a_judge_share_a_gpu(tmp_path):
    tiny, path = checkpoints.classifier(tmp_path / "model"), checkpoints.language_model(tmp_path / "judge")
    judging = {"template": "{question} {response}", "min_label_probability": 0}
    with Sum([RewardModel(tiny.path, device="cpu"), Judge(path, device="cpu", **judging)]) as reference:
        expected = values(reference.score(SAMPLES))
    idle = free_memory()
    parts = [
        RewardModel(tiny.path, colocate=True, **SETTINGS),
        Judge(path, colocate=True, **judging, **SETTINGS),
    ]
    with Sum(parts) as reward:
        assert values(reward.score(SAMPLES)) == approx(expected, abs=2e-2)
        assert idle - free_memory() < 2 * CONTEXT


def test_a_resident_model_keeps_to_its_share(tmp_path):
    tiny, share = checkpoints.classifier(tmp_path / "model"), 0.25
    idle, total = torch.cuda.mem_get_info(0)
    with RewardModel(tiny.path, engine="vllm", engine_args={"gpu_memory_utilization": share}) as reward:
        assert reward.score(SAMPLES)[0].status == "ok"
        assert idle - free_memory() < share * total + CONTEXT
