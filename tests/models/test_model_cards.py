"""Real weights give the values on their model cards. To test a large model, list it:

RL_REWARDS_TEST_WEIGHTS=nvidia/Llama-3.1-Nemotron-70B-Reward-HF pytest tests/models/test_model_cards.py
"""

import asyncio
import os

import pytest

from rl_rewards import RemoteReward, RewardModel, Sample
from rl_rewards.models.model_cards import MODEL_CARDS, model_card_rows
from tests.support.server import serving

SMALL_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
]
QUESTION = "How many people live in Berlin?"
SAMPLES = [Sample(QUESTION, passage) for passage in PASSAGES]
ON_THE_CARD = pytest.approx([8.607138, -4.320078], abs=1e-4)


@pytest.fixture(scope="module")
def small_model():
    with RewardModel(SMALL_MODEL, device="cpu") as reward:
        yield reward


def test_a_published_model_in_process(small_model):
    assert [score.value for score in small_model.score(SAMPLES)] == ON_THE_CARD


def test_a_published_model_through_the_server():
    async def score():
        async with serving(RewardModel(SMALL_MODEL, device="cpu")) as server:
            with RemoteReward(server.url, "native", retry_seconds=0) as remote:
                return await remote.ascore(SAMPLES)

    assert [score.value for score in asyncio.run(score())] == ON_THE_CARD


def test_a_published_model_still_reads_the_question_of_a_long_reply(small_model):
    reply = PASSAGES[0] + " The weather is mild." * 300
    questions = (QUESTION, "What do pandas eat?")
    relevant, irrelevant = small_model.score([Sample(question, reply) for question in questions])
    assert relevant.reason.startswith("truncated")
    assert relevant.value > 0 > irrelevant.value


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_compares_a_published_model_with_its_card(dtype):
    with RewardModel(SMALL_MODEL, device="cpu", dtype=dtype) as reward:
        if dtype == "float32":
            rows = list(reward.self_check())
        else:
            rows = list(model_card_rows(reward, reward._family.options))
    [row] = [row for row in rows if row.name == "model card"]
    assert row.passed and "where it has 8.607" in row.found and "where it has -4.32" in row.found
    assert False not in [row.passed for row in rows]


@pytest.mark.weights
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("model", [model for model in MODEL_CARDS if model != SMALL_MODEL])
def test_the_model_cards_value(model):
    if model not in os.environ.get("RL_REWARDS_TEST_WEIGHTS", "").split(","):
        pytest.skip(f"add {model} to RL_REWARDS_TEST_WEIGHTS")
    with RewardModel(model, dtype="bfloat16", device_map="auto") as reward:
        [row] = model_card_rows(reward, reward._family.options)
    assert row.passed, row.found
