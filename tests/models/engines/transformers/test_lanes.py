"""On a CPU a pack's rows run side by side, and nothing but the speed shows it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rl_rewards import RewardModel, Sample
from rl_rewards.models.engines.transformers.packed import PACKABLE
from tests.support import checkpoints
from tests.support.scoring import PAIRS, assert_right, groups

pytestmark = pytest.mark.usefixtures("three_lanes")


def in_first_layer(reward, hook):
    layers = next(m for m in reward._host.engine.model.children() if isinstance(m, torch.nn.ModuleList))
    return layers[0].register_forward_pre_hook(lambda *_: hook())


@pytest.mark.parametrize("architecture", PACKABLE)
def test_each_lane_has_a_core_and_the_scores_are_exact(tmp_path, architecture):
    checkpoint, cores = checkpoints.nemotron(tmp_path, architecture), {}
    with RewardModel(**checkpoint.settings, batch_tokens=300) as reward:
        in_first_layer(reward, lambda: cores.update({threading.current_thread(): torch.get_num_threads()}))
        assert_right(reward, checkpoint, groups())
    assert list(cores.values()) == [1, 1, 1]
    for thread in cores:
        thread.join(60)
        assert not thread.is_alive()


def test_the_trainers_threads_keep_all_their_cores(tiny):
    with RewardModel(tiny().path) as reward, ThreadPoolExecutor(1) as new_thread:
        assert_right(reward, tiny())
        assert new_thread.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_one_lanes_error_is_the_reason_and_the_next_call_works(tiny):
    faults = iter([ValueError("a planted fault")])

    def fail_once():
        if fault := next(faults, None):
            raise fault

    with RewardModel(tiny().path) as reward:
        in_first_layer(reward, fail_once)
        [score] = reward.score([Sample(*PAIRS[0])])
        assert score.status == "failed" and "a planted fault" in score.reason
        assert_right(reward, tiny())
