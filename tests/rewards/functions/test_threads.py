import threading

import pytest

from rl_rewards import as_reward
from rl_rewards.rewards.functions import runner
from tests.support.rewards import samples, values, wait_until


@pytest.mark.parametrize("concurrency", [None, 1, 2])
def test_a_function_that_has_timed_out_still_counts(concurrency, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 600)
    places, release = concurrency or 1, threading.Event()

    @as_reward(timeout=0.05, concurrency=concurrency)
    def ran_after_release(sample):
        return release.wait() if sample.completion == "stuck" else release.is_set()

    assert values(ran_after_release, samples(*["stuck"] * places)) == [None] * places
    ran_after_release.timeout = None
    threading.Timer(0.3, release.set).start()
    assert values(ran_after_release, samples("quick", "quick")) == [1, 1]


def test_samples_fail_only_while_every_thread_is_stuck(monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.2)
    release = threading.Event()
    reward = as_reward(lambda sample: sample.completion == "quick" or release.wait(), concurrency=2)

    def get_one_thread_stuck():
        reward.timeout = 0.05
        assert values(reward, samples("stuck")) == [None]
        reward.timeout = None

    get_one_thread_stuck()
    assert values(reward, samples(*["quick"] * 9)) == [1] * 9
    get_one_thread_stuck()
    assert {score.reason for score in reward.score(samples(*["quick"] * 1000))} == {
        "an earlier call is stuck, and concurrency=2 lets no other run beside it"
    }
    release.set()
    wait_until(lambda: values(reward, samples("quick")) == [1], 30)
