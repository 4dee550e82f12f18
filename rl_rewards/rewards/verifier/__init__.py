"""Checks a reply's final answer against a reference.

`extract` finds the answer's text, `parse` turns the text into a tree, and `compare` compares two trees. The
parser is our own because tokens depend on their context: `m` is a metre or a variable.

With a change, add cases to `values.txt` (boxed answers), `replies.txt` or `kinds.txt` in
tests/rewards/verifier. After a change to the parser, run `fuzz.py` from that folder too.
"""

from rl_rewards.rewards.verifier.reference import reference_answers
from rl_rewards.rewards.verifier.verifier import Verifier

__all__ = ["Verifier", "reference_answers"]
