import pytest

from rl_rewards import ReasoningGym


@pytest.fixture(scope="module")
def reward():
    with ReasoningGym(workers=1) as reward:
        yield reward
