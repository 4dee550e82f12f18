"""The OpenRLHF recipes start the server, wait for it and clean up."""

import signal

import pytest

from tests.support.openrlhf import launch, listens, post
from tests.support.server import rollouts, serve_command


@pytest.mark.parametrize(
    ("version", "flag", "status"),
    [("0.10.2", "--reward.remote_url", 0), ("0.10.1.post2", "--remote_rm_url", 3)],
)
def test_the_trainer_gets_a_ready_server_which_stops_with_it(tmp_path, version, flag, status):
    with launch(
        "openrlhf_grpo.sh", tmp_path, "--own", "a b", version=version, RL_REWARDS_TOKEN="s3cret"
    ) as run:
        assert (run.flags[0], run.flags[-2:]) == (flag, ["--own", "a b"])
        assert post(run.flags[1], rollouts(("q", "4", "4"), ("q", "5", "4")))["rewards"] == [1, 0]
        assert run.finish(status) == status
        assert not listens(run.port)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_trainer_and_the_server(tmp_path, number):
    with launch("openrlhf_ppo.sh", tmp_path) as run:
        assert run.flags
        run.process.send_signal(number)
        assert run.process.wait(60) == 128 + number
        assert not listens(run.port)


@pytest.mark.parametrize(
    ("variables", "problem"),
    [({"REWARD": "absent.yaml"}, "no config file"), ({"NODES": 2}, "set REWARD_HOST")],
)
def test_training_does_not_start_without_a_server(tmp_path, capfd, variables, problem):
    with launch("openrlhf_grpo.sh", tmp_path, **variables) as run:
        assert run.process.wait(60) == 2
    assert problem in capfd.readouterr().err
    assert not (tmp_path / "flags").exists()


def test_another_runs_server_is_not_taken_for_ours(tmp_path, capfd):
    with serve_command(tmp_path, "verifier") as other:
        with launch("openrlhf_grpo.sh", tmp_path, REWARD_PORT=other.url.rpartition(":")[2]) as run:
            assert run.process.wait(60) == 2
        assert other.request("/health")[0] == 200
    assert "another server already answers" in capfd.readouterr().err
