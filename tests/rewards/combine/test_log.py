import errno
import fcntl
import json
import os
import socket
import sys
import tracemalloc

import pytest
from PIL import Image

from rl_rewards import Log, Normalize, RewardError, Sample, Sum
from rl_rewards.core.tree import build
from rl_rewards.data.log import find_inputs, read_sample, read_score
from rl_rewards.data.samples import Columns, read_samples
from tests.support.commands import run
from tests.support.rewards import characters, number, samples
from tests.support.stalls import deep_call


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
    assert [item.samples[0] for item in read_samples(path, build(number), Columns())] == batch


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
    assert len(records(own)) == 1 and own in find_inputs([tmp_path / "run.jsonl"])


def test_a_path_that_cannot_be_written_is_reported_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RewardError, match="Log cannot write"):
        Log(number, tmp_path / "file" / "run.jsonl").start()


FULL_DISK = """
import resource, signal
from rl_rewards import *

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
log, (_, most) = Log(Format(), "run.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
log.score([Sample("p", "before")])
for room in (2000, 1_500_000):  # in the first record, and after whole ones
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, most))
    try:
        log.score([Sample("p", "refused" * 5000)] * 60)
    except RewardError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    log.score([Sample("p", "after")])
"""


def test_a_call_that_fills_the_disk_leaves_no_record_and_harms_no_other(tmp_path):
    done = run(sys.executable, "-c", FULL_DISK, cwd=tmp_path, check=True)
    assert done.stdout.count("Log cannot write") == 2
    assert [record["completion"] for record in records(tmp_path / "run.jsonl")] == [
        "before",
        "after",
        "after",
    ]


def test_a_broken_line_that_could_not_be_removed_is_kept_apart(tmp_path):
    path = tmp_path / "run.jsonl"
    with Log(number, path) as log:
        log.score(samples("1"))
        with path.open("a") as file:
            file.write('{"log_version": 1, "cut')
        log.score(samples("2"))
    assert [item.samples[0].completion for item in read_samples(path, build(number), Columns())] == ["1", "2"]


FORKS = """
import os, signal, threading
from rl_rewards import Format, Log, Sample

log, done = Log(Format(), "run.jsonl"), threading.Event()

def write():
    while not done.is_set():
        log.score([Sample("p", "parent" * 20_000)] * 4)

writer = threading.Thread(target=write)
writer.start()
for _ in range(40):
    if not (child := os.fork()):
        signal.alarm(30)
        log.score([Sample("p", "child")])
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        break
done.set()
writer.join()
"""


def test_a_child_forked_during_a_write_logs_for_itself(tmp_path):
    run(sys.executable, "-c", FORKS, cwd=tmp_path, check=True)
    written = [record["completion"] for path in tmp_path.iterdir() for record in records(path)]
    assert written.count("child") == 40 and set(written) == {"child", "parent" * 20_000}


def test_a_large_call_is_written_as_it_goes(tmp_path):
    batch = samples(*["1" + " " * 100_000] * 300)
    tracemalloc.start()
    Log(number, tmp_path / "run.jsonl").score(batch)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(records(tmp_path / "run.jsonl")) == 300 and peak < (tmp_path / "run.jsonl").stat().st_size / 4


def test_the_token_ids_can_be_left_out(tmp_path):
    batch = samples("1", info={"completion_ids": [7, 8], "task": "math"})
    Log(Log(number, tmp_path / "all.jsonl"), tmp_path / "lean.jsonl", completion_ids=False).score(batch)
    assert records(tmp_path / "all.jsonl")[0]["info"] == {"completion_ids": [7, 8], "task": "math"}
    assert records(tmp_path / "lean.jsonl")[0]["info"] == {"task": "math"}


@pytest.mark.parametrize("depth", [600, 20_000])
def test_a_call_nested_without_end_is_logged_and_read_back(tmp_path, depth):
    path = tmp_path / "run.jsonl"
    Log(characters, path).score(samples(deep_call(2), deep_call(depth), "mate"))
    read = [item.samples[0] for item in read_samples(path, build(characters), Columns())]
    assert [len(sample.tool_calls) for sample in read] == [1, 0, 0] and read[2].completion == "mate"
    assert read[1].text == Sample("p", deep_call(depth)).text
