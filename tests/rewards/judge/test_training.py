"""Real GRPO steps on the shipped configs with a local judge, on two ranks that each hold half a group."""

import json
import sys

import pytest
import yaml

from rl_rewards import Sample, load
from tests.support.checkpoints import language_model
from tests.support.commands import free_port, run
from tests.support.docs import ROOT
from tests.support.policy import tiny_policy

pytestmark = pytest.mark.slow

RUBRICS = [{"criterion": "Says yes.", "points": 3}, {"criterion": "Is rude.", "points": -1}]
JOB = f"""
import json, os, sys
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from rl_rewards import Log, load

rows = Dataset.from_list([{{"prompt": f"Question {{n}}", "rubrics": {RUBRICS}}} for n in range(4)])
config = GRPOConfig(
    "out", use_cpu=True, bf16=False, max_steps=2, per_device_train_batch_size=2, num_generations=4,
    max_completion_length=6, logging_steps=1, save_strategy="no", report_to="none", ddp_backend="gloo",
)
reward = Log(load("reward.json"), "log.jsonl")
trainer = GRPOTrainer(sys.argv[1], reward_funcs=reward, args=config, train_dataset=rows)
trainer.train()
if trainer.is_world_process_zero():
    with open("history.json", "w") as file:
        json.dump(trainer.state.log_history[:2], file)
reward.close()
trainer.accelerator.wait_for_everyone()
os._exit(0)  # the trainer keeps gloo's threads alive, and on a busy machine they can abort Python's exit
"""
CONFIGS = {"rubric": "rl_rewards/starters/rubric/reward.yaml", "pairwise": "configs/pairwise.yaml"}


@pytest.mark.parametrize("name", CONFIGS)
def test_rewards_equal_the_one_process_values(tmp_path, name):
    config = yaml.safe_load((ROOT / CONFIGS[name]).read_text())
    config["judge"] |= {
        "model": language_model(tmp_path / "judge", max_position_embeddings=4096),
        "min_label_probability": 0,
    }
    (tmp_path / "reward.json").write_text(json.dumps(config))
    (tmp_path / "job.py").write_text(JOB)
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    run(sys.executable, *launch.split(), "job.py", tiny_policy(tmp_path / "policy"), cwd=tmp_path, check=True)

    logs = [(tmp_path / file).read_bytes().splitlines() for file in ("log.jsonl", "log.rank1.jsonl")]
    records = [json.loads(line) for log in logs for line in log]
    samples = [
        Sample(r["prompt"], r["completion"], group=r["step"], info={"rubrics": RUBRICS}) for r in records
    ]
    with load(tmp_path / "reward.json") as reward:
        expected = [score.value for score in reward.score(samples)]
    assert [len(log) for log in logs] == [4, 4]
    assert [record["score"] for record in records] == pytest.approx(expected, abs=1e-5)
    for step in json.loads((tmp_path / "history.json").read_text()):
        assert step["grad_norm"] > 0
        assert step[f"rewards/{name}/usage/prompt_tokens"] > 0
