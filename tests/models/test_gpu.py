"""A GPU gives the same scores as a CPU. These tests need no download."""

import pytest
import torch

from rl_rewards import RewardModel
from rl_rewards.models.engines.transformers import attention
from tests.support import families
from tests.support.scoring import assert_scores_match, groups, values

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", families.BUILDERS)
def test_each_family(tiny, family):
    if family == "internlm2":
        pytest.importorskip("sentencepiece")
        pytest.importorskip("google.protobuf")
    with RewardModel(**tiny(family).settings) as reward:
        assert reward._engine_thread.engine.model.device.type == "cuda"
        assert_scores_match(reward, tiny(family), groups())


@pytest.mark.parametrize(("dtype", "within"), [("float32", 1e-4), ("float16", 0.02), ("bfloat16", 0.15)])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma2", "mistral", "gptj"])
def test_each_architecture_with_and_without_cached_prompts(tiny, architecture, dtype, within):
    checkpoint, pairs = tiny("classifier", architecture), groups(size=8)
    with RewardModel(checkpoint.path, dtype=dtype) as reward:
        assert_scores_match(reward, checkpoint, pairs[:12], within)
        assert_scores_match(reward, checkpoint, pairs[12:], within)


def test_attention_calls_do_not_grow_with_the_samples(tiny, monkeypatch):
    spec = attention.LayerSpec(torch.device("cuda:0"), torch.float16, 4, 2, 32, has_window=False)
    assert attention.flash_works(attention.FlashAttention, spec), (
        "this GPU and torch have no usable flash kernel"
    )
    calls = []
    original_call = attention.FlashAttention.__call__

    def counted_call(*arguments):
        calls.append(1)
        return original_call(*arguments)

    monkeypatch.setattr(attention.FlashAttention, "__call__", counted_call)
    values(RewardModel(tiny().path, dtype="float16", device="cuda:0"), groups(count=8, size=16))
    assert len(calls) == 2  # The model has two layers.


def test_a_long_prompt_is_attended_to_once_for_its_group(tiny):
    with RewardModel(tiny().path, dtype="float16") as reward:
        assert_scores_match(reward, tiny(), groups(size=12, prompt_words=400), 0.02)
        assert "flash with shared prefixes" in reward._engine_thread.engine.attention_path


def test_peak_memory_does_not_grow_with_the_samples_and_is_returned(tiny):
    peaks = []
    with RewardModel(tiny().path, batch_tokens=512) as reward:
        for count in (20, 200):
            torch.cuda.reset_peak_memory_stats()
            values(reward, groups(count, seed=count))
            peaks.append(torch.cuda.max_memory_allocated())
        held = torch.cuda.memory_allocated()
    assert peaks[1] < 1.1 * peaks[0]
    assert torch.cuda.memory_allocated() < held - 30_000_000  # The prefix cache alone is that large.


def test_a_rank_uses_its_own_gpu_and_leaves_the_callers_alone(tiny, monkeypatch):
    last, random_state = torch.cuda.device_count() - 1, torch.cuda.get_rng_state()
    monkeypatch.setenv("LOCAL_RANK", str(last))
    with torch.autocast("cuda"), RewardModel(tiny().path) as reward:
        assert reward._engine_thread.engine.model.device == torch.device("cuda", last)
        assert_scores_match(reward, tiny())
    assert torch.cuda.current_device() == 0 and torch.equal(torch.cuda.get_rng_state(), random_state)


def test_a_model_split_between_devices(tiny):
    pytest.importorskip("accelerate")
    last = torch.cuda.device_count() - 1
    places = {"embed_tokens": 0, "rotary_emb": 0, "layers.0": 0, "layers.1": last or "cpu", "norm": last}
    assert_scores_match(RewardModel(tiny().path, device_map=places), tiny(), groups())
