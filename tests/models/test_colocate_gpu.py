"""Colocates the transformers engine on a real GPU, which must be idle."""

import pytest
import torch
import transformers
from pytest import approx

from rl_rewards import RewardModel
from rl_rewards.models.engines.transformers.offload import WeightOffloader
from tests.support.colocation import GIB, SAMPLES, free_memory, large_classifier, values

pytestmark = pytest.mark.gpu


def test_the_weights_go_from_pinned_memory_to_the_gpu_and_back():
    module, device = torch.nn.Linear(4096, 4096), torch.device("cuda:0")
    weight, before = module.weight.detach().clone(), torch.cuda.memory_allocated(device)
    offloader = WeightOffloader(module, device)
    assert module.weight.is_pinned()
    offloader.wake()
    assert module.weight.device == device
    assert torch.equal(module.weight.cpu(), weight)
    offloader.sleep()
    assert module.weight.is_pinned()
    assert torch.cuda.memory_allocated(device) == before


def test_each_call_returns_the_memory_and_the_trainers_cached_blocks(tmp_path):
    tiny, size = large_classifier(tmp_path)
    expected = [tiny.expected(sample.prompt, sample.completion) for sample in SAMPLES]
    idle = free_memory()
    with RewardModel(tiny.path, dtype="float32", colocate=True) as reward:
        assert idle - free_memory() < size / 4
        for _ in range(3):
            torch.empty(GIB * 2, dtype=torch.uint8, device="cuda:0")  # This leaves a cached block.
            torch.cuda.reset_peak_memory_stats(0)
            assert values(reward.score(SAMPLES)) == approx(expected, abs=1e-2)
            assert torch.cuda.max_memory_allocated(0) > size
            assert idle - free_memory() < size / 4


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_a_quantised_model_scores_alike_when_colocated(tiny, option):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("accelerate")
    quantised = {"quantization_config": transformers.BitsAndBytesConfig(**{option: True})}
    expected = values(RewardModel(tiny().path, dtype="float16", engine_args=quantised).score(SAMPLES))
    with RewardModel(tiny().path, dtype="float16", engine_args=quantised, colocate=True) as reward:
        for _ in range(2):
            assert values(reward.score(SAMPLES)) == approx(expected, abs=0.1)
