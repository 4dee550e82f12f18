"""The values on the model cards. To run them, list the models that you can load:

RL_REWARDS_TEST_WEIGHTS=nvidia/Llama-3.1-Nemotron-70B-Reward-HF pytest tests/models/test_published.py
"""

import os

import pytest

from rl_rewards import RewardModel, Sample

pytestmark = [pytest.mark.weights, pytest.mark.timeout(7200)]

# The example on Skywork's model cards.
APPLES = (
    "Jane has 12 apples. She gives 4 apples to her friend Mark, then buys 1 more apple, and finally splits "
    "all her apples equally among herself and her 2 siblings. How many apples does each person get?"
)
STEPS = (
    "1. Jane starts with 12 apples and gives 4 to Mark. 12 - 4 = 8. Jane now has 8 apples.\n"
    "2. Jane buys 1 more apple. 8 + 1 = 9. Jane now has 9 apples.\n"
    "3. Jane splits the 9 apples equally among "
)
RIGHT = (
    STEPS
    + "herself and her 2 siblings (3 people in total). 9 ÷ 3 = 3 apples each. Each person gets 3 apples."
)
WRONG = STEPS + "her 2 siblings (2 people in total). 9 ÷ 2 = 4.5 apples each. Each person gets 4 apples."

PUBLISHED = [
    ("Skywork/Skywork-Reward-V2-Llama-3.1-8B", "bfloat16", APPLES, {RIGHT: 23.0, WRONG: 3.59375}),
    ("Skywork/Skywork-Reward-Gemma-2-27B", "bfloat16", APPLES, {RIGHT: 9.1875, WRONG: -17.875}),
    ("nvidia/Llama-3.1-Nemotron-70B-Reward-HF", "bfloat16", "What is 1+1?", {"1+1=2": -3.28125}),
    (
        "nvidia/Llama-3.3-Nemotron-70B-Reward-Multilingual",
        "bfloat16",
        "What is 1+1?",
        {"1+1=2": 6.46875, "1+1=3": -1.8828125},
    ),
    (
        "internlm/internlm2-20b-reward",
        "float16",
        "Hello! What's your name?",
        {"I have no idea.": -2.22265625},
    ),
]


@pytest.mark.parametrize(
    ("model", "dtype", "prompt", "published"), PUBLISHED, ids=[row[0] for row in PUBLISHED]
)
def test_the_model_cards_value(model, dtype, prompt, published):
    if model not in os.environ.get("RL_REWARDS_TEST_WEIGHTS", "").split(","):
        pytest.skip(f"add {model} to RL_REWARDS_TEST_WEIGHTS")
    with RewardModel(model, dtype=dtype, device_map="auto") as reward:
        scores = reward.score([Sample(prompt, completion) for completion in published])
    # The cards' figures are in half precision, and move by about this much from one kernel to another.
    assert [score.value for score in scores] == pytest.approx(list(published.values()), abs=0.15, rel=0.02)
