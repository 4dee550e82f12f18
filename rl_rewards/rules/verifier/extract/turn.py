"""The part of a reply that is meant as its answer to this question."""

import re

from rl_rewards.rules.verifier.limits import MAX_REPLY

_NEXT_QUESTION = re.compile(r"\n(?:Human|User|Question|Problem):")
_ANSWERED = re.compile(r"boxed\{[^}]|\n#### [-\d]|final answer is|</answer>")


def own_answer(reply: str) -> str:
    """Without the further questions that a base model makes up and answers."""
    reply = reply[-MAX_REPLY:]
    answered = _NEXT_QUESTION.search(reply) and _ANSWERED.search(reply)
    following = answered and _NEXT_QUESTION.search(reply, answered.end())
    return reply[: following.start()].rstrip() if following else reply
