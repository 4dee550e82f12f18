"""A reward for verl: reward.custom_reward_function.path=/path/to/verl_reward.py"""

from rl_rewards import Verifier
from rl_rewards.trainers import verl_compute_score

# The recipe's model does not think. If your chat template opens the reply with <think>, set prefill to that.
# For a config, use load("/absolute/path/to/reward.yaml"), with `prefill` among its keys.
reward = Verifier(prefill="")
compute_score = verl_compute_score(reward, asynchronous=True)
