import asyncio
import concurrent.futures
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import rl_rewards
from rl_rewards import Reward, RewardError, Score, Sum, Tolerate, as_reward
from tests.support.commands import environment, run
from tests.support.rewards import Resource, Slow, characters, number, samples, values, wait_until


def test_scoring_works_from_threads_and_from_any_loop():
    batch = samples("a", "bb")

    async def inside_a_loop():
        return [characters.score(batch), await characters.ascore(batch)]

    with ThreadPoolExecutor(8) as pool:
        results = [
            scores for pair in pool.map(lambda _: asyncio.run(inside_a_loop()), range(32)) for scores in pair
        ]
    assert results == [[Score(1), Score(2)]] * 64


def test_a_reward_may_make_a_blocking_call_to_another():
    @as_reward
    async def doubled(sample):
        return 2 * characters.score([sample])[0].value

    @as_reward
    def quadrupled(sample):
        return 2 * doubled.score([sample])[0].value

    @as_reward
    async def outermost(sample):
        return quadrupled.score([sample])[0]

    assert values(outermost, samples("abc")) == [12]


def test_a_forked_child_can_score():
    characters.score(samples("a"))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(*values(characters, samples("abc"))))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 3


@pytest.mark.parametrize(
    "results",
    [[1.0], [1.0, 2.0, 3.0], None, {0: 5.0, 1: 7.0}, {1.0, 2.0}, [float("nan")] * 2, [float("inf")] * 2],
)
def test_nan_infinity_or_a_wrong_count_is_a_failure(results):
    class Broken(Reward):
        async def evaluate(self, samples):
            return results

    assert [score.status for score in Sum([Broken(), characters]).score(samples("a", "b"))] == ["failed"] * 2
    with pytest.raises(RewardError, match="failed on 2 of 2"):
        Broken()(prompts=["p", "p"], completions=["a", "b"])


def test_an_exception_arrives_with_its_traceback_and_sample():
    def users_helper(text):
        return 1 / len(text.strip())

    reward = Sum({"mine": as_reward(lambda sample: users_helper(sample.completion))})
    assert [score.status for score in reward.score(samples("a", " "))] == ["ok", "failed"]
    with pytest.raises(RewardError, match=r"(?s)mine: ZeroDivisionError.*the second question") as raised:
        reward(prompts=["the first question", "the second question"], completions=["a", " "])
    assert "return 1 / len(text.strip())" in "".join(traceback.format_exception(raised.value))


SPECIAL = [SystemExit, StopIteration, TimeoutError, concurrent.futures.CancelledError]


@pytest.mark.parametrize("error", SPECIAL + [asyncio.CancelledError] * (sys.version_info >= (3, 11)))
def test_exceptions_that_asyncio_treats_specially_are_failures_too(error):
    def plain(sample):
        raise error("mine")

    async def asynchronous(sample):
        raise error("mine")

    for reward in (as_reward(plain), as_reward(asynchronous), Slow(plain)):
        (score,) = reward.score(samples("a"))
        assert score.status == "failed"
        assert 'raise error("mine")' in "".join(traceback.format_exception(score.error))


def test_parts_that_are_not_scores_fail_where_they_are_made():
    (score,) = as_reward(lambda sample: Score(1, parts={"style": 0.5})).score(samples("a"))
    assert score.status == "failed" and "map names to Scores" in score.reason


def test_a_bad_entry_of_a_setting_is_named():
    with pytest.raises(RewardError, match=r"bad 'weights' for 'b': [^;]*finite number$"):
        Sum({"a": number, "b": number}, weights={"a": 1, "b": float("nan")})


def test_a_stuck_function_fails_only_its_own_sample():
    release = threading.Event()
    reward = as_reward(lambda sample: sample.completion == "quick" or release.wait(), timeout=1)
    stuck, quick = reward.score(samples("stuck", "quick"))
    release.set()
    assert (stuck.status, quick.value) == ("failed", 1.0)
    assert "no result within 1 s" in stuck.reason


def test_a_plain_function_never_runs_twice_at_once():
    lock = threading.Lock()

    @as_reward
    def exclusive(sample):
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        lock.release()
        return 1

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: values(exclusive, samples(*"abc")), range(4))) == [[1.0] * 3] * 4


def test_concurrency_lets_a_plain_function_overlap():
    together = threading.Barrier(3, timeout=30)
    assert sorted(values(as_reward(lambda _: together.wait(), concurrency=3), samples(*"abc"))) == [0, 1, 2]


def test_rewards_pickle_after_use_and_keep_their_names():
    reward = Sum({"a": Tolerate(characters), "b": number}, name="total")
    reward.score(samples("12"))
    copy = pickle.loads(pickle.dumps(reward))
    assert (copy.__name__, copy.parts["a"].__name__, values(copy, samples("12"))) == (
        "total",
        "characters",
        [14],
    )


def test_setup_runs_once_and_closing_is_safe_to_repeat():
    events = []
    reward = Sum([Resource(events)])
    assert events == []
    with reward, ThreadPoolExecutor(4) as pool:
        assert events == ["setup"]
        list(pool.map(reward.score, [samples("a")] * 8))
    reward.close()
    assert values(reward, samples("a")) == [1.0]
    assert events == ["setup", "teardown", "setup"]


def test_a_failed_start_frees_the_other_parts_and_cannot_be_tolerated():
    events = []
    reward = Tolerate(Sum([Resource(events), Resource(events, broken=True)]))
    with pytest.raises(RewardError, match="could not start: OSError: no such model"):
        reward.start()
    assert events == ["setup", "teardown"]
    with pytest.raises(RewardError, match="could not start"):
        reward.score(samples("a"))


BLOCKED = """
import pathlib, subprocess, sys, time
from rl_rewards import Reward, Sample, Sum, as_reward

class WithProcess(Reward):
    def setup(self):
        self.process = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(400)"])
    def teardown(self):
        self.process.kill()
        self.process.wait()
    async def evaluate(self, samples):
        return [1.0] * len(samples)

@as_reward
def blocked(sample):
    pathlib.Path("blocked").touch()
    time.sleep(400)

reward = Sum([WithProcess(), blocked])
reward.start()
reward.score([Sample("p", "c")])
"""


def test_ctrl_c_ends_a_blocked_call_and_leaves_no_process(tmp_path):
    command = [sys.executable, "-c", BLOCKED]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE) as process:
        wait_until((tmp_path / "blocked").exists)
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert not child.is_running()


def test_no_public_name_imports_a_heavy_library():
    script = (
        "import sys, rl_rewards.cli.main, rl_rewards.trainers\nfrom rl_rewards import *\nprint(*sys.modules)"
    )
    modules = set(run(sys.executable, "-c", script, check=True).stdout.split())
    assert "rl_rewards.rewards.verifier" in modules
    assert not modules & {"torch", "transformers", "ray", "vllm", "matplotlib", "pyarrow"}


def test_a_bad_setting_is_named_and_its_value_is_not():
    with pytest.raises(ValueError, match="bad 'max_rate'") as raised:
        Tolerate(characters, max_rate="s3cr" + "et")
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))
    with pytest.raises(TypeError, match="Did you mean 'fallback'"):
        Tolerate(characters, falback=0)
    with pytest.raises(AttributeError):
        _ = rl_rewards.PythonReward


def test_an_evaluate_that_is_not_async_is_refused_with_the_fix():
    class Plain(Reward):
        def evaluate(self, samples):
            return [1] * len(samples)

    with pytest.raises(RewardError, match="Write `async def evaluate`"):
        Plain()(prompts=["p"], completions=["c"])
