"""Real weights give the values on their model cards. To run these tests, list the models that you can load:

RL_REWARDS_TEST_WEIGHTS=nvidia/Llama-3.1-Nemotron-70B-Reward-HF pytest tests/models/test_model_cards.py
"""

import os

import pytest

from rl_rewards import RewardModel
from rl_rewards.models.model_cards import MODEL_CARDS, model_card_rows

pytestmark = [pytest.mark.weights, pytest.mark.timeout(7200)]


@pytest.mark.parametrize("model", MODEL_CARDS)
def test_the_model_cards_value(model):
    if model not in os.environ.get("RL_REWARDS_TEST_WEIGHTS", "").split(","):
        pytest.skip(f"add {model} to RL_REWARDS_TEST_WEIGHTS")
    with RewardModel(model, dtype="bfloat16", device_map="auto") as reward:
        [row] = model_card_rows(reward, reward._family.options)
    assert row.passed, row.found
