"""The values of the GPU's attention paths, with a stand-in for the kernel."""

import pytest
import torch
from torch.nn.attention import varlen

from rl_rewards import RewardModel
from rl_rewards.models.engines.transformers.attention import (
    FlashAttention,
    LayerSpec,
    SharedPrefixAttention,
    flash_failure,
    flash_works,
)
from tests.support.scoring import assert_right, groups


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gptj"])
def test_one_call_a_layer(tiny, flash_calls, architecture):
    checkpoint = tiny("classifier", architecture)
    with RewardModel(checkpoint.path, batch_tokens=8192) as reward:
        assert_right(reward, checkpoint, groups(size=1))
        assert_right(reward, checkpoint, groups(size=1) + groups(size=10, seed=1))
        assert reward._engine_thread.engine.attention_path == "packed, flash"
    assert [sequences for sequences, _ in flash_calls] == [3, 3, 33, 33]


def test_a_long_prompt_is_not_copied_for_each_short_completion(tiny, flash_calls):
    pairs = [(prompt, f"{i} yes") for prompt, _ in groups(2, 1, prompt_words=300) for i in range(12)]
    with RewardModel(tiny().path, batch_tokens=8192) as reward:
        assert_right(reward, tiny(), pairs)
    [(sequences, own_keys), (prompts, prompt_keys)] = flash_calls[:2]
    assert (sequences, prompts) == (24, 2) and own_keys < 1.5 * prompt_keys


def test_grouped_heads_reach_the_kernel_on_torch_2_11(flash_calls, monkeypatch):
    def without_enable_gqa(*tensors_and_lengths, return_aux=None, scale=None, window_size=(-1, -1)):
        return torch.ops.torch_attn._varlen_attn(*tensors_and_lengths, True, scale, window_size)[:2]

    monkeypatch.setattr(varlen, "varlen_attn", without_enable_gqa)
    assert (
        flash_failure(FlashAttention, LayerSpec(torch.device("cpu"), torch.bfloat16, 8, 2, 32, False)) is None
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kernel", "has_window", "ignored"),
    [
        (FlashAttention, False, {"scale": 0.1}),
        (FlashAttention, False, {"window_size": (-1, 1)}),
        (FlashAttention, True, {"window_size": (-1, 0)}),
        (SharedPrefixAttention, False, {"window_size": (-1, 0)}),
    ],
)
def test_a_kernel_is_used_only_if_it_agrees(flash_calls, monkeypatch, dtype, kernel, has_window, ignored):
    shape, real = LayerSpec(torch.device("cpu"), dtype, 32, 8, 128, has_window), varlen.varlen_attn
    assert flash_failure(kernel, shape) is None

    def wrong(*arguments, enable_gqa, **options):
        return real(*arguments, enable_gqa=enable_gqa, **options | ignored)

    monkeypatch.setattr(varlen, "varlen_attn", wrong)
    assert "disagrees" in flash_failure(kernel, shape)


def test_a_fallback_is_a_warning_with_its_cause_and_comes_once(monkeypatch, caplog):
    monkeypatch.delattr(varlen, "varlen_attn")
    shape = LayerSpec(torch.device("meta"), torch.float16, 6, 3, 8, False)
    assert not flash_works(FlashAttention, shape) and not flash_works(FlashAttention, shape)
    [warning] = caplog.records
    assert warning.levelname == "WARNING" and "cannot import name 'varlen_attn'" in warning.message
