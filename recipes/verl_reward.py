"""A reward for verl: reward.custom_reward_function.path=/path/to/verl_reward.py"""

from rl_rewards import load
from rl_rewards.trainers import verl_compute_score

reward = load("verifier")  # or the absolute path of your config
compute_score = verl_compute_score(reward, asynchronous=True)
