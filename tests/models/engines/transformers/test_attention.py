"""Flash and product attention give the right values. A fake replaces the GPU's flash kernel."""

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen

from rl_rewards import RewardModel
from rl_rewards.models.engines.transformers import forward_pass
from rl_rewards.models.engines.transformers.attention import (
    FlashAttention,
    LayerSpec,
    ProductAttention,
    SharedPrefixAttention,
    flash_failure,
    flash_works,
)
from rl_rewards.models.engines.transformers.pack import Pack, PrefixCache
from rl_rewards.models.network import Tokens
from tests.support.scoring import assert_scores_match, groups

CPU = torch.device("cpu")


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gptj"])
def test_flash_makes_one_call_a_layer(tiny, flash_calls, architecture):
    checkpoint = tiny("classifier", architecture)
    with RewardModel(checkpoint.path, batch_tokens=8192) as reward:
        assert_scores_match(reward, checkpoint, groups(size=1))
        assert_scores_match(reward, checkpoint, groups(size=1) + groups(size=10, seed=1))
        assert reward._engine_thread.engine.attention_path == "packed, flash"
    assert [sequences for sequences, _ in flash_calls] == [3, 3, 33, 33]


def test_a_long_prompt_is_not_copied_for_each_short_completion(tiny, flash_calls):
    pairs = []
    for prompt, _ in groups(count=2, size=1, prompt_words=300):
        pairs += [(prompt, f"{number} yes") for number in range(12)]
    with RewardModel(tiny().path, batch_tokens=8192) as reward:
        assert_scores_match(reward, tiny(), pairs)
    [(sequences, own_keys), (prompts, prompt_keys)] = flash_calls[:2]
    assert (sequences, prompts) == (24, 2) and own_keys < 1.5 * prompt_keys


def test_grouped_heads_reach_the_kernel_on_torch_2_11(flash_calls, monkeypatch):
    def without_enable_gqa(*tensors_and_lengths, return_aux=None, scale=None, window_size=(-1, -1)):
        return torch.ops.torch_attn._varlen_attn(*tensors_and_lengths, True, scale, window_size)[:2]

    monkeypatch.setattr(varlen, "varlen_attn", without_enable_gqa)
    assert flash_failure(FlashAttention, LayerSpec(CPU, torch.bfloat16, 8, 2, 32, False)) is None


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
    spec, real = LayerSpec(CPU, dtype, 32, 8, 128, has_window), varlen.varlen_attn
    assert flash_failure(kernel, spec) is None

    def wrong(*arguments, enable_gqa, **options):
        return real(*arguments, enable_gqa=enable_gqa, **options | ignored)

    monkeypatch.setattr(varlen, "varlen_attn", wrong)
    assert "disagrees" in flash_failure(kernel, spec)


def test_a_fallback_is_a_warning_with_its_cause_and_comes_once(monkeypatch, caplog):
    monkeypatch.delattr(varlen, "varlen_attn")
    spec = LayerSpec(torch.device("meta"), torch.float16, 6, 3, 8, False)
    assert not flash_works(FlashAttention, spec) and not flash_works(FlashAttention, spec)
    [warning] = caplog.records
    assert warning.levelname == "WARNING" and "cannot import name 'varlen_attn'" in warning.message


@pytest.mark.parametrize("offset", [0, 10, 300, -300])
def test_products_keep_the_differences_between_large_scores(offset):
    """Qwen2's biases add such a large offset to every attention score."""
    pack = Pack([Tokens.read_at_end([7] * 150)], 999, PrefixCache(0))
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(150, heads, 64, generator=generator).bfloat16() for heads in (4, 2, 2))
    query[..., 0], key[..., 0] = 10, offset
    found = ProductAttention(pack, np.arange(150), None, CPU)(query, key, value, 0.1, None)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (query, key, value)), is_causal=True, scale=0.1, enable_gqa=True
    )
    assert (found.transpose(0, 1) - exact).abs().max() < 0.05


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral", "gptj"])
def test_products_give_the_right_rewards_in_bf16(tiny, monkeypatch, architecture):
    monkeypatch.setattr(forward_pass, "products_are_faster", lambda *_: True)
    checkpoint = tiny("classifier", architecture)
    with RewardModel(checkpoint.path, dtype="bfloat16") as reward:
        assert_scores_match(reward, checkpoint, groups(), 0.15)
        assert reward._engine_thread.engine.attention_path == "packed, products"
