"""Each row passes on a sound set-up, and catches a fault of its kind."""

import math

import pytest
import torch

from rl_rewards import Judge, RemoteReward, RewardModel
from rl_rewards.diagnostics.check import check_tree
from rl_rewards.models import model_cards
from rl_rewards.models.engines.transformers import layers
from rl_rewards.models.engines.transformers.engine import TransformersEngine
from rl_rewards.models.engines.transformers.pack import PrefixCache
from rl_rewards.models.families.base import Family
from rl_rewards.models.network import Tokens
from tests.support import checkpoints, families
from tests.support.colocation import GIB, fake_cuda
from tests.support.commands import free_port
from tests.support.fake_servers import chat, error, rewards, serve, token, verdict

__all__ = ["serve"]

SMALL = {"max_length": 512}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return checkpoints.classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(autouse=True)
def time_one_group(monkeypatch):
    monkeypatch.setattr("rl_rewards.models.check._MIN_TIMED_SECONDS", 0)


def rows(reward):
    return {row.name: row for _, row in check_tree(reward, timeout=200)}


def faults(reward):
    return [row.name for _, row in check_tree(reward, timeout=200) if row.passed is False]


@pytest.mark.parametrize("family", ["encoder", "nemotron", "qrm", "skywork_prm"])
def test_a_sound_model_has_no_fault(tmp_path, family):
    found = rows(RewardModel(**families.BUILDERS[family](tmp_path).settings, max_length=300))
    assert [name for name, row in found.items() if row.passed] == [
        "start",
        "over-long input",
        "plain forward",
    ]
    assert found["over-long input"].figures == {"tokens": 300}
    assert found["speed"].figures["tokens_a_second"] > 0


def test_it_says_what_runs_where_and_allows_for_half_precision(tiny):
    found = rows(RewardModel(tiny.path, dtype="bf16", **SMALL))
    assert found["model"].found.startswith(
        "classifier family on transformers, cpu, bfloat16; attention: packed"
    )
    assert found["plain forward"].passed


def test_a_wrong_layer_on_the_fast_path(tiny, monkeypatch):
    monkeypatch.setattr(layers, "_gated_mlp", lambda mlp, states: mlp.down_proj(mlp.up_proj(states)))
    assert faults(RewardModel(tiny.path, dtype="bf16", **SMALL)) == ["plain forward"]


def test_a_prefix_cache_that_gives_back_the_wrong_tokens(tiny, monkeypatch):
    read = PrefixCache.read
    monkeypatch.setattr(PrefixCache, "read", lambda self, layer, slots: read(self, layer, slots * 0))
    assert faults(RewardModel(tiny.path, **SMALL)) == ["plain forward"]


def test_weights_that_overflow(tmp_path):
    checkpoints.classifier(tmp_path)
    checkpoints.edit_weights(tmp_path, {"model.norm.weight": torch.full((checkpoints.HIDDEN,), 1e5)})
    assert faults(RewardModel(tmp_path, dtype="fp16", max_length=64)) == ["over-long input", "plain forward"]


def test_a_longest_input_that_does_not_fit(tiny, monkeypatch):
    def score(self, inputs):
        if max(len(tokens.ids) for tokens in inputs) > 1500:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(self, inputs)

    usual = TransformersEngine.score
    monkeypatch.setattr(TransformersEngine, "score", score)
    assert faults(RewardModel(tiny.path)) == ["over-long input"]


def test_an_input_that_is_not_cut(tiny, monkeypatch):
    monkeypatch.setattr(Family, "_truncate", lambda self, sample, ids: Tokens.read_at_end(ids))
    assert faults(RewardModel(tiny.path, max_length=64)) == ["over-long input"]


def test_a_model_that_misses_its_cards_value(tmp_path, monkeypatch):
    name = "nvidia/Llama-3.1-Nemotron-70B-Reward-HF"
    tiny = families.nemotron(tmp_path / name)
    assert faults(RewardModel(tiny.path, **SMALL)) == ["model card"]
    card = model_cards.ModelCard("Hi", {"Hello": tiny.expected("Hi", "Hello")}, tolerance=1e-4)
    monkeypatch.setitem(model_cards.MODEL_CARDS, name, card)
    assert rows(RewardModel(tiny.path, **SMALL))["model card"].passed


@pytest.mark.parametrize(
    ("kept", "passed"), [(lambda used: 0, True), (lambda used: used, False), (lambda used: used - GIB, False)]
)
def test_a_colocated_model_that_keeps_gpu_memory(tiny, monkeypatch, kept, passed):
    used = [0]
    monkeypatch.setattr(TransformersEngine, "wake", lambda self: used.append(used[-1] + 2 * GIB))
    monkeypatch.setattr(TransformersEngine, "sleep", lambda self: used.append(kept(used[-1])))
    with RewardModel(tiny.path, colocate=True, **SMALL) as reward:
        fake_cuda(monkeypatch, free=lambda _: 70 * GIB - used[-1])
        monkeypatch.setattr(reward._engine_thread.engine, "device", torch.device("cuda:0"))
        row = next(row for row in reward.self_check() if row.name == "colocation")
    assert row.passed is passed
    assert row.figures["bytes_during"] - row.figures["bytes_before"] == 2 * GIB
    assert {"wake_seconds", "sleep_seconds"} < row.figures.keys()


def test_a_dead_replica_does_not_hide_behind_a_live_one(serve):
    urls = [serve(rewards).url, f"http://me:hunter22@127.0.0.1:{free_port()}/get_reward"]
    found = [row for _, row in check_tree(RemoteReward(urls), timeout=30)][1:]
    assert [(row.name, row.passed) for row in found] == [
        ("reachable", True),
        ("score", True),
        ("reachable", False),
    ]
    assert "hunter22" not in str(found)


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (lambda _: error(401), "reachable"),
        (lambda _: {"rewards": [math.nan]}, "score"),
        (lambda _: error(422), "score"),
    ],
)
def test_a_server_that_gives_no_score(serve, answer, fault):
    assert faults(RemoteReward(serve(answer).url)) == [fault]


def test_a_judges_mass_on_the_labels(serve):
    assert rows(Judge("m", serve(verdict).url))["labels"].figures["mass"] == pytest.approx(0.9, abs=0.002)
    rambling = serve(lambda _: chat(token("Well", {"Well": 0.99, "yes": 0.01})))
    assert faults(Judge("m", rambling.url)) == ["labels"]
    assert faults(Judge("m", f"http://127.0.0.1:{free_port()}/v1")) == ["reachable"]


def test_a_local_judge_that_does_not_answer_with_its_labels(tmp_path):
    found = rows(Judge(checkpoints.language_model(tmp_path), template="{response}", max_length=300))
    assert (found["labels"].passed, found["plain forward"].passed) == (False, True)
