"""Exact match and token F1 for question answering.

`references` reads a row's accepted answers, `readings` finds the reply's, and `compare` compares the two.
"""

from rl_rewards.rewards.short_answer.short_answer import ShortAnswer

__all__ = ["ShortAnswer"]
