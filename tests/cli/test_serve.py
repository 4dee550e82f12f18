"""`rl-rewards serve` as a process."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support.docs import examples
from tests.support.server import chatml, rollouts, serve_command, unfinished_request

GATED = """
import time
from pathlib import Path

from rl_rewards import Reward
from rl_rewards.runtime.loop import in_thread


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


class Gated(Reward):
    def setup(self):
        wait_for("loaded")
        if Path("broken").exists():
            raise RuntimeError("no weights")

    def teardown(self):
        Path("closed").touch()

    async def evaluate(self, samples):
        Path("scoring").touch()
        await in_thread(wait_for, "scored")
        return [2.5] * len(samples)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "gated.py").write_text(GATED)
    (tmp_path / "gated.yaml").write_text("{type: python, path: 'gated:Gated'}")
    return tmp_path


def test_health_waits_for_the_load_and_sigterm_for_the_accepted_requests(folder):
    with serve_command(folder, "gated.yaml", ready=False) as server, ThreadPoolExecutor() as threads:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.request("/health") == (503, {"status": "loading"})
        (folder / "loaded").touch()
        server.wait_for("Ready")
        assert server.request("/health") == (200, {"status": "ready"})

        accepted = threads.submit(server.request, "/get_reward", rollouts(("q", "a")))
        while not (folder / "scoring").exists() and not accepted.done():
            time.sleep(0.01)
        server.process.terminate()
        server.wait_for("Stopping")
        (folder / "scored").touch()
        assert accepted.result()[1]["rewards"] == [2.5]
        assert server.process.wait(30) == 0
    assert (folder / "closed").exists()
    assert "Traceback" not in server.log


def test_the_garbage_collector_does_not_walk_what_was_loaded(tmp_path):
    (tmp_path / "heavy.py").write_text(
        "import gc\n"
        "LOADED = [[] for _ in range(100_000)]\n"
        "def objects_walked(sample): return len(gc.get_objects())\n"
    )
    (tmp_path / "heavy.yaml").write_text("{type: python, path: 'heavy:objects_walked'}")
    with serve_command(tmp_path, "heavy.yaml") as server:
        assert 0 < server.request("/get_reward", rollouts(("q", "a")))[1]["rewards"][0] < 50_000


def test_sigterm_does_not_wait_for_a_half_sent_body(tmp_path):
    with serve_command(tmp_path, "verifier") as server:
        port = int(server.url.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(unfinished_request(1000, 10))
            server.request("/health")
            server.process.terminate()
            assert b" 503 " in connection.recv(100)  # and not the 408 of a longer wait
            assert server.process.wait(30) == 0


def test_a_second_sigterm_hangs_up_on_requests_that_are_being_scored(folder):
    (folder / "loaded").touch()
    with serve_command(folder, "gated.yaml") as server, ThreadPoolExecutor() as threads:
        accepted = threads.submit(server.request, "/get_reward", rollouts(("q", "a")))
        while not (folder / "scoring").exists() and not accepted.done():
            time.sleep(0.01)
        server.process.terminate()
        server.wait_for("Stopping")
        server.process.terminate()
        assert isinstance(accepted.exception(), ConnectionError)
        assert server.process.wait(30) == 0
    assert (folder / "closed").exists()
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_sigterm_stays_ours_when_the_reward_connects_to_ray(tmp_path):
    (tmp_path / "pool.yaml").write_text("{type: ray_pool, replicas: 1, reward: verifier}")
    env = os.environ | {"MASTER_PORT": str(os.getpid())}  # a local Ray that no other job shares
    with serve_command(tmp_path, "pool.yaml", env=env) as server:
        assert server.request("/get_reward", rollouts(("q", "4", "4"), ("q", "5", "4")))[1]["rewards"] == [
            1,
            0,
        ]
        server.process.terminate()
        assert server.process.wait(120) == 0
    assert "SIGTERM received" not in server.log


def test_ctrl_c_stops_a_load_that_never_ends(folder):
    with serve_command(folder, "gated.yaml", ready=False) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


def test_a_reward_that_cannot_load_ends_the_server_with_its_cause(folder):
    (folder / "broken").touch()
    (folder / "loaded").touch()
    with serve_command(folder, "gated.yaml", ready=False) as server:
        assert server.process.wait(30) == 1
    assert "could not start: RuntimeError: no weights" in server.log
    assert "Ready" not in server.log


def test_a_port_in_use_is_a_usage_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [
            sys.executable,
            "-m",
            "rl_rewards",
            "serve",
            "verifier",
            f"--port={taken.getsockname()[1]}",
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "Change --host or --port" in result.stderr


def test_references_and_a_token_from_the_environment_which_reaches_no_log(tmp_path):
    rows = [{"query": [{"role": "user", "content": "2+2?"}], "label": "4"}]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    env = os.environ | {"RL_REWARDS_TOKEN": "s3cret"}
    with serve_command(tmp_path, "verifier", "--references", "data.json", env=env) as server:
        body = {"query": [chatml("2+2?", "It is 4."), chatml("2+2?", "It is 5.")]}
        assert server.request("/get_reward", body)[0] == 401
        assert server.request("/get_reward?token=s3cret", body)[1]["rewards"] == [1, 0]
        assert server.request("/get_reward?token=s3cret", {"query": [chatml("3+3?", "6")]})[0] == 400
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
            connection.sendall(b"POST /get_reward?token=s3cret with a space HTTP/1.1\r\n\r\n")
            assert b" 400 " in connection.recv(100)
    assert "unknown question: '3+3?'" in server.log
    assert "s3cret" not in server.log


def test_the_reference_column_is_chosen_by_its_flag(tmp_path):
    row = {"problem": "2+2?", "solution": "5", "answer": "6", "grading": {"gold": "4"}}
    (tmp_path / "data.jsonl").write_text(json.dumps(row))
    flags = ["--references", "data.jsonl", "--reference-column", "grading.gold"]
    with serve_command(tmp_path, "verifier", *flags) as server:
        body = {"query": [chatml("2+2?", answer) for answer in "456"]}
        assert server.request("/get_reward", body)[1]["rewards"] == [1, 0, 0]


def test_the_requests_in_the_docs_get_the_replies_shown(tmp_path):
    blocks = examples("reference/server.md")
    (tmp_path / "reward.yaml").write_text(next(block.code for block in blocks if block.language == "yaml"))
    calls = [(a, b) for a, b in pairwise(blocks) if a.code.startswith("curl")]
    assert calls
    with serve_command(tmp_path, "reward.yaml") as server:
        for call, shown in calls:
            command = call.code.replace("http://127.0.0.1:5000", server.url)
            reply = subprocess.run(
                ["bash", "-c", command], capture_output=True, check=True, timeout=60
            ).stdout
            assert json.loads(reply) == json.loads(shown.code)


def test_references_are_read_in_the_named_encoding(tmp_path):
    (tmp_path / "excel.csv").write_bytes("question,answer\n2 € + 2 €?,4\n".encode("cp1252"))
    with serve_command(tmp_path, "verifier", "--references", "excel.csv", "--encoding", "cp1252") as server:
        assert server.request("/get_reward", {"query": [chatml("2 € + 2 €?", "4")]})[1]["rewards"] == [1]
