"""Tests what the vLLM engine's process inherits, and how it fails and ends."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

from rl_rewards import RewardError, RewardModel
from rl_rewards.errors import UsageError
from rl_rewards.models.engines.vllm import engine, process
from tests.support import checkpoints
from tests.support.colocation import SAMPLES, is_running, values, wait_until


def test_scores_each_distinct_input_once_in_bounded_requests(fake_vllm, monkeypatch, capfd):
    monkeypatch.setattr(engine, "_MAX_REQUEST_SEQUENCES", 2)
    assert values(fake_vllm.reward().score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)
    assert [entry["count"] for entry in fake_vllm.entries("score")] == [2, 1]
    assert capfd.readouterr().out == ""


def test_inherits_nothing_from_the_launcher(fake_vllm, monkeypatch):
    launcher = [
        *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "CROSS_RANK", "LOCAL_SIZE"),
        *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "ACCELERATE_USE_DEEPSPEED"),
        *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "VLLM_DP_RANK", "VLLM_PORT"),
    ]
    for name in (*launcher, "NCCL_P2P_DISABLE", "VLLM_BATCH_INVARIANT"):
        monkeypatch.setenv(name, "1")
    before = dict(os.environ)
    fake_vllm.reward().start()
    (load,) = fake_vllm.entries("load")
    assert load["pid"] != os.getpid()
    assert not load["environment"].keys() & launcher
    assert load["environment"].keys() >= {"NCCL_P2P_DISABLE", "VLLM_BATCH_INVARIANT"}
    assert dict(os.environ) == before


def test_on_the_cpu_it_gets_as_many_threads_as_this_process(fake_vllm, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 6)
    fake_vllm.reward(device="cpu").start()
    assert fake_vllm.entries("load")[0]["environment"]["OMP_NUM_THREADS"] == "6"


def test_passes_engine_arguments_through(fake_vllm):
    fake_vllm.reward(max_length=99, engine_args={"enforce_eager": False, "hf_overrides": {"x": 1}}).start()
    arguments = fake_vllm.entries("load")[0]["arguments"]
    assert arguments["enforce_eager"] is False
    assert arguments["hf_overrides"] == {"head_dtype": "float32", "x": 1}
    assert arguments["max_model_len"] == 99


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine_args": {"max_model_len": 5}}, "Set max_length instead"),
        ({"engine_args": {"pooler_config": {}}}, "would change the scores"),
        ({"engine_args": {"gpu_memory_utilization": 30}}, "at most 1, not 30"),
        ({"tensor_parallel_size": 3}, "must divide the 4 attention heads"),
    ],
)
def test_refuses_bad_settings_before_starting(fake_vllm, settings, message):
    with pytest.raises(UsageError, match=message):
        fake_vllm.reward(**settings).start()
    assert fake_vllm.events() == []


def test_points_an_encoder_to_the_other_engine(tmp_path):
    with pytest.raises(UsageError, match='engine="transformers"'):
        RewardModel(**checkpoints.encoder(tmp_path).settings, engine="vllm").start()


def test_names_the_extra_when_vllm_is_missing(tiny_classifier, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(UsageError, match=r"rl-rewards\[vllm\]"):
        RewardModel(tiny_classifier.path, engine="vllm").start()


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "OutOfMemoryError: the root cause"), ("crash", "Killed")]
)
def test_a_start_up_error_has_its_cause(fake_vllm, fault, cause):
    fake_vllm.inject_fault("load", fault)
    with pytest.raises(RewardError, match=cause):
        fake_vllm.reward().score(SAMPLES)
    wait_until(lambda: not fake_vllm.running())


@pytest.mark.parametrize("fault", ["crash", "raise", "hang", "spin"])
def test_restarts_after_a_fault_in_mid_call(fake_vllm, fault, monkeypatch, caplog):
    monkeypatch.setattr(process, "MAX_STALL_SECONDS", 2.0 if fault in ("hang", "spin") else 600)
    fake_vllm.inject_fault("score", fault)
    assert values(fake_vllm.reward().score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)
    assert "will be restarted" in caplog.text
    wait_until(lambda: not is_running(fake_vllm.entries("load")[0]["worker"]))


def test_slow_work_is_not_a_hang(fake_vllm, monkeypatch):
    monkeypatch.setattr(process, "MAX_STALL_SECONDS", 2.0)
    reward = fake_vllm.reward()
    reward.start()
    threading.Timer(2.5, fake_vllm.inject_fault("score", "slow").unlink).start()
    assert values(reward.score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)
    assert len(fake_vllm.entries("load")) == 1


@pytest.mark.parametrize("colocate", [False, True])
def test_restarts_after_a_kill_between_calls(fake_vllm, colocate):
    reward = fake_vllm.reward(colocate=colocate)
    reward.start()
    os.kill(fake_vllm.entries("load")[0]["pid"], signal.SIGKILL)
    assert values(reward.score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)


def test_a_second_crash_fails_the_samples_and_the_next_call_recovers(fake_vllm):
    reward = fake_vllm.reward()
    fake_vllm.inject_fault("score", "raise", times=2)
    for score in reward.score(SAMPLES):
        assert score.status == "failed"
        assert "the root cause" in score.reason
    assert values(reward.score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)


@pytest.mark.parametrize("colocate", [False, True])
def test_close_ends_a_call_and_every_process(fake_vllm, colocate):
    reward = fake_vllm.reward(colocate=colocate)
    fault_file = fake_vllm.inject_fault("score", "block")
    with ThreadPoolExecutor() as pool:
        scores = pool.submit(reward.score, SAMPLES)
        wait_until(lambda: fake_vllm.entries("score"))
        reward.close()
    assert {score.status for score in scores.result()} == {"failed"}
    wait_until(lambda: not fake_vllm.running())
    fault_file.unlink()
    assert values(reward.score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)


def test_outlives_the_thread_that_started_it(fake_vllm):
    reward = fake_vllm.reward()
    with ThreadPoolExecutor() as pool:
        pool.submit(reward.start)
    reward.score(SAMPLES)
    assert fake_vllm.events() == ["load", "score"]


# The script has no main guard. It scores in a daemon process, in a child that is killed, and in its own
# process, which is stopped by Ctrl-C.
SCRIPT = """
import json, multiprocessing, os, sys, time
from rl_rewards import RewardModel, Sample
import rl_rewards.models.engines.vllm.engine, transformers.models.llama.modeling_llama

def score(settings):
    print(RewardModel(**settings).score([Sample("What is 1+1?", "2")])[0].value, flush=True)

def with_a_data_loader(settings):
    reward = RewardModel(**settings)
    reward.start()
    if not os.fork():
        sys.stdin = open(int(sys.argv[2]))
        sys.stdin.read()
        os._exit(0)
    reward.score([Sample("a", "b")])

daemon, killed, interrupted = json.loads(sys.argv[1])
fork = multiprocessing.get_context("fork")
child = fork.Process(target=score, args=[daemon], daemon=True)
child.start()
child.join()
child = fork.Process(target=with_a_data_loader, args=[killed])
child.start()
print(child.pid, flush=True)
try:
    score(interrupted)
except KeyboardInterrupt:
    sys.exit(130)  # Python's own status for this is lost if an exit handler imports a module, as torch's may.
"""


@pytest.mark.slow
def test_runs_from_a_daemon_and_an_unguarded_script_and_dies_with_its_parent(fake_vllm):
    (fake_vllm.folder / "train.py").write_text(SCRIPT)
    settings = [fake_vllm.settings(label, colocate=True) for label in ("daemon", "killed", "interrupted")]
    fake_vllm.inject_fault("score", "block", "killed")
    fake_vllm.inject_fault("score", "block", "interrupted")
    read_end, write_end = os.pipe()
    with subprocess.Popen(
        [sys.executable, fake_vllm.folder / "train.py", json.dumps(settings), str(read_end)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        pass_fds=[read_end],
    ) as script:
        try:
            assert float(script.stdout.readline()) == approx(fake_vllm.expected(SAMPLES)[0], abs=1e-5)
            wait_until(lambda: len(fake_vllm.entries("score")) == 3)
            os.kill(int(script.stdout.readline()), signal.SIGKILL)
            wait_until(lambda: len(fake_vllm.running()) == 2)
            script.send_signal(signal.SIGINT)
            wait_until(lambda: not fake_vllm.running())
            os.close(write_end)
            assert script.wait(60) == 130
        finally:
            script.kill()
            os.close(read_end)
