"""A reward for slime. With this folder on PYTHONPATH, add to your launch script:

--custom-rm-path slime_reward.custom_rm --label-key answer

Add --group-rm too if the reward compares a group's samples, or can mask one.
"""

from rl_rewards import load
from rl_rewards.trainers import slime_reward

reward = load("verifier")  # or the absolute path of your config
custom_rm = slime_reward(reward)
