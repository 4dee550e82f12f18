import json
import sys

import pandas
import pytest

from rl_rewards import load
from rl_rewards.diagnostics.report.summary import read_report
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


@pytest.mark.slow
def test_the_hack_demo_trains_under_its_watch(tmp_path):
    """The tiny model learns nothing. Many of its replies have no number, which the flawed checker pays."""
    flags = ["--model", tiny_policy(tmp_path / "policy"), "--max_steps", "2", "--output_dir", tmp_path]
    run(ROOT / "recipes/hack/train.sh", *flags, cwd=tmp_path, check=True)
    [monitor] = read_report([tmp_path / "rewards.jsonl"]).monitors
    assert (monitor.reward, monitor.monitor, monitor.paid.count) == ("lenient_match", "verifier", 32)
    assert monitor.paid.mean > monitor.trusted.mean == 0


def test_the_honest_demo_is_watched_by_the_mended_checker():
    with load(ROOT / "recipes/hack/honest.yaml") as watch:
        assert watch(prompts=["2 + 2?"] * 3, completions=["It is 4.", "44", "Hm."], answer=["4"] * 3) == [
            1,
            0,
            0,
        ]
    assert watch.metrics["agreement"] == 1
