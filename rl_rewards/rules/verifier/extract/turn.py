"""The part of a reply that is meant as its answer to this question."""

import re

from rl_rewards.rules.verifier.limits import MAX_REPLY

# <think> is gone by now. These are other model families' ways to write it.
_THOUGHTS = {
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
_NEXT_QUESTION = re.compile(r"\n(?:Human|User|Question|Problem):")
_ANSWERED = re.compile(r"boxed\{[^}]|\n#### [-\d]|final answer is|</answer>")


def own_answer(reply: str) -> str:
    """Without thinking, and without the further questions that a base model makes up and answers."""
    if "<" in reply or "THINK]" in reply:
        for opening, closing in _THOUGHTS.items():
            reply = reply.rpartition(closing)[2].partition(opening)[0].strip()
    reply = reply[-MAX_REPLY:]
    answered = _NEXT_QUESTION.search(reply) and _ANSWERED.search(reply)
    following = answered and _NEXT_QUESTION.search(reply, answered.end())
    return reply[: following.start()].rstrip() if following else reply
