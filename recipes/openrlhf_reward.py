"""A reward inside OpenRLHF, with no server: --reward.remote_url /path/to/openrlhf_reward.py"""

from rl_rewards import load
from rl_rewards.trainers import openrlhf_reward_func

reward_func = openrlhf_reward_func(load("verifier"))  # or the absolute path of your config
