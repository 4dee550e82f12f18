"""Words in front of an equation, as in "the line x = 3", which would otherwise pass for its name."""

from itertools import takewhile

from rl_rewards.rewards.verifier.parse.tokens import RELATIONS, Token
from rl_rewards.rewards.verifier.parse.tree import Unreadable

_DOUBTS = {"not", "never", "no", "if", "unless", "except", "maybe", "perhaps", "possibly", "wrong"}
_ENDS_A_SIDE = (*RELATIONS, ",", ";", "or", "word", "end")


def description_length(tokens: list[Token]) -> int:
    """How many of the first tokens only describe an equation that follows; else 0."""
    words = list(takewhile(lambda token: token.kind == "word" or token.value == "a", tokens))
    if not words or words[-1].kind != "word":
        words = words[:-1]
    rest = tokens[len(words) :]
    if rest and rest[0].kind == "=":  # directrix: x = 3
        rest = rest[1:]
    left = list(takewhile(lambda token: token.kind not in _ENDS_A_SIDE, rest))
    symbols = {token.value for token in left if token.kind == "symbol"}
    is_formula = symbols & {"x", "y"} or (symbols and len(left) == 1)
    if not (words and is_formula and len(rest) > len(left) and rest[len(left)].kind in RELATIONS):
        return 0
    if any(word.value.lower() in _DOUBTS for word in words):
        raise Unreadable
    return len(tokens) - len(rest)
