"""Checks a final answer against a reference."""

from rl_rewards.rules.verifier.verifier import Verifier, reference_answers

__all__ = ["Verifier", "reference_answers"]
