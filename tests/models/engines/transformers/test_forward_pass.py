"""Splitting a pack's rows between CPU threads changes no score."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from rl_rewards import RewardModel, Sample
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.engines.transformers.engine import TransformersEngine
from rl_rewards.models.engines.transformers.runners import PACKABLE
from rl_rewards.models.network import LanguageModel
from tests.support import checkpoints, families
from tests.support.scoring import PAIRS, assert_scores_match, groups

pytestmark = pytest.mark.usefixtures("three_threads")


def run_before_first_layer(reward, hook):
    layers = next(
        m for m in reward._engine_thread.engine.model.children() if isinstance(m, torch.nn.ModuleList)
    )
    return layers[0].register_forward_pre_hook(lambda *_: hook())


@pytest.mark.parametrize("architecture", PACKABLE)
def test_each_thread_has_a_core_and_the_scores_are_exact(tmp_path, architecture):
    checkpoint = families.nemotron(tmp_path, architecture)
    cores = {}

    def record_cores():
        cores[threading.current_thread()] = torch.get_num_threads()

    with RewardModel(**checkpoint.settings, batch_tokens=300) as reward:
        run_before_first_layer(reward, record_cores)
        assert_scores_match(reward, checkpoint, groups())
    assert list(cores.values()) == [1, 1, 1]
    for thread in cores:
        thread.join(60)
        assert not thread.is_alive()


def test_the_trainers_threads_keep_all_their_cores(tiny):
    with RewardModel(tiny().path) as reward, ThreadPoolExecutor(1) as new_thread:
        assert_scores_match(reward, tiny())
        assert new_thread.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_one_threads_error_is_the_reason_and_the_next_call_works(tiny):
    faults = iter([ValueError("a planted fault")])

    def fail_once():
        fault = next(faults, None)
        if fault:
            raise fault

    with RewardModel(tiny().path) as reward:
        run_before_first_layer(reward, fail_once)
        [score] = reward.score([Sample(*PAIRS[0])])
        assert score.status == "failed" and "a planted fault" in score.reason
        assert_scores_match(reward, tiny())


def test_overlapping_engines_each_use_their_own_pass_and_scored_rows(tmp_path):
    path = checkpoints.language_model(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    engines = [TransformersEngine(LanguageModel(Checkpoint(path)), EngineOptions(99)) for _ in range(2)]
    calls = [[[9] * 4, [8] * 7, [7] * 11], [[20, 21] * 15, [22] * 5]]
    all_threads_started = threading.Barrier(2 * 3, timeout=60)

    def wait_for_all_threads(*_):
        all_threads_started.wait()

    for engine in engines:
        engine.model.get_input_embeddings().register_forward_pre_hook(wait_for_all_threads)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda engine, prompts: engine.logprobs(prompts, [30]), engines, calls))
    for engine in engines:
        engine.close()

    for prompts, rows in zip(calls, results, strict=True):
        for prompt, [logprob] in zip(prompts, rows, strict=True):
            expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[30]
            assert logprob == pytest.approx(expected.item(), abs=1e-4)
