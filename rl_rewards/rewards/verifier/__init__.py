"""Checks a final answer against a reference: `extract` finds it, `parse` reads it, `compare` judges it."""

from rl_rewards.rewards.verifier.reference import reference_answers
from rl_rewards.rewards.verifier.verifier import Verifier

__all__ = ["Verifier", "reference_answers"]
