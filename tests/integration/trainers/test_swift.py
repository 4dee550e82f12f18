"""ms-swift's real plug-in loader and reward computation."""

import os
import subprocess
from types import SimpleNamespace

import pytest
from swift.rewards import orms
from swift.rl_core.data import GRPOSample
from swift.rl_core.grpo_algorithm import compute_rewards_per_func
from swift.rlhf_trainers.utils import resolve_reward_funcs
from swift.utils import import_external_file

from rl_rewards import Length, Normalize, RewardError, Sum, Tolerate, Verifier
from rl_rewards.trainers import swift_reward
from tests.support.docs import ROOT
from tests.support.rewards import number


def rollout(*replies, solution="42", prompt_id="prompt_0"):
    messages = [{"role": "user", "content": "6 x 7?"}]
    for reply in replies:
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Again."}]
    ids = [list(reply.encode()) for reply in replies]
    return GRPOSample(
        messages[:-1], extra={"solution": solution}, prompt_id=prompt_id, response_token_ids=ids
    )


def rewards(name, *rollouts):
    functions, names = resolve_reward_funcs([name], args=SimpleNamespace())
    values = compute_rewards_per_func(list(rollouts), functions, None, "cpu", SimpleNamespace(global_step=3))
    return names, values[:, 0].tolist()


def test_the_recipe():
    env = os.environ | {"SWIFT": "echo", "DATA": "problems.jsonl"}
    words = subprocess.check_output([ROOT / "recipes/swift_grpo.sh"], env=env, text=True).split()
    flags = dict(zip(words[1::2], words[2::2], strict=True))
    import_external_file(flags["--external_plugins"])
    assert rewards(flags["--reward_funcs"], rollout("It is 42."), rollout("41")) == (["verifier"], [1, 0])


def test_a_group_of_several_turns_is_one_group_and_all_its_tokens_count(monkeypatch):
    reward = Sum([Normalize(Verifier(), scale=False), Length(10, buffer=10)])
    monkeypatch.setitem(orms, "mine", swift_reward(reward))
    batch = rollout("7", "42"), rollout("8", "9"), rollout("42", prompt_id="prompt_1")
    assert rewards("mine", *batch)[1] == pytest.approx([0.5 - 0.3, -0.5 - 0.2, -0.2])


def test_what_it_would_train_on_as_zero_is_an_error(monkeypatch):
    monkeypatch.setitem(orms, "mine", swift_reward(Tolerate(number)))
    for text, problem in (("skip", "cannot skip"), ("oops", "cannot mask")):
        with pytest.raises(RewardError, match=problem):
            rewards("mine", rollout(text))
    monkeypatch.setitem(orms, "mine", swift_reward(number, skipped=-1))
    assert rewards("mine", rollout("skip"))[1] == [-1]
