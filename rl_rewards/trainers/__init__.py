"""Adapters for the trainers that need more than the plain call."""

from rl_rewards.trainers.openrlhf import openrlhf_reward_func
from rl_rewards.trainers.ppo import ppo_reward_model
from rl_rewards.trainers.swift import swift_reward
from rl_rewards.trainers.verl import verl_compute_score

__all__ = ["openrlhf_reward_func", "ppo_reward_model", "swift_reward", "verl_compute_score"]
