"""Comparing the text of an answer with the text of a reference."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rl_rewards.rewards.verifier.compare.arithmetic import Calculator, TooMuchWork
from rl_rewards.rewards.verifier.compare.structure import Comparison
from rl_rewards.rewards.verifier.compare.values import Leeway
from rl_rewards.rewards.verifier.limits import MAX_ANSWER, cached
from rl_rewards.rewards.verifier.parse.grammar import parse, read
from rl_rewards.rewards.verifier.parse.notation import as_text, normalize
from rl_rewards.rewards.verifier.parse.tree import Node, node
from rl_rewards.rewards.verifier.words import MAYBE

_WORKING = re.compile(
    rf"(?s)(?!.*(?:\b(?:or|and|not|if|else|otherwise)\b|{MAYBE}|[<>!]=|, ))[^=]+(?:=[^=]+)*=([^=]+)"
)
_WHOLE = re.compile(r"\$?([0-9]+)(?:\.0+)?\$?")
_SPACE_BY_A_SIGN = re.compile(r" (?=[-+=)}]|\\sqrt|\\pi)|(?<=[-+=({]) ")


class Verdict(NamedTuple):
    matches: bool
    why: str


_TOO_MUCH_WORK = Verdict(False, "too much work to evaluate")


@cached
def compare(answer: str, reference: str, leeway: Leeway) -> Verdict:
    if answer == reference:
        return Verdict(True, "the same text")
    if (digits := _WHOLE.fullmatch(answer)) and (expected_digits := _WHOLE.fullmatch(reference)):
        same = digits[1].lstrip("0") == expected_digits[1].lstrip("0")
        return Verdict(same, "the same value" if same else "the values differ")
    if max(len(answer), len(reference)) <= MAX_ANSWER and _squeezed(answer) == _squeezed(reference) != "":
        return Verdict(True, "the same value")
    given, expected = read(answer), read(reference)
    if given is None and expected and len(answer) < MAX_ANSWER and (working := _WORKING.fullmatch(answer)):
        given = read(working[1])  # what it comes to is enough
    if given is None or expected is None:
        same = as_text(answer) == as_text(reference) != ""
        unread = "reference" if expected is None else "answer"
        return Verdict(same, "the same text" if same else f"the text differs, and the {unread} is no formula")
    if given.kind == expected.kind == "number":  # in no other reading: 250,250 is not 250 twice
        return Verdict(given == expected, "the same value" if given == expected else "the values differ")
    with Calculator() as calculator, suppress(TooMuchWork):
        comparison = Comparison(calculator, leeway)
        if comparison.same(_with_counter_of(expected, given), expected):
            return Verdict(True, "the same value")
        why = "the text differs" if expected.kind == "text" else comparison.why
        # One side at a time may be read literally. With both, 100,200 would equal 200,100.
        for left, right in ((parse(answer, True), expected), (given, parse(reference, True))):
            if left and right and (left, right) != (given, expected) and comparison.same(left, right):
                return Verdict(True, "the same value")
        return Verdict(False, why)
    return _TOO_MUCH_WORK


def _squeezed(text: str) -> str:
    """Most right answers differ from their reference only in typography, and need no parsing."""
    return _SPACE_BY_A_SIGN.sub("", normalize(text))


def _with_counter_of(reference: Node, answer: Node) -> Node:
    """A family of angles may be counted by either letter: nπ is kπ."""
    counters = {node("symbol", "n"), node("symbol", "k")}
    if node("pi") not in reference.walk():
        return answer
    own, theirs = counters & answer.variables(), counters & reference.variables()
    return answer.replace(*own, *theirs) if len(own) == len(theirs) == 1 else answer


def matches_any(answer: str, references: Sequence[str], leeway: Leeway) -> bool:
    for reference in references:
        verdict = compare(answer, reference, leeway)
        if verdict.matches or verdict == _TOO_MUCH_WORK:
            return verdict.matches
    return False


def is_one_value(first: str, second: str) -> bool:
    """Whether the second only says the first again: in another form, in another unit, or rounded."""
    return (
        compare(f"{first} or {second}", first, Leeway()).matches or compare(second, first, Leeway()).matches
    )
