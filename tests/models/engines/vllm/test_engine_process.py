"""The vLLM engine's process: what it inherits, and how it fails and ends."""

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


def test_scores_each_distinct_input_once_in_bounded_requests(rig, monkeypatch, capfd):
    monkeypatch.setattr(engine, "_MAX_REQUEST_SEQUENCES", 2)
    assert values(rig.reward().score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)
    assert [entry["count"] for entry in rig.entries("score")] == [2, 1]
    assert capfd.readouterr().out == ""


def test_inherits_nothing_from_the_launcher(rig, monkeypatch):
    launcher = [
        *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "CROSS_RANK", "LOCAL_SIZE"),
        *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "ACCELERATE_USE_DEEPSPEED"),
        *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "VLLM_DP_RANK", "VLLM_PORT"),
    ]
    for name in (*launcher, "NCCL_P2P_DISABLE", "VLLM_BATCH_INVARIANT"):
        monkeypatch.setenv(name, "1")
    before = dict(os.environ)
    rig.reward().start()
    (load,) = rig.entries("load")
    assert load["pid"] != os.getpid()
    assert not load["environment"].keys() & launcher
    assert load["environment"].keys() >= {"NCCL_P2P_DISABLE", "VLLM_BATCH_INVARIANT"}
    assert dict(os.environ) == before


def test_on_the_cpu_it_gets_as_many_threads_as_this_process(rig, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 6)
    rig.reward(device="cpu").start()
    assert rig.entries("load")[0]["environment"]["OMP_NUM_THREADS"] == "6"


def test_passes_engine_arguments_through(rig):
    rig.reward(max_length=99, engine_args={"enforce_eager": False, "hf_overrides": {"x": 1}}).start()
    arguments = rig.entries("load")[0]["arguments"]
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
def test_refuses_bad_settings_before_starting(rig, settings, message):
    with pytest.raises(UsageError, match=message):
        rig.reward(**settings).start()
    assert rig.events() == []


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
def test_a_start_up_error_has_its_cause(rig, fault, cause):
    rig.order("load", fault)
    with pytest.raises(RewardError, match=cause):
        rig.reward().score(SAMPLES)
    wait_until(lambda: not rig.running())


@pytest.mark.parametrize("fault", ["crash", "raise", "hang", "spin"])
def test_restarts_after_a_fault_in_mid_call(rig, fault, monkeypatch, caplog):
    monkeypatch.setattr(process, "MAX_STALL_SECONDS", 2.0 if fault in ("hang", "spin") else 600)
    rig.order("score", fault)
    assert values(rig.reward().score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)
    assert "will be restarted" in caplog.text
    wait_until(lambda: not is_running(rig.entries("load")[0]["worker"]))


def test_slow_work_is_not_a_hang(rig, monkeypatch):
    monkeypatch.setattr(process, "MAX_STALL_SECONDS", 2.0)
    reward = rig.reward()
    reward.start()
    threading.Timer(2.5, rig.order("score", "labour").unlink).start()
    assert values(reward.score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)
    assert len(rig.entries("load")) == 1


@pytest.mark.parametrize("colocate", [False, True])
def test_restarts_after_a_kill_between_calls(rig, colocate):
    reward = rig.reward(colocate=colocate)
    reward.start()
    os.kill(rig.entries("load")[0]["pid"], signal.SIGKILL)
    assert values(reward.score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)


def test_a_second_crash_fails_the_samples_and_the_next_call_recovers(rig):
    reward = rig.reward()
    rig.order("score", "raise", times=2)
    for score in reward.score(SAMPLES):
        assert score.status == "failed"
        assert "the root cause" in score.reason
    assert values(reward.score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)


@pytest.mark.parametrize("colocate", [False, True])
def test_close_ends_a_call_and_every_process(rig, colocate):
    reward = rig.reward(colocate=colocate)
    order = rig.order("score", "block")
    with ThreadPoolExecutor() as pool:
        scores = pool.submit(reward.score, SAMPLES)
        wait_until(lambda: rig.entries("score"))
        reward.close()
    assert {score.status for score in scores.result()} == {"failed"}
    wait_until(lambda: not rig.running())
    order.unlink()
    assert values(reward.score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)


def test_outlives_the_thread_that_started_it(rig):
    reward = rig.reward()
    with ThreadPoolExecutor() as pool:
        pool.submit(reward.start)
    reward.score(SAMPLES)
    assert rig.events() == ["load", "score"]


# It has no main guard. Its forks stand for a daemon process, a killed trainer and one stopped by Ctrl-C.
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
score(interrupted)
"""


@pytest.mark.slow
def test_runs_from_a_daemon_and_an_unguarded_script_and_dies_with_its_parent(rig):
    (rig.folder / "train.py").write_text(SCRIPT)
    settings = [rig.settings(label, colocate=True) for label in ("daemon", "killed", "interrupted")]
    rig.order("score", "block", "killed")
    rig.order("score", "block", "interrupted")
    held, holding = os.pipe()
    with subprocess.Popen(
        [sys.executable, rig.folder / "train.py", json.dumps(settings), str(held)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        pass_fds=[held],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as script:
        try:
            assert float(script.stdout.readline()) == approx(rig.expected(SAMPLES)[0], abs=1e-5)
            wait_until(lambda: len(rig.entries("score")) == 3)
            os.kill(int(script.stdout.readline()), signal.SIGKILL)
            wait_until(lambda: len(rig.running()) == 2)
            script.send_signal(signal.SIGINT)
            wait_until(lambda: not rig.running())
            os.close(holding)
            assert script.wait(60) == -signal.SIGINT
        finally:
            script.kill()
            os.close(held)
