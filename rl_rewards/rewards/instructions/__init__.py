"""Checks a reply against verifiable instructions."""

from rl_rewards.rewards.instructions.instructions import Instructions

__all__ = ["Instructions"]
