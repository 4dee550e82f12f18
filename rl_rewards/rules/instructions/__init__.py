"""Checking a reply against verifiable instructions."""

from rl_rewards.rules.instructions.instructions import Instructions

__all__ = ["Instructions"]
