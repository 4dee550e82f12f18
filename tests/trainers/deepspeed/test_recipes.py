"""The shipped launch scripts, with their real launchers and two CPU ranks that each hold half a group."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import classifier
from tests.support.commands import free_port, run
from tests.support.docs import ROOT
from tests.support.policy import tiny_policy

pytestmark = pytest.mark.slow

FLAGS = (
    "--max_steps 2 --per_device_train_batch_size 2 --num_generations 4 --max_completion_length 6 "
    "--optim adamw_torch --held_out 1 --held_out_tries 1 --save_strategy steps --output_dir out"
)


def train(tmp_path, launcher, stage):
    """Trains with reward.json, and returns the records of both ranks' logs."""
    variables = {
        "ZERO": str(stage),
        "GPUS": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "cpu_shim"), str(ROOT)]),
    }
    script = ROOT / f"recipes/{launcher}_grpo.sh"
    arguments = ["--model", tiny_policy(tmp_path / "policy"), "--reward", "reward.json", *FLAGS.split()]
    run(script, *arguments, cwd=tmp_path, env=variables, check=True)
    logs = [(tmp_path / "out" / name).read_text() for name in ("rewards.jsonl", "rewards.rank1.jsonl")]
    return [json.loads(line) for log in logs for line in log.splitlines()]


@pytest.mark.parametrize(("launcher", "stage"), [("deepspeed", 2), ("deepspeed", 3), ("accelerate", 3)])
def test_rewards_equal_the_one_process_values(tmp_path, launcher, stage):
    model = classifier(tmp_path / "reward model")
    reward = {"type": "normalize", "reward": {"type": "model", "model": str(model.path), "colocate": True}}
    (tmp_path / "reward.json").write_text(json.dumps(reward))
    records = train(tmp_path, launcher, stage)

    # DeepSpeed itself saves a shard for each rank, and only ZeRO-3 shards the model's own state.
    assert len(list(tmp_path.glob("out/checkpoint-2/global_step2/*_optim_states.pt"))) == 2
    assert len(list(tmp_path.glob("out/checkpoint-2/global_step2/*_model_states.pt"))) == stage - 1
    for step in (0, 1):
        group = [record for record in records if record["step"] == step]
        assert [record["rank"] for record in group] == [0, 0, 1, 1]
        raw = np.array(
            [model.expected(r["prompt"][0]["content"], r["completion"][0]["content"]) for r in group]
        )
        assert [record["parts"]["raw"]["score"] for record in group] == pytest.approx(raw, abs=1e-4)
        assert [record["score"] for record in group] == pytest.approx(
            (raw - raw.mean()) / raw.std(ddof=1), abs=1e-2
        )


SHORTEST = """
import json
from rl_rewards import Reward

class Shortest(Reward):
    scope = "group"

    async def evaluate(self, samples):
        with open("groups.jsonl", "a") as file:
            print(json.dumps([s.completion for s in samples]), file=file)
        least = min(len(ascii(sample.text)) for sample in samples)
        return [least - len(ascii(sample.text)) for sample in samples]
"""


def test_a_users_group_reward_gets_each_split_group_once(tmp_path):
    (tmp_path / "mine.py").write_text(SHORTEST)
    (tmp_path / "reward.json").write_text(json.dumps({"type": "python", "path": "mine.py:Shortest"}))
    records = train(tmp_path, "deepspeed", 2)
    seen = [json.loads(line) for line in (tmp_path / "groups.jsonl").read_text().splitlines()]
    for step in (0, 1):
        group = [record for record in records if record["step"] == step]
        assert [record["rank"] for record in group] == [0, 0, 1, 1]
        assert seen.count([record["completion"] for record in group]) == 1
        lengths = [len(ascii(record["completion"][0]["content"])) for record in group]
        assert [record["score"] for record in group] == [min(lengths) - length for length in lengths]
