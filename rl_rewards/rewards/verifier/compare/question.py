"""What the question adds to a comparison."""

import re

from rl_rewards.rewards.verifier.compare.equations import assignments
from rl_rewards.rewards.verifier.limits import MAX_STATEMENT
from rl_rewards.rewards.verifier.parse.grammar import read
from rl_rewards.rewards.verifier.words import SCALES

_CALCULATION = re.compile(
    r"[\w)}](?:[-+*/×÷^]|\\times|\\cdot|\\div)(?!\{\\(?:text|math|circ)|\\(?:text|math|circ))[\w({\\]|\d!|\d[a-z].*[<>=]"
)
_FRACTION = re.compile(r"-?\d+/\d+")
_SCALE = re.compile(rf"(?i)({'|'.join(SCALES)})s?\b")
_ASKS_IN = re.compile(rf"\b(?:how many|number of|in) ({'|'.join(SCALES)})")
_ASKS_FOR = re.compile(r"(?i)(?:find|compute|evaluate|determine|whatis|valueof|求)(?:\\\()?$")
_CONSTANT = re.compile(r"\+ ?([cC])[$ ]*$")  # of integration, in either case
_GOES_ON = re.compile(r"[-+*/^=\d]")
_WANTS_A_RANGE = re.compile(
    r"(?i)interval|inequality|\brange\b|domain|(?:in|de)creasing|converge|区间|范围|解集|solve[^=]*(?:[<>≤≥]|\\[lg][eqt])"
)


def as_asked(answer: str, reference: str, question: str) -> str:
    """The reference as the question means it: 5 is 5 dozen after "How many dozen?"."""
    if (constant := _CONSTANT.search(reference[-20:])) and (given := _CONSTANT.search(answer[-20:])):
        reference = given[1].join(reference.rsplit(constant[1], 1))
    if "=" in reference and "=" not in answer:  # x + y = 8 is 8 after "Find x + y"
        name, _, value = reference.replace("$", "").partition("=")
        asked = _without_spaces(question[-MAX_STATEMENT:])
        _, found, rest = asked.rpartition(_without_spaces(name) or "=")
        if found and _ASKS_FOR.search(asked[: -len(found + rest)][-12:]) and not _GOES_ON.match(rest):
            return value
    scale = _SCALE.search(answer)
    if (
        scale
        and scale[1].lower() in _ASKS_IN.findall(question[-200:].lower())
        and not _SCALE.search(reference)
    ):
        return f"{reference} {scale[1]}"
    return reference


def misses_the_question(answer: str, reference: str, question: str) -> str:
    """Why an answer that equals the reference is still wrong; else ""."""
    if _restates(answer, reference, question):
        return "it restates the question"
    if "," in reference and _WANTS_A_RANGE.search(question[-MAX_STATEMENT:]):
        given, expected = read(answer), read(reference)
        is_pair = expected and expected.kind == "()" and len(expected.args) == 2
        if (
            is_pair
            and given
            and given.kind == "list"
            and not (assignments(given) or re.search(r"[<>]|\\[lg]", answer))
        ):
            return "it gives two values for an interval"
    return ""


def _restates(answer: str, reference: str, question: str) -> bool:
    """True of "3 + 4" for "What is 3 + 4?" and of "(x+1)^2" for "Expand (x+1)^2"."""
    answer = _without_spaces(answer)
    if not _CALCULATION.search(answer[:200]) or answer not in _without_spaces(question):
        return False
    if _FRACTION.fullmatch(answer) and not reference.lstrip("-").isdigit():
        return False
    return _symbols(answer) not in map(_symbols, [reference, *reference.split("=")])


def _without_spaces(text: str) -> str:
    return "".join(text.replace("$", "").split())


def _symbols(text: str) -> list[str]:
    """Its digits and variables, which are the same in x + 1 and 1 + x."""
    return sorted(re.findall(r"[\da-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", text)))
