"""The order of free, wake, score and sleep in one process."""

import asyncio
import logging
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx

from rl_rewards import Gate, Reward, RewardModel, Sum, as_reward
from rl_rewards.errors import UsageError
from rl_rewards.models.engines.transformers.offload import WeightOffloader
from tests.support import checkpoints
from tests.support.colocation import SAMPLES, pretend_gpus, values, wait_until

TURN = ["wake", "score", "sleep"]


def started(reward, rig):
    reward.start()
    rig.journal.write_text("")
    return reward


def turns(rig):
    """Which engine had each turn. It fails if two overlap."""
    entries = rig.entries()
    labels = [entry["label"] for entry in entries[::3]]
    assert [(e["label"], e["event"]) for e in entries] == [(label, e) for label in labels for e in TURN]
    return labels


def test_a_call_frees_wakes_scores_and_sleeps(rig, monkeypatch, caplog):
    pretend_gpus(monkeypatch, rig)
    caplog.set_level(logging.INFO, "rl_rewards.models.colocate")
    reward = rig.reward(colocate=True)
    reward.start()
    assert rig.events()[-3:] == ["free", "load", "sleep"]
    assert rig.entries("load")[0]["arguments"]["enable_sleep_mode"] is True
    rig.journal.write_text("")
    for _ in range(2):
        assert values(reward.score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)
    assert rig.events() == ["free", *TURN] * 2
    assert {entry["level"] for entry in rig.entries("sleep")} == {1}
    assert len(re.findall(r"wake [\d.]+ s, score [\d.]+ s, sleep [\d.]+ s", caplog.text)) == 2


def test_a_resident_engine_never_sleeps(rig, monkeypatch):
    pretend_gpus(monkeypatch, rig)
    rig.reward().score(SAMPLES)
    assert rig.entries("load")[0]["arguments"]["enable_sleep_mode"] is False
    assert not {"wake", "sleep"} & set(rig.events())


def test_stays_asleep_when_no_sample_reaches_it(rig):
    reward = started(Gate(as_reward(lambda sample: 0), rig.reward(colocate=True), otherwise=-5), rig)
    assert values(reward.score(SAMPLES)) == [-5] * 4
    assert rig.events() == []


def test_rewards_take_turns_in_the_trees_order(rig):
    @as_reward
    async def late(sample):
        await asyncio.sleep(0.05)
        return 1

    a, b, c = (rig.reward(label, colocate=True) for label in "abc")
    reward = started(Sum([Gate(late, a, otherwise=0), Sum([b, c]), a]), rig)
    assert values(reward.score(SAMPLES)) == approx([4 * v for v in rig.expected(SAMPLES)], abs=1e-4)
    assert turns(rig) == ["a", "b", "c", "a"]


def test_calls_from_many_threads_never_overlap(rig):
    rewards = [started(rig.reward(label, colocate=True), rig) for label in "ab"]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda reward: values(reward.score(SAMPLES)), rewards * 4))
    assert results == [approx(rig.expected(SAMPLES), abs=1e-5)] * 8
    assert sorted(turns(rig)) == [*"aaaabbbb"]


def test_an_engine_does_not_load_while_another_is_awake(rig):
    Sum([rig.reward(label, colocate=True) for label in "abc"]).score(SAMPLES)
    on_gpu = set()
    for entry in rig.entries():
        (on_gpu.remove if entry["event"] == "sleep" else on_gpu.add)(entry["label"])
        assert len(on_gpu) <= 1


def test_a_cancelled_call_drains_and_sleeps_before_the_error_reaches_the_trainer(rig):
    order = rig.order("score", "block")

    class Broken(Reward):
        async def evaluate(self, samples):
            await asyncio.to_thread(wait_until, lambda: rig.entries("score"))
            asyncio.get_running_loop().call_later(0.2, order.unlink)
            raise UsageError("a bad column")

    model = started(rig.reward(colocate=True), rig)
    with pytest.raises(UsageError, match="a bad column"):
        Sum([model, Broken()]).score(SAMPLES[:1])
    assert rig.events() == TURN
    assert values(model.score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)


@pytest.mark.parametrize(
    ("event", "events"),
    [
        ("wake", ["wake", "load", "score", "sleep"]),
        ("score", ["wake", "score", "load", "score", "sleep"]),
        ("sleep", TURN),
    ],
)
def test_a_crash_at_any_stage_costs_no_score_and_leaves_nothing_awake(rig, event, events):
    reward = started(rig.reward(colocate=True), rig)
    rig.order(event, "raise")
    assert values(reward.score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)
    assert rig.events() == events
    assert values(reward.score(SAMPLES)) == approx(rig.expected(SAMPLES), abs=1e-5)
    assert rig.events()[-2:] == ["score", "sleep"]


@pytest.mark.parametrize("family", ["classifier", "encoder", "trlx"])
def test_the_transformers_engine_scores_the_same_when_colocated(family, tmp_path):
    tiny = checkpoints.FAMILIES[family](tmp_path)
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


def test_offload_keeps_every_tensor_in_one_aligned_buffer():
    module = torch.nn.Sequential(
        torch.nn.Linear(3, 3).bfloat16(), torch.nn.BatchNorm1d(5), torch.nn.Linear(3, 3)
    )
    module[2].weight = module[0].weight
    module.register_buffer("mask", torch.tensor([[True, False, True]] * 2).T)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    offload = WeightOffloader(module, torch.device("cpu"))
    offload.wake()
    offload.sleep()
    after = module.state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert len({tensor.untyped_storage().data_ptr() for tensor in after.values()}) == 1
    assert {tensor.storage_offset() * tensor.itemsize % 256 for tensor in after.values()} == {0}
    assert module[2].weight is module[0].weight
