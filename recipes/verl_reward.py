"""A reward manager for verl. verl_grpo.sh shows the three settings that name it."""

from rl_rewards import load
from rl_rewards.trainers import verl_reward_manager

reward = load("verifier")  # or the absolute path of your config
RewardManager = verl_reward_manager(reward)
