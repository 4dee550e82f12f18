"""A reward for ms-swift: --external_plugins /path/to/swift_reward.py --reward_funcs rl_rewards"""

from swift.rewards import orms

from rl_rewards import load
from rl_rewards.trainers import swift_reward

reward = load("verifier")  # or the absolute path of your config
orms["rl_rewards"] = swift_reward(reward)
