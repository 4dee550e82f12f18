"""Real GRPO steps of ms-swift, on the TRL that it pins."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from swift.rewards import orms
from swift.rl_core.data import GRPOSample
from swift.rl_core.grpo_algorithm import compute_rewards_per_func
from swift.rlhf_trainers.utils import resolve_reward_funcs

from rl_rewards import Normalize, RewardError, Tolerate, load
from rl_rewards.trainers import swift_reward
from tests.support.commands import run
from tests.support.docs import ROOT
from tests.support.policy import byte_tokenizer, tiny_policy
from tests.support.rewards import number
from tests.support.rollouts import QUESTION, expected_rollouts, write_rollout_config

ON_A_CPU = """--use_cpu true --torch_dtype float32 --model_type llama --template chatml --use_hf true
    --check_model false --report_to none --max_steps 2 --num_generations 4 --per_device_train_batch_size 8
    --gradient_accumulation_steps 1 --max_completion_length 8 --logging_steps 1 --save_strategy no
    --log_completions true --tuner_type full --dataloader_num_workers 0"""
PLUGIN = """
import itertools
from swift.rewards import orms
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
from rl_rewards import *
from rl_rewards.trainers import swift_reward

values = itertools.cycle([-3, -2, float("nan"), -1])
parts = {"turn": Tolerate(as_reward(lambda sample: next(values))), "length": Length(100, buffer=100)}
orms["mine"] = swift_reward(Log(Sum(parts, weights={"length": 0}), "log.jsonl"))

class Again(MultiTurnScheduler):
    def check_finished(self, request, choice, turn):
        return turn >= 2

    def step(self, request, choice, turn):
        request.messages.append({"role": "user", "content": "Again."})
        return {"infer_request": request}

multi_turns["again"] = Again
"""


def train(folder, *flags):
    """Return the completions table of two steps of the recipe, on rows that are all alike."""
    row = {"messages": [{"role": "user", "content": "6 x 7?"}], "solution": "42"}
    (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 8)
    path = os.pathsep.join(map(str, [Path(sys.prefix, "trl-0.29.1"), ROOT]))
    env = {"PYTHONPATH": path, "DATA": "rows.jsonl", "MODEL": tiny_policy(folder / "policy"), "OUT": "out"}
    run(
        ROOT / "recipes/swift_grpo.sh",
        *ON_A_CPU.split(),
        *flags,
        cwd=folder,
        env=env,
        check=True,
        timeout=600,
    )
    (table,) = folder.glob("out/*/completions.jsonl")
    return [json.loads(line) for line in table.read_text().splitlines()][:2]


def test_the_recipe_takes_two_steps(tmp_path):
    steps = train(tmp_path)
    assert [step["verifier"] for step in steps] == [[0] * 8] * 2


def test_rollouts_of_two_turns_with_a_masked_sample(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    flags = "--external_plugins plugin.py --reward_funcs mine --multi_turn_scheduler again --max_turns 2"
    first, _ = train(tmp_path, *flags.split())
    assert first["sum"] == [-3, -2, -2, -1] * 2
    assert first["advantages"][1:3] == [0, 0]

    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert len(log) == 16 and len({row["group"] for row in log}) == 4
    for row in log:
        assert row["prompt"][-1] == {"role": "user", "content": "6 x 7?"}
        assert "evaluation" not in row
        assert [message["role"] for message in row["completion"]] == ["assistant", "user", "assistant"]
        assert row["truncated"] == (row["info"]["finish_reason"] == "length")
        assert row["parts"]["length"]["score"] == -len(row["info"]["completion_ids"]) / 100
    assert max(len(row["info"]["completion_ids"]) for row in log) == 16


def rewards(reward, monkeypatch, *rollouts, **options):
    """ms-swift's own computation, as its Megatron trainers call it."""
    monkeypatch.setitem(orms, "mine", swift_reward(reward, **options))
    functions, _ = resolve_reward_funcs(["mine"], args=SimpleNamespace())
    values = compute_rewards_per_func(list(rollouts), functions, None, "cpu", SimpleNamespace(global_step=3))
    return values[:, 0].tolist()


def rollout(reply, **fields):
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": reply}]
    return GRPOSample(
        messages, extra={"solution": "54"}, prompt_id="prompt_0", finish_reason="stop", **fields
    )


def test_one_text_with_other_pictures_is_another_group(monkeypatch):
    rollouts = [rollout(text, images=[image]) for text, image in zip("1359", "aabb", strict=True)]
    assert rewards(Normalize(number, scale=False), monkeypatch, *rollouts) == [-1, 1, -2, 2]


def test_a_skipped_sample_needs_a_value_and_a_failure_stops_the_run(monkeypatch):
    assert rewards(number, monkeypatch, rollout("skip"), skipped=-1) == [-1]
    for reward, text, problem in (
        (Tolerate(number), "skip", "cannot skip"),
        (number, "oops", "could not convert"),
    ):
        with pytest.raises(RewardError, match=problem):
            rewards(reward, monkeypatch, rollout(text))


def test_a_rollout_gets_the_one_score(monkeypatch, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    texts, expected = zip(*expected_rollouts("", 100, tmp_path), strict=True)
    reward = load(write_rollout_config(tmp_path / "reward.yaml", tmp_path))
    assert rewards(reward, monkeypatch, *map(rollout, texts)) == pytest.approx(list(expected))
