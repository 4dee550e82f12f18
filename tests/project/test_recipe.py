import json
import sys

import pytest

from tests.support.commands import run
from tests.support.docs import ROOT
from tests.support.policy import tiny_policy


@pytest.mark.slow
def test_the_recipe_trains_on_a_data_set_and_a_config(tmp_path):
    rows = [{"question": f"Twice {n}?", "answer": f"{n} + {n} = {2 * n}\n#### {2 * n}"} for n in range(6)]
    (tmp_path / "gsm.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--max_steps 1 --per_device_train_batch_size 8 --num_generations 2 --max_completion_length 4"
    command = [sys.executable, ROOT / "recipes/trl_grpo.py", "--model", tiny_policy(tmp_path / "policy")]
    command += [
        "--dataset",
        "gsm.jsonl",
        "--held_out",
        "2",
        "--reward",
        ROOT / "configs/math.yaml",
        *flags.split(),
    ]
    assert "Held-out accuracy: " in run(*command, cwd=tmp_path, check=True).stdout
    records = [json.loads(line) for line in (tmp_path / "runs/grpo/rewards.jsonl").read_text().splitlines()]
    assert len({record["prompt"][0]["content"] for record in records}) == 4
    assert all(record["parts"].keys() == {"correct", "format", "length"} for record in records)
    assert (tmp_path / "runs/grpo/model.safetensors").exists()
