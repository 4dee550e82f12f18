"""A reward for a verifiers task. In the task's config, set

rewards.correct.fn = "/path/to/verifiers_reward.py:correct"
"""

from rl_rewards import load
from rl_rewards.trainers import verifiers_reward

reward = load("verifier")  # or the absolute path of your config
correct = verifiers_reward(reward)
