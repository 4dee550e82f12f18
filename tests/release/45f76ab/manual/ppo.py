"""The examples of docs/ppo.md."""

from tests.release.manual import check_calls

check_calls(r"""
from rl_rewards import Verifier
from rl_rewards.trainers import ppo_reward_model

reward_model = ppo_reward_model(Verifier(), tokenizer, references="problems.jsonl")
""")
