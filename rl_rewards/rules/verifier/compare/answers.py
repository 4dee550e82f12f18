"""Comparing the text of an answer with the text of a reference."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rl_rewards.rules.verifier.compare.arithmetic import Calculator, TooMuchWork
from rl_rewards.rules.verifier.compare.structure import Comparison
from rl_rewards.rules.verifier.limits import MAX_ANSWER, cached
from rl_rewards.rules.verifier.parse.grammar import parse, read
from rl_rewards.rules.verifier.parse.notation import as_text
from rl_rewards.rules.verifier.parse.tree import Node, node
from rl_rewards.rules.verifier.words import MAYBE

_WORKING = re.compile(
    rf"(?s)(?!.*(?:\b(?:or|and|not|if|else|otherwise)\b|{MAYBE}|[<>!]=|, ))[^=]+(?:=[^=]+)*=([^=]+)"
)


class Verdict(NamedTuple):
    matches: bool
    why: str


_TOO_MUCH_WORK = Verdict(False, "too much work to evaluate")


@cached
def compare(answer: str, reference: str, tolerance: float) -> Verdict:
    if answer == reference:
        return Verdict(True, "the same text")
    if answer.isdigit() and reference.isdigit() and (answer + reference).isascii():
        same = answer.lstrip("0") == reference.lstrip("0")
        return Verdict(same, "the same value" if same else "the values differ")
    given, expected = read(answer), read(reference)
    if given is None and expected and len(answer) < MAX_ANSWER and (working := _WORKING.fullmatch(answer)):
        given = read(working[1])  # what it comes to is enough
    if given is None or expected is None:
        same = as_text(answer) == as_text(reference) != ""
        unread = "reference" if expected is None else "answer"
        return Verdict(same, "the same text" if same else f"the text differs, and the {unread} is no formula")
    with Calculator() as calculator, suppress(TooMuchWork):
        comparison = Comparison(calculator, tolerance)
        if comparison.same(_with_counter_of(expected, given), expected):
            return Verdict(True, "the same value")
        why = "the text differs" if expected.kind == "text" else comparison.why
        # One side at a time may be read literally. With both, 100,200 would equal 200,100.
        for left, right in ((parse(answer, True), expected), (given, parse(reference, True))):
            if left and right and (left, right) != (given, expected) and comparison.same(left, right):
                return Verdict(True, "the same value")
        return Verdict(False, why)
    return _TOO_MUCH_WORK


def _with_counter_of(reference: Node, answer: Node) -> Node:
    """A family of angles may be counted by either letter: nπ is kπ."""
    counters = {node("symbol", "n"), node("symbol", "k")}
    if node("pi") not in reference.walk():
        return answer
    own, theirs = counters & answer.variables(), counters & reference.variables()
    return answer.replace(*own, *theirs) if len(own) == len(theirs) == 1 else answer


def matches_any(answer: str, references: Sequence[str], tolerance: float) -> bool:
    for reference in references:
        verdict = compare(answer, reference, tolerance)
        if verdict.matches or verdict == _TOO_MUCH_WORK:
            return verdict.matches
    return False
