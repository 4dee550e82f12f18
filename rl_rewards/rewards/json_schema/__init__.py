"""Checks that the policy's reply is JSON that fits a schema."""

from rl_rewards.rewards.json_schema.reward import Json

__all__ = ["Json"]
