import json
import sys

import pytest

from rl_rewards import Log, RewardError, Sample, Sum
from tests.support.commands import run
from tests.support.rewards import characters, number, samples


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_record_holds_the_whole_sample_and_score(tmp_path):
    path = tmp_path / "new folder" / "run.jsonl"
    hostile = '"}\n{"score": 9}\u2028\ud800'
    Log(Sum({"n": characters}), path).score([Sample("p", hostile, "4", "g", {"step": 3, "task": "math"})])
    (record,) = records(path)
    assert record.pop("time") > 0
    assert record == {
        "log_version": 1,
        "rank": 0,
        "reward": "sum",
        "step": 3,
        "prompt": "p",
        "completion": hostile,
        "reference": "4",
        "group": "g",
        "info": {"step": 3, "task": "math"},
        "score": 17.0,
        "status": "ok",
        "reason": "n = 17",
        "parts": {"n": {"score": 17.0, "status": "ok", "reason": "", "parts": {}}},
    }


def test_the_failure_that_stops_a_trainer_is_logged(tmp_path):
    with pytest.raises(RewardError):
        Log(number, tmp_path)(prompts=["p"], completions=["boom"])
    assert records(tmp_path / "rewards.jsonl")[0]["status"] == "failed"


def test_a_restart_appends_after_a_line_cut_short(tmp_path):
    path = tmp_path / "run.jsonl"
    path.write_text('{"kept": 1}\n{"log_version": 1, "cut')
    Log(number, path).score(samples("5"))
    kept, cut, new = path.read_text().splitlines()
    assert (kept, cut, json.loads(new)["score"]) == ('{"kept": 1}', '{"log_version": 1, "cut', 5)


def test_each_process_has_a_file_of_its_own(tmp_path):
    script = "from rl_rewards import *; Log(Format(), 'run.jsonl').score([Sample('p', 'other')])"
    with Log(number, tmp_path / "run.jsonl") as reward:
        reward.score(samples("1"))
        run(sys.executable, "-c", script, cwd=tmp_path, check=True)
        run(sys.executable, "-c", script, cwd=tmp_path, check=True, env={"RANK": "3"})
    written = {path.name: [record["completion"] for record in records(path)] for path in tmp_path.iterdir()}
    assert written == {"run.jsonl": ["1"], "run.1.jsonl": ["other"], "run.rank3.jsonl": ["other"]}


def test_a_path_that_cannot_be_written_is_reported_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RewardError, match="Log cannot write"):
        Log(number, tmp_path / "file" / "run.jsonl").start()
