"""A real Ray cluster of two nodes on loopback, and a local Ray that several processes share."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from rl_rewards import (
    Normalize,
    RayPool,
    RewardError,
    RewardModel,
    Sample,
    Sum,
    Tolerate,
    Verifier,
    as_reward,
)
from rl_rewards.rewards.ray_pool.replicas import fingerprint
from tests.support.commands import COMMAND, environment, run
from tests.support.rewards import Best, Traced, number, samples, values, wait_until

pytestmark = pytest.mark.slow

BATCH = [Sample(f"question {n % 16}", str(n)) for n in range(64)]


def marked(folder, mark):
    return {int(path.name.partition("-")[2]) for path in folder.glob(f"{mark}-*")}


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("reward", "message"),
    [(Normalize(number), "whole groups"), (RewardModel("m", colocate=True), "colocate")],
)
def test_rewards_that_need_the_trainers_ranks_are_refused(reward, message):
    with pytest.raises(RewardError, match=message):
        RayPool(reward, 2)


def test_only_equal_rewards_share_a_name():
    def constant(value):
        return Tolerate(as_reward(lambda _: value))

    assert fingerprint(constant(1)) == fingerprint(constant(1)) != fingerprint(constant(2))


RANK = """
import json, pathlib, sys, time
from rl_rewards import RayPool, Sample, as_reward
from tests.support.rewards import Traced, wait_until

pool = RayPool(Traced("."), replicas=2)
pool.start()
pathlib.Path(f"ready-{sys.argv[1]}").touch()
wait_until(pathlib.Path(f"go-{sys.argv[1]}").exists, 300)
print(json.dumps(pool(prompts=["p", "q"], completions=["1", "2"])))
"""


def test_ranks_share_one_local_ray_that_outlives_whoever_started_it(tmp_path):
    def launch(rank):
        variables = environment(MASTER_PORT=str(os.getpid()), RANK=str(rank))
        command = [sys.executable, "-c", RANK, str(rank)]
        return subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE)

    ranks = [launch(0)]
    try:
        wait_until(lambda: marked(tmp_path, "ready"), 200)
        ray_processes = [child.pid for child in psutil.Process(ranks[0].pid).children(recursive=True)]
        ranks += [launch(1), launch(2)]
        wait_until(lambda: len(marked(tmp_path, "ready")) == 3, 200)
        for index, rank in enumerate(ranks):
            (tmp_path / f"go-{index}").touch()
            assert json.loads(rank.communicate(timeout=100)[0].splitlines()[-1]) == [1, 2]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(marked(tmp_path, "started")) == 2
    wait_until(lambda: all(map(ended, ray_processes)))


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    node = {
        "num_cpus": 1,
        "num_gpus": 1,
        "object_store_memory": 100 * 2**20,
        "node_ip_address": "127.0.0.1",
    }
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    yield cluster
    cluster.shutdown()


def test_order_is_kept_prompts_stay_whole_and_the_load_is_shared(cluster, tmp_path):
    with RayPool(Traced(tmp_path, seconds=0.03), replicas=2, gpus=0.5, address=cluster.address) as pool:
        scores = pool.score(BATCH)
        one_by_one = [pool.score([sample])[0].reason for sample in BATCH[:32]]
    assert [score.value for score in scores] == list(range(64))
    assert len({(sample.prompt, score.reason) for sample, score in zip(BATCH, scores, strict=True)}) == 16
    assert {int(score.reason) for score in scores} == marked(tmp_path, "started")
    assert len(marked(tmp_path, "started")) == 2
    assert one_by_one[:16] == one_by_one[16:]
    wait_until(lambda: all(map(ended, marked(tmp_path, "started"))))


def test_errors_keep_their_kind_and_their_traceback(cluster):
    with pytest.raises(RewardError, match="needs 3 x 1 GPUs, but the Ray cluster has 2"):
        RayPool(number, replicas=3, gpus=1, address=cluster.address).start()
    with (
        RayPool(number, replicas=1, address=cluster.address) as pool,
        pytest.raises(RewardError) as raised,
    ):
        pool(prompts=["p"], completions=["boom"])
    assert "float(sample.completion)" in str(raised.value.__cause__)


def test_a_replica_is_told_what_is_true_of_the_call(cluster):
    lengths = as_reward(lambda completions, **_: list(map(len, completions)), style="trl")
    with RayPool(Sum([Best([Verifier()]), lengths]), replicas=1, address=cluster.address) as pool:
        assert pool(prompts=["p"], completions=["42"], answer=[None]) == [2]
        with pytest.raises(RewardError, match="'verifier' needs a reference"):
            pool(prompts=["p"], completions=["42"], gold=["42"])


def test_a_sample_that_crashes_its_replica_fails_alone(cluster, tmp_path):
    with RayPool(Traced(tmp_path), replicas=1, address=cluster.address) as pool:
        assert values(pool, samples("1", "crash")) == [1, None]


def test_a_sample_that_hangs_its_replica_fails_alone(cluster, tmp_path):
    with RayPool(Traced(tmp_path), replicas=1, address=cluster.address) as pool:
        pool.timeout = 12  # only now, since the cluster's first start is slow
        first, hung, last = pool.score(samples("1", "hang", "3"))
        assert (first.value, last.value) == (1, 3) and "keeps hanging its replica" in hung.reason
        assert values(pool, BATCH) == list(range(64))
    wait_until(lambda: all(map(ended, marked(tmp_path, "started"))))


def test_a_frozen_replica_is_replaced_and_loses_no_score(cluster, tmp_path):
    with RayPool(Traced(tmp_path), replicas=2, address=cluster.address) as pool:
        pool.timeout, frozen = 10, psutil.Process(min(marked(tmp_path, "started")))
        frozen.suspend()
        try:
            assert values(pool, BATCH) == list(range(64))
            wait_until(lambda: len({score.reason for score in pool.score(BATCH)}) == 2)
            wait_until(lambda: ended(frozen.pid), 30)
        finally:
            with suppress(psutil.NoSuchProcess):
                frozen.kill()


def test_the_score_command_uses_a_pool(cluster, tmp_path):
    config = {"type": "ray_pool", "reward": "verifier", "replicas": 1, "address": cluster.address}
    (tmp_path / "pool.json").write_text(json.dumps(config))
    row = json.dumps({"prompt": "p", "completions": ["4", "5"], "answer": "4"})
    assert json.loads(run(*COMMAND, "score", tmp_path / "pool.json", input=row, check=True).stdout)[
        "scores"
    ] == [1, 0]


def test_killing_a_replica_and_then_a_node_loses_no_score(cluster, tmp_path, caplog):
    def busy(count):
        alive = [pid for pid in marked(tmp_path, "busy") if not ended(pid)]
        return len(alive) == 2 and len(marked(tmp_path, "busy")) == count and alive

    (tmp_path / "hold").touch()
    # A whole GPU each puts one replica on each node, and leaves no room to replace the lost node's.
    with (
        RayPool(Traced(tmp_path), 2, gpus=1, address=cluster.address) as pool,
        ThreadPoolExecutor() as threads,
    ):
        call = threads.submit(values, pool, BATCH)
        try:
            os.kill(wait_until(lambda: busy(2))[0], signal.SIGKILL)
            wait_until(lambda: busy(3))
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            wait_until(lambda: caplog.text.count("was lost") >= 2)
        finally:
            (tmp_path / "hold").unlink()
        assert call.result() == list(range(64))


def test_a_call_is_not_split_where_its_samples_count_together(cluster, tmp_path, caplog):
    reward = Traced(tmp_path)
    reward.scope = "call"
    with RayPool(reward, replicas=2, address=cluster.address) as pool:
        assert len({score.reason for score in pool.score(BATCH)}) == 1
    assert 'set scope = "sample"' in caplog.text


WORKERS = """
import ray, sys
from rl_rewards import Score, as_reward
from rl_rewards.trainers import verl_compute_score

@ray.remote(num_cpus=0)
class Worker:
    def score(self, text):
        reward = as_reward(lambda sample: Score(1, parts={sample.completion: Score(2)}), prefill="")
        return verl_compute_score(reward)("d", text)

ray.init(sys.argv[1])
print([ray.get(Worker.remote().score.remote(text)) for text in "ab"], file=open("results", "w"))
"""


def test_a_trainers_workers_agree_on_the_keys_of_undeclared_parts(cluster, tmp_path):
    run(sys.executable, "-c", WORKERS, cluster.address, cwd=tmp_path, check=True)
    assert (tmp_path / "results").read_text().strip() == str(
        [{"score": 1.0, "a": 2.0}, {"score": 1.0, "a": 0.0}]
    )
