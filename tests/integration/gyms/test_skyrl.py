"""The manual's environment for SkyRL, made and stepped by its real gym."""

import pytest
import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv

from rl_rewards import RewardError, load
from tests.support.docs import examples
from tests.support.policy import byte_tokenizer
from tests.support.rewards import number
from tests.support.rollouts import QUESTION, expected_rollouts, write_rollout_config


def test_a_rollout_gets_the_one_score_and_a_failure_raises(tmp_path):
    page = {}
    for example in examples("trainers/others.md"):
        exec(example.code, page)
    skyrl_gym.register("rewarded", type("Environment", (page["Rewarded"], BaseTextEnv), {}))

    def score(text):
        environment = skyrl_gym.make(
            "rewarded", env_config={}, extras={"reward_spec": {"ground_truth": "54"}}
        )
        environment.init([{"role": "user", "content": QUESTION}])
        return environment.step(text)["reward"]

    byte_tokenizer().save_pretrained(tmp_path)
    texts, expected = zip(*expected_rollouts("", 40, tmp_path), strict=True)
    with load(write_rollout_config(tmp_path / "reward.yaml", tmp_path)) as page["reward"]:
        assert list(map(score, texts)) == pytest.approx(list(expected))

    page["reward"] = number
    with pytest.raises(RewardError, match="could not convert"):
        score("oops")
