import errno
import fcntl
import json
import os
import socket
import sys

import pytest
from PIL import Image

from rl_rewards import Log, Normalize, RewardError, Sample, Sum
from rl_rewards.data.log import read_sample, read_score
from rl_rewards.data.log_files import find_logs
from rl_rewards.data.samples import Columns, read_samples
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


def test_prefill_and_the_raw_score_are_read_back(tmp_path):
    path = tmp_path / "run.jsonl"
    batch = [Sample("p", "1", prefill=""), Sample("p", "3", info={"prefill": 5}, prefill="<think>")]
    scores = Log(Normalize(characters), path).score(batch)
    assert [(record["prefill"], record["raw_score"]) for record in records(path)] == [("", 1), ("<think>", 1)]
    assert [read_sample(record) for record in records(path)] == batch
    assert [(s, s.raw_value) for s in map(read_score, records(path))] == [(s, 1) for s in scores]
    assert [item.samples[0] for item in read_samples(path, number, Columns())] == batch


def test_a_line_stays_small_with_pictures_and_an_environment(tmp_path):
    url = "data:image/png;base64," + "A" * 100_000
    prompt = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    info = {"image": Image.new("RGB", (640, 480)), "file": {"bytes": bytes(100_000)}, "environment": object()}
    info["itself"] = info
    Log(number, tmp_path / "run.jsonl").score([Sample(prompt, "1", info=info)])
    line = (tmp_path / "run.jsonl").read_text()
    assert len(line) < 700 and "picture 640x480" in line and " at 0x" not in line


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


def test_two_logs_share_a_file_which_is_locked_until_both_close(tmp_path):
    def log_from_another_process():
        script = "from rl_rewards import *; Log(Format(), 'run.jsonl').score([Sample('p', 'other')])"
        run(sys.executable, "-c", script, cwd=tmp_path, check=True)

    with Log(number, tmp_path / "run.jsonl") as second:
        with Log(number, tmp_path / "run.jsonl") as first:
            first.score(samples("1"))
            second.score(samples("2"))
        log_from_another_process()
        second.score(samples("3"))
    log_from_another_process()
    written = {path.name: [record["completion"] for record in records(path)] for path in tmp_path.iterdir()}
    assert written == {"run.jsonl": ["1", "2", "3", "other"], "run.1.jsonl": ["other"]}


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_with_no_locks_a_process_takes_a_name_of_its_own(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    Log(number, tmp_path / "run.jsonl").score(samples("1"))
    own = tmp_path / f"run.{socket.gethostname()}-{os.getpid()}.jsonl"
    assert len(records(own)) == 1 and own in find_logs([tmp_path / "run.jsonl"])


def test_a_path_that_cannot_be_written_is_reported_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RewardError, match="Log cannot write"):
        Log(number, tmp_path / "file" / "run.jsonl").start()
