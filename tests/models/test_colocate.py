"""A colocated engine frees the GPU's cache, wakes, scores and sleeps in order. These tests use one rank."""

import asyncio
import logging
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from pytest import approx

from rl_rewards import Gate, Reward, RewardModel, Sum, as_reward
from rl_rewards.errors import UsageError
from rl_rewards.models.engines.transformers.offload import WeightOffloader
from tests.support import families
from tests.support.colocation import SAMPLES, fake_gpus, values, wait_until

TURN = ["wake", "score", "sleep"]


def started(reward, fake_vllm):
    """Start the reward, and clear the events that starting it logged."""
    reward.start()
    fake_vllm.event_log.write_text("")
    return reward


def turns(fake_vllm):
    """Return the label of the engine that had each turn, and assert that no two turns overlap."""
    entries = fake_vllm.entries()
    labels = [entry["label"] for entry in entries[:: len(TURN)]]
    assert [(entry["label"], entry["event"]) for entry in entries] == list(product(labels, TURN))
    return labels


def test_a_call_frees_wakes_scores_and_sleeps(fake_vllm, monkeypatch, caplog):
    fake_gpus(monkeypatch, fake_vllm)
    caplog.set_level(logging.INFO, "rl_rewards.models.colocate")
    reward = fake_vllm.reward(colocate=True)
    reward.start()
    assert fake_vllm.events()[-3:] == ["free", "load", "sleep"]
    assert fake_vllm.entries("load")[0]["arguments"]["enable_sleep_mode"] is True
    fake_vllm.event_log.write_text("")
    for _ in range(2):
        assert values(reward.score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)
    assert fake_vllm.events() == ["free", *TURN] * 2
    assert {entry["level"] for entry in fake_vllm.entries("sleep")} == {1}
    assert len(re.findall(r"wake [\d.]+ s, score [\d.]+ s, sleep [\d.]+ s", caplog.text)) == 2


def test_a_resident_engine_never_sleeps(fake_vllm, monkeypatch):
    fake_gpus(monkeypatch, fake_vllm)
    fake_vllm.reward().score(SAMPLES)
    assert fake_vllm.entries("load")[0]["arguments"]["enable_sleep_mode"] is False
    assert not {"wake", "sleep"} & set(fake_vllm.events())


def test_stays_asleep_when_no_sample_reaches_it(fake_vllm):
    reward = started(
        Gate(as_reward(lambda sample: 0), fake_vllm.reward(colocate=True), otherwise=-5), fake_vllm
    )
    assert values(reward.score(SAMPLES)) == [-5] * 4
    assert fake_vllm.events() == []


def test_rewards_take_turns_in_the_trees_order(fake_vllm):
    @as_reward
    async def late(sample):
        await asyncio.sleep(0.05)
        return 1

    a, b, c = (fake_vllm.reward(label, colocate=True) for label in "abc")
    reward = started(Sum([Gate(late, a, otherwise=0), Sum([b, c]), a]), fake_vllm)
    assert values(reward.score(SAMPLES)) == approx([4 * v for v in fake_vllm.expected(SAMPLES)], abs=1e-4)
    assert turns(fake_vllm) == ["a", "b", "c", "a"]


def test_calls_from_many_threads_never_overlap(fake_vllm):
    rewards = [started(fake_vllm.reward(label, colocate=True), fake_vllm) for label in "ab"]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda reward: values(reward.score(SAMPLES)), rewards * 4))
    assert results == [approx(fake_vllm.expected(SAMPLES), abs=1e-5)] * 8
    assert sorted(turns(fake_vllm)) == [*"aaaabbbb"]


def test_an_engine_does_not_load_while_another_is_awake(fake_vllm):
    Sum([fake_vllm.reward(label, colocate=True) for label in "abc"]).score(SAMPLES)
    on_gpu = set()
    for entry in fake_vllm.entries():
        if entry["event"] == "sleep":
            on_gpu.remove(entry["label"])
        else:
            on_gpu.add(entry["label"])
        assert len(on_gpu) <= 1


def test_a_cancelled_call_drains_and_sleeps_before_the_error_reaches_the_trainer(fake_vllm):
    fault_file = fake_vllm.inject_fault("score", "block")

    class Broken(Reward):
        async def evaluate(self, samples):
            await asyncio.to_thread(wait_until, lambda: fake_vllm.entries("score"))
            asyncio.get_running_loop().call_later(0.2, fault_file.unlink)
            raise UsageError("a bad column")

    model = started(fake_vllm.reward(colocate=True), fake_vllm)
    with pytest.raises(UsageError, match="a bad column"):
        Sum([model, Broken()]).score(SAMPLES[:1])
    assert fake_vllm.events() == TURN
    assert values(model.score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)


@pytest.mark.parametrize(
    ("event", "events"),
    [
        ("wake", ["wake", "load", "score", "sleep"]),
        ("score", ["wake", "score", "load", "score", "sleep"]),
        ("sleep", TURN),
    ],
)
def test_a_crash_at_any_stage_costs_no_score_and_leaves_nothing_awake(fake_vllm, event, events):
    reward = started(fake_vllm.reward(colocate=True), fake_vllm)
    fake_vllm.inject_fault(event, "raise")
    assert values(reward.score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)
    assert fake_vllm.events() == events
    assert values(reward.score(SAMPLES)) == approx(fake_vllm.expected(SAMPLES), abs=1e-5)
    assert fake_vllm.events()[-2:] == ["score", "sleep"]


@pytest.mark.parametrize("family", ["classifier", "encoder", "trlx"])
def test_the_transformers_engine_scores_the_same_when_colocated(family, tmp_path):
    tiny = families.BUILDERS[family](tmp_path)
    expected = [tiny.expected(sample.prompt, sample.completion) for sample in SAMPLES]
    with RewardModel(**tiny.settings, colocate=True) as reward:
        for _ in range(2):
            assert values(reward.score(SAMPLES)) == approx(expected, abs=1e-4)
        with pickle.loads(pickle.dumps(reward)) as copy:
            assert values(copy.score(SAMPLES)) == approx(expected, abs=1e-4)


def test_the_transformers_engine_sleeps_after_an_error(tiny_classifier, monkeypatch):
    events = []
    monkeypatch.setattr(WeightOffloader, "wake", lambda self: events.append("wake"))
    monkeypatch.setattr(WeightOffloader, "sleep", lambda self: events.append("sleep"))
    with RewardModel(tiny_classifier.path, colocate=True) as reward:
        monkeypatch.setattr(torch.nn.Embedding, "forward", lambda *_: 1 / 0)
        assert {score.status for score in reward.score(SAMPLES)} == {"failed"}
    assert events == ["wake", "sleep"]
