import json
import sys

import pandas
import pytest

from tests.support.commands import run
from tests.support.docs import ROOT
from tests.support.policy import tiny_policy


def gsm8k_row(n):
    return {"question": f"Twice {n}?", "answer": f"{n} + {n} = {2 * n}\n#### {2 * n}"}


def verl_row(n):
    columns = {
        "data_source": "sums",
        "reward_model": {"ground_truth": str(2 * n)},
        "extra_info": {"index": n},
    }
    return {"prompt": [{"role": "user", "content": f"Twice {n}?"}], **columns}


@pytest.mark.slow
@pytest.mark.parametrize(("row", "file"), [(gsm8k_row, "rows.jsonl"), (verl_row, "rows.parquet")])
def test_the_recipe_trains_on_a_data_set_and_a_config(tmp_path, row, file):
    rows = pandas.DataFrame(map(row, range(6)))
    rows.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    rows.to_parquet(tmp_path / "rows.parquet")
    flags = "--max_steps 1 --per_device_train_batch_size 8 --num_generations 2 --max_completion_length 4"
    command = [sys.executable, ROOT / "recipes/trl_grpo.py", "--model", tiny_policy(tmp_path / "policy")]
    command += [
        "--dataset",
        file,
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
    assert all(record["parts"]["correct"]["status"] == "ok" for record in records)
    assert (tmp_path / "runs/grpo/model.safetensors").exists()
