"""Attention as bf16 products is as close to the exact result as torch's own kernel is."""

import numpy as np
import pytest
import torch

from rl_rewards import RewardModel
from rl_rewards.models.engines.transformers import forward_pass
from rl_rewards.models.engines.transformers.attention import ProductAttention
from rl_rewards.models.engines.transformers.pack import Pack, PrefixCache
from rl_rewards.models.network import Tokens
from tests.support.scoring import assert_right, groups

CPU = torch.device("cpu")


@pytest.mark.parametrize("offset", [0, 10, 300, -300])
def test_scores_with_a_large_common_part_keep_their_differences(offset):
    """Qwen2's biases give such scores."""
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
def test_scores_in_bf16(tiny, monkeypatch, architecture):
    monkeypatch.setattr(forward_pass, "products_are_faster", lambda *_: True)
    checkpoint = tiny("classifier", architecture)
    with RewardModel(checkpoint.path, dtype="bfloat16") as reward:
        assert_right(reward, checkpoint, groups(), 0.15)
        assert reward._engine_thread.engine.attention_path == "packed, products"
