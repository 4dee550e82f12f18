import asyncio
import runpy

import pytest

from rl_rewards import Length, Normalize, RewardError, Sum, Tolerate, Verifier
from rl_rewards.trainers import slime_reward
from tests.support.docs import ROOT
from tests.support.rewards import Slow, number
from tests.support.server import chatml
from tests.support.slime import Arguments, SlimeSample, Status


def call(reward, rollouts, **arguments):
    return asyncio.run(slime_reward(reward)(Arguments(**arguments), rollouts))


def group(*responses):
    return [SlimeSample(f"Ticket {n}", text, group_index=3) for n, text in enumerate(responses)]


def test_the_recipe_scores_one_sample_and_knows_its_status():
    custom_rm = runpy.run_path(ROOT / "recipes/slime_reward.py")["custom_rm"]
    whole = SlimeSample(chatml("q"), "He has 18<|im_end|>", "18")
    cut = SlimeSample(chatml("q"), "He has 18", "18", Status.TRUNCATED)
    assert [asyncio.run(custom_rm(Arguments(), rollout)) for rollout in (whole, cut)] == [1, 0]


@pytest.mark.parametrize("prompt", [chatml("q"), [{"role": "user", "content": "q"}]])
def test_what_the_reward_sees(prompt):
    seen = Slow(lambda sample: 0)
    tokens = {"tokens": list(range(9)), "response_length": 5, "loss_mask": [1, 0, 0, 1, 1]}
    rollout = SlimeSample(prompt, "a<|im_end|>", "1", metadata={"answer": "2"}, **tokens)
    rewards = call(Sum([seen, Length(10, buffer=10)]), rollout, reward_key="total")
    assert (rewards["total"], rewards["length"]) == (-0.3, -0.3)
    (sample,) = seen.seen
    assert (sample.question, sample.completion, sample.reference) == ("q", "a", "1")
    assert sample.info["completion_ids"] == [4, 5, 6, 7, 8]


def test_groups_need_group_rm():
    assert call(Normalize(number, scale=False), group("1", "3"), group_rm=True) == [-1, 1]
    with pytest.raises(RewardError, match="pass --group-rm"):
        call(Normalize(number), group("1")[0])


def test_a_masked_sample_gets_its_groups_mean_and_is_removed():
    rollouts = group("-3", "oops", "-1")
    assert call(Tolerate(number), rollouts, group_rm=True) == [-3, -2, -1]
    assert [rollout.remove_sample for rollout in rollouts] == [False, True, False]
    with pytest.raises(RewardError, match="cannot mask"):
        call(Tolerate(number), rollouts[1])


def test_a_failure_or_a_missing_label_stops_the_run():
    with pytest.raises(RewardError, match="could not convert"):
        call(number, group("1", "oops"), group_rm=True)
    with pytest.raises(RewardError, match="needs a reference"):
        call(Verifier(), group("1"))
