"""Ranks can share a tensor-parallel engine. The scenarios are in colocate_ranks_job.py."""

import json
import os
import subprocess
import sys

import pytest
from pytest import approx

from rl_rewards.errors import UsageError
from rl_rewards.models.colocate import RankState, tensor_parallel_group
from rl_rewards.models.engines.devices import Gpu
from tests.models import colocate_ranks_job
from tests.models.colocate_ranks_job import WORLD, samples_of
from tests.support.colocation import FAKE_PACKAGES, FakeVllm


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, tiny_classifier):
    """Run the job once. Return a function from a scenario to its log, results and expected scores."""
    folder = tmp_path_factory.mktemp("ranks")
    variables = {
        "PYTHONPATH": os.pathsep.join([str(FAKE_PACKAGES), *sys.path]),
        "HF_ASSETS_CACHE": str(folder / "assets"),
        "OMP_NUM_THREADS": "1",
        "RL_REWARDS_RANK_TIMEOUT": "120",
    }
    command = [sys.executable, colocate_ranks_job.__file__, folder, tiny_classifier.path]
    subprocess.run(command, env=os.environ | variables, check=True)

    def read(scenario):
        fake_vllm = FakeVllm(folder / scenario, tiny_classifier.path)
        results = [json.loads((fake_vllm.folder / f"{rank}.json").read_text()) for rank in range(WORLD)]
        return (
            fake_vllm,
            results,
            [approx(fake_vllm.expected(samples_of(rank)), abs=1e-4) for rank in range(WORLD)],
        )

    return read


@pytest.mark.slow
class TestFourRanks:
    def test_each_group_runs_one_engine_on_its_own_gpus(self, outcome):
        fake_vllm, results, expected = outcome("gated")
        assert results == [[-9], expected[1], expected[2], [-9]]
        gpus = {
            load["label"]: load["environment"]["CUDA_VISIBLE_DEVICES"] for load in fake_vllm.entries("load")
        }
        assert gpus == {"a0": "7,6", "a2": "5,4"}

    def test_all_arrive_before_it_wakes_and_none_leaves_before_it_sleeps(self, outcome):
        fake_vllm, _, _ = outcome("gated")
        arrived, awake = 0, set()
        for entry in fake_vllm.entries():
            if entry["event"] == "arrive":
                arrived += 1
            elif entry["event"] in ("load", "wake"):
                assert arrived == (WORLD if entry["event"] == "load" else 2 * WORLD)
                awake.add(entry["label"])
            elif entry["event"] == "sleep":
                awake.remove(entry["label"])
            elif entry["event"] == "leave":
                assert not awake
        assert len(fake_vllm.entries("wake")) == 2

    def test_a_group_with_no_samples_does_not_wake(self, outcome):
        fake_vllm, results, expected = outcome("idle_group")
        assert results == [[1], [1, 1], expected[2], expected[3]]
        assert [(entry["label"], entry["count"]) for entry in fake_vllm.entries("score")] == [("a2", 7)]

    def test_rewards_have_each_gpu_to_themselves_in_the_same_order(self, outcome):
        fake_vllm, results, expected = outcome("mixed")
        assert [[value / 3 for value in result] for result in results] == expected
        gpus = {
            load["label"]: load["environment"]["CUDA_VISIBLE_DEVICES"] for load in fake_vllm.entries("load")
        }
        for gpu in "4567":
            here = [e for e in fake_vllm.entries() if gpu in gpus.get(e.get("label"), "")]
            assert [entry["label"][0] for entry in here if entry["event"] == "score"] == ["a", "b", "c"]
            awake = set()
            for entry in here:
                if entry["event"] == "sleep":
                    awake.remove(entry["label"])
                else:
                    awake.add(entry["label"])
                assert len(awake) <= 1

    def test_an_engine_that_keeps_crashing_fails_only_its_own_group_and_call(self, outcome):
        _, results, expected = outcome("crashed")
        assert [first for first, _ in results] == [[-9], [-9, -9], expected[2], expected[3]]
        assert [second for _, second in results] == expected

    def test_a_full_gpu_on_one_rank_stops_all_with_its_cause(self, outcome):
        fake_vllm, results, _ = outcome("crowded")
        assert all("on GPU 4, which has 0.0 GiB free" in result for result in results)
        assert fake_vllm.events().count("sleep") == fake_vllm.events().count(
            "wake"
        ) + fake_vllm.events().count("load")

    def test_a_local_call_is_refused(self, outcome):
        _, results, _ = outcome("alone")
        assert all("on every rank" in result for result in results)


def rank_states(machines, names="01234567"):
    return [RankState(rank, machine, Gpu(names[rank], 1, 1), None) for rank, machine in enumerate(machines)]


def test_a_group_stays_on_one_machine():
    groups = [
        [member.rank for member in tensor_parallel_group(rank, rank_states("xyxyxyxy"), 2)]
        for rank in (0, 3, 6)
    ]
    assert groups == [[0, 2], [1, 3], [4, 6]]


def test_refuses_groups_that_cannot_be_formed():
    with pytest.raises(UsageError, match="must divide the 3 ranks on x"):
        tensor_parallel_group(0, rank_states("xxxy"), 2)
    with pytest.raises(UsageError, match="they call theirs 0, 0"):
        tensor_parallel_group(0, rank_states("xx", names="00"), 2)
