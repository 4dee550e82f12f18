"""Runs the policy's SQL query and compares its rows with those of the reference query."""

from rl_rewards.rewards.sql.sql import Sql

__all__ = ["Sql"]
