"""The examples of docs/openrlhf.md."""

from tests.release.manual import check_calls

check_calls(r"""
from rl_rewards import load
from rl_rewards.trainers import openrlhf_reward_func

reward_func = openrlhf_reward_func(load("/path/to/reward.yaml"))
""")
