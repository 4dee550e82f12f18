"""A reward model leaves the trainer's state alone, picks the right device, and survives low memory."""

import gc
import os
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.integrations import deepspeed

from rl_rewards import RewardModel, Sample, Sum
from rl_rewards.models.engines.devices import pick_device, pick_dtype
from rl_rewards.models.engines.transformers.engine import TokenBudget
from rl_rewards.models.engines.transformers.pack import PrefixCache
from tests.support import checkpoints
from tests.support.policy import tiny_policy
from tests.support.scoring import PAIRS, assert_scores_match, groups, values


def memory_for(tokens):
    """Return a hook that runs out of memory on a forward pass of more than this many tokens."""

    def check(ids):
        if ids.numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    return check


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_out_of_memory_halves_the_budget_and_retries(tiny, forward_passes, caplog, architecture):
    checkpoint = tiny("classifier", architecture)
    with forward_passes(memory_for(130)):
        assert_scores_match(RewardModel(checkpoint.path), checkpoint, groups())
    assert 1 <= caplog.text.count("Out of memory") <= 4


def test_out_of_memory_in_the_middle_of_a_pass_leaves_no_half_written_prefix(tiny):
    faults = [RuntimeError("DefaultCPUAllocator: can't allocate memory")]

    def fail_once(*_):
        if faults:
            raise faults.pop()

    with RewardModel(tiny().path) as reward:
        reward._engine_thread.engine.model.layers[1].register_forward_pre_hook(fail_once)
        assert_scores_match(reward, tiny(), groups())
    assert not faults


def test_it_does_without_a_cache_for_which_there_is_no_memory(tiny, monkeypatch):
    monkeypatch.setattr(PrefixCache, "write", lambda *_: memory_for(0)(torch.ones(1)))
    assert_scores_match(RewardModel(tiny().path), tiny())


def test_one_input_that_cannot_fit_is_a_failure_and_the_next_call_works(tiny, forward_passes):
    with RewardModel(tiny().path) as reward:
        with forward_passes(memory_for(5)):
            [score] = reward.score([Sample(*PAIRS[0])])
        assert score.status == "failed" and "Lower max_length" in score.reason
        assert_scores_match(reward, tiny())


def test_the_budget_recovers():
    budget = TokenBudget(1000)
    budget.halve(800)
    assert budget.tokens == 400
    for _ in range(1000):
        budget.record_success()
    assert budget.tokens == 1000


def test_a_nan_fails_its_own_sample_alone(tmp_path):
    checkpoint = checkpoints.classifier(tmp_path)
    with RewardModel(checkpoint.path) as reward:
        embeddings = reward._engine_thread.engine.model.embed_tokens.weight
        embeddings[checkpoints.tokenizer().convert_tokens_to_ids("~")] = torch.nan
        *others, poisoned = reward.score([*(Sample(*pair) for pair in PAIRS), Sample(PAIRS[0][0], "~")])
        assert poisoned.status == "failed"
        assert [s.value for s in others] == pytest.approx([checkpoint.expected(*p) for p in PAIRS], abs=1e-4)
        assert_scores_match(reward, checkpoint)


@pytest.mark.parametrize("family", ["classifier", "encoder"])
def test_the_trainers_autocast_grad_mode_and_random_state_are_its_own(tiny, family):
    checkpoint = tiny(family)
    before = torch.get_rng_state(), random.getstate()
    with torch.autocast("cpu", torch.bfloat16), torch.enable_grad():
        found = values(RewardModel(checkpoint.path, dtype="float32"), PAIRS)
        assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert found == pytest.approx([checkpoint.expected(*pair) for pair in PAIRS], abs=1e-4)


def test_two_models_load_side_by_side(tiny):
    parts = {"a": RewardModel(tiny().path, dtype="bf16"), "b": RewardModel(tiny("qwen_rm").path)}
    [score] = Sum(parts).score([Sample(*PAIRS[0])])
    assert score.parts["b"].value == pytest.approx(tiny("qwen_rm").expected(*PAIRS[0]), abs=1e-4)
    assert torch.get_default_dtype() == torch.float32


def test_calls_from_many_threads(tiny):
    pairs = groups()
    with RewardModel(tiny().path) as reward, ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda pair: values(reward, [pair])[0], pairs))
    assert found == pytest.approx([tiny().expected(*pair) for pair in pairs], abs=1e-4)


def test_closing_frees_the_model(tiny):
    with RewardModel(tiny().path) as reward:
        values(reward, PAIRS)
        weight = weakref.ref(reward._engine_thread.engine.model.layers[0].input_layernorm.weight)
    gc.collect()
    assert weight() is None


def test_closing_ends_a_call_after_the_running_batch(tiny, forward_passes):
    running, closing = threading.Event(), threading.Event()
    reward = RewardModel(tiny().path, batch_tokens=64)
    reward.start()
    engine = reward._engine_thread.engine
    original_interrupt = engine.interrupt

    def interrupt():
        original_interrupt()
        closing.set()

    def wait_for_close(ids):
        running.set()
        closing.wait(60)

    engine.interrupt = interrupt
    with forward_passes(wait_for_close) as passes, ThreadPoolExecutor(1) as pool:
        call = pool.submit(reward.score, [Sample(*pair) for pair in groups()])
        assert running.wait(60)
        reward.close()
        assert {score.reason for score in call.result()} == {"the reward was closed during the call"}
    assert len(passes) == 1


def test_the_model_loads_whole_under_zero3_and_fsdp(tiny, monkeypatch):
    """This only sets the state that the launcher would. tests/trainers/deepspeed runs the real launcher."""
    checkpoints_by_kind = [tiny(), tiny("encoder")]
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", None)
    config = deepspeed.HfDeepSpeedConfig({"zero_optimization": {"stage": 3}, "train_batch_size": 1})
    for checkpoint in checkpoints_by_kind:
        assert_scores_match(RewardModel(checkpoint.path), checkpoint)
    assert deepspeed.deepspeed_config() is config.config
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "true"


@pytest.mark.parametrize(
    ("setting", "gpus", "local_rank", "expected"),
    [
        ("auto", 8, "3", "cuda:3"),
        ("cuda", 8, "3", "cuda:3"),
        ("auto", 1, "3", "cuda:0"),
        ("auto", 8, "-1", "cuda:0"),
        ("cuda:5", 8, "3", "cuda:5"),
        ("cpu", 8, "3", "cpu"),
    ],
)
def test_each_rank_takes_its_own_gpu(monkeypatch, setting, gpus, local_rank, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert pick_device(setting) == torch.device(expected)


def test_hidden_gpus_give_a_warning_that_points_to_the_server(tiny, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    RewardModel(tiny().path, device="cpu").start()
    assert "rl-rewards serve" not in caplog.text
    RewardModel(tiny().path).start()
    assert "rl-rewards serve" in caplog.text


def test_auto_dtype(monkeypatch):
    config = types.SimpleNamespace(dtype=torch.bfloat16)
    assert pick_dtype("auto", torch.device("cpu"), config) == torch.float32
    for capability, expected in [((9, 0), torch.bfloat16), ((7, 0), torch.float32)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        assert pick_dtype("auto", torch.device("cuda:0"), config) == expected


@pytest.mark.slow
def test_a_real_grpo_step(tiny, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    seen = []

    def record_samples(prompts, completions, **_):
        seen.extend((p[0]["content"], c[0]["content"]) for p, c in zip(prompts, completions, strict=True))
        return [0.0] * len(prompts)

    arguments = GRPOConfig(
        str(tmp_path / "run"),
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in ("Hi", "1+1?")])
    with RewardModel(tiny().path) as reward:
        trainer = GRPOTrainer(tiny_policy(tmp_path / "policy"), [reward, record_samples], arguments, data)
        trainer.train()
    logged = trainer.state.log_history[0]
    expected = sum(tiny().expected(*pair) for pair in seen) / 8
    assert logged["rewards/reward_model/mean"] == pytest.approx(expected, abs=1e-4)
    assert logged["grad_norm"] > 0
