"""Real steps of `OnlineDPOTrainer`, which the newest TRL no longer has."""

import pytest
import torch
from datasets import Dataset
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

from rl_rewards import Length, RewardError, Sum, Tolerate, Verifier, as_reward
from tests.support.policy import CHATML, byte_tokenizer, tiny_policy
from tests.support.rewards import Slow

ROWS = [{"prompt": [{"role": "user", "content": "What is 1 + 1?"}], "answer": "2"}] * 2


def train(reward, folder, replies):
    """Two equal prompts get two replies each. The template opens the thinking."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHATML + "{% if add_generation_prompt %}<think>{% endif %}"
    ids = tokenizer(replies, padding=True, return_tensors="pt")["input_ids"]
    sizes = {"max_steps": 1, "per_device_train_batch_size": 2, "max_new_tokens": ids.shape[1]}
    trainer = OnlineDPOTrainer(
        tiny_policy(folder / "policy"),
        reward_funcs=reward,
        args=OnlineDPOConfig(folder, use_cpu=True, bf16=False, logging_steps=1, save_strategy="no", **sizes),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=tokenizer,
    )
    trainer.model.generate = lambda input_ids, **_: torch.cat([input_ids, ids], dim=1)
    trainer.train()
    return trainer


def test_the_reward_gets_the_trainers_facts(tmp_path):
    replies = ["</think>2<|im_end|>", "It is 2, I think", "</think>3<|im_end|>", "Hm</think>2<|im_end|>"]
    seen = Slow(lambda sample: 0)
    trainer = train(Sum([Verifier(), Length(100, buffer=100), seen]), tmp_path, replies)

    assert [sample.truncated for sample in seen.seen] == [False, True, False, False]
    first, second, third, fourth = (sample.group for sample in seen.seen)
    assert first == third != second == fourth
    # Two are right. The padding after an end token is not counted.
    expected = (2 - (10 + 16 + 10 + 12) / 100) / 4
    assert trainer.state.log_history[0]["objective/scores"] == pytest.approx(expected, abs=1e-3)


def test_it_cannot_mask(tmp_path):
    with pytest.raises(RewardError, match="use Tolerate with a fallback"):
        train(Tolerate(as_reward(lambda _: 1 / 0)), tmp_path, ["2<|im_end|>"] * 4)
