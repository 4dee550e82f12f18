"""Checks a reply's final answer against a reference.

`extract` finds the answer's text, `parse` turns the text into a tree, and `compare` compares two trees.
"""

from rl_rewards.rewards.verifier.reference import reference_answers
from rl_rewards.rewards.verifier.verifier import Verifier

__all__ = ["Verifier", "reference_answers"]
