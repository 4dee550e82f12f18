"""Adapters for the trainers that need more than the plain call."""

from rl_rewards.trainers.openrlhf import openrlhf_reward_func
from rl_rewards.trainers.ppo import ppo_reward_model
from rl_rewards.trainers.slime import slime_reward
from rl_rewards.trainers.swift import swift_reward
from rl_rewards.trainers.verifiers import verifiers_reward
from rl_rewards.trainers.verl_function import verl_compute_score
from rl_rewards.trainers.verl_manager import verl_reward_manager

__all__ = [
    "openrlhf_reward_func",
    "ppo_reward_model",
    "slime_reward",
    "swift_reward",
    "verifiers_reward",
    "verl_compute_score",
    "verl_reward_manager",
]
