import threading
import time

import pytest

from rl_rewards import as_reward
from rl_rewards.runtime import threads
from tests.support.rewards import samples, values, wait_until


@pytest.mark.parametrize("concurrency", [None, 1, 2])
def test_a_function_that_has_timed_out_still_counts(concurrency):
    room = threading.Semaphore(concurrency or 1)

    @as_reward(timeout=0.5, concurrency=concurrency)
    def sleep(sample):
        assert room.acquire(blocking=False)
        time.sleep(float(sample.completion))
        room.release()
        return 1

    slow = ["1"] * (concurrency or 1)
    assert values(sleep, samples(*slow, "0", "0")) == [None] * len(slow) + [1, 1]


def test_samples_fail_only_while_every_thread_is_stuck(monkeypatch):
    monkeypatch.setattr(threads, "GRACE_SECONDS", 0.2)
    release = threading.Event()
    reward = as_reward(
        lambda sample: sample.completion == "quick" or release.wait(), timeout=0.5, concurrency=2
    )
    assert values(reward, samples("stuck")) == [None]
    assert values(reward, samples(*["quick"] * 9)) == [1] * 9
    _, *refused = reward.score(samples("stuck")) + reward.score(samples(*["quick"] * 1000))
    assert {score.reason for score in refused} == {
        "an earlier call is stuck, and concurrency=2 lets no other run beside it"
    }
    release.set()
    wait_until(lambda: values(reward, samples("quick")) == [1], 30)
