"""A function runs on the trainer's thread, as it does in plain TRL, and still cannot hang the run."""

import contextlib
import signal
import sqlite3
import threading
import time
from types import SimpleNamespace

import pytest

from rl_rewards import Normalize, RewardError, Sum, Tolerate, as_reward


def call(reward, *completions):
    environments = [SimpleNamespace(database=sqlite3.connect(":memory:")) for _ in completions]
    return reward(prompts=["q"] * len(completions), completions=list(completions), environments=environments)


def ask(environment, text):
    return environment.database.execute("SELECT ? + 1", [float(text)]).fetchone()[0]


def in_trls_style(completions, environments, **_):
    return list(map(ask, environments, completions))


def of_a_sample(sample):
    return ask(sample.environment, sample.completion)


def test_it_can_read_an_environments_database():
    assert call(as_reward(in_trls_style, style="trl"), "1", "3") == [2, 4]
    parts = [as_reward(in_trls_style, style="trl", batch="group"), as_reward(of_a_sample)]
    assert call(Normalize(Sum(parts), scale=False), "1", "3") == [-2, 2]


def test_a_sample_that_raises_fails_alone():
    assert call(Tolerate(as_reward(in_trls_style, style="trl")), "1", "oops", "3") == [2, None, 4]


def spins():
    while True:
        pass


def waits_for_a_lock():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def swallows_one_interruption():
    with contextlib.suppress(BaseException):
        time.sleep(600)
    time.sleep(600)


@pytest.mark.parametrize("stall", [spins, waits_for_a_lock, swallows_one_interruption])
def test_a_stalled_call_is_interrupted_and_only_its_sample_fails(stall):
    def function(completions, environments, **_):
        return [stall() if text == "stall" else ask(environments[0], text) for text in completions]

    handler = signal.getsignal(signal.SIGURG)
    reward = as_reward(function, style="trl", timeout=1)
    assert call(Tolerate(reward), "stall", "1") == [None, 2]
    with pytest.raises(RewardError, match="no result within 1 s"):
        call(reward, "stall")
    assert signal.getsignal(signal.SIGURG) == handler


def test_time_spent_waiting_for_the_thread_is_not_the_functions():
    def slow(completions, **_):
        time.sleep(2)
        return [1] * len(completions)

    parts = [as_reward(slow, style="trl"), as_reward(in_trls_style, style="trl", timeout=1)]
    assert call(Sum(parts), "1") == [3]
