"""Compares the box or the point in the policy's reply with the reference's."""

from rl_rewards.rewards.grounding.grounding import Grounding

__all__ = ["Grounding"]
