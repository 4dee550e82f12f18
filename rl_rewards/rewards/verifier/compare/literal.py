"""Compares the answers that must not be worked out as mathematics: names, ranges and sequences."""

import re

from rl_rewards.rewards.verifier.compare.answers import SAME_TEXT, Verdict, compare
from rl_rewards.rewards.verifier.compare.values import Tolerance
from rl_rewards.rewards.verifier.limits import MAX_ANSWER, cached
from rl_rewards.rewards.verifier.parse.notation import canonical_text, normalize
from rl_rewards.rewards.verifier.parse.parser import parse

_BETWEEN_NAMES = re.compile(r"\s*(?:[,;]\s*(?:and\b)?|\band\b|&)\s*")
_DASH = re.compile(r"(?<=[^\s,])\s*-+\s*")
_DASH_OR_COMMA = re.compile(rf"{_DASH.pattern}|, ")  # A score may list several sets: 7-5, 6-3.
_DASH_OR_WORD = re.compile(rf"{_DASH_OR_COMMA.pattern}|\s+(?:to|through|until|and)\s+|[至到~]")
# This quick test rules out most formulas.
_MAY_BE_RANGE = re.compile(r"(?=.{3,200}$)(?:\W|\\text)*\d[^()=]*[-‐-―−－].*\d.*")
_OPENS_RANGE = re.compile(r"(?i)^(?:from|between|pages?|pp\.) ")
_RANGE_PART = re.compile(r"-?[$€£]?\d(?:[\d,.:/]*\d)?([^\d,;]*)")  # The group is what follows the number.
_QUOTED_ITEM = re.compile(r"""(?<![^\s,\[])(['"])([^'"]*)\1(?![^\s,\]])""")


def compare_names(answer: str, reference: str, in_order: bool = False) -> Verdict:
    """Compare words. Several names may come in any order, unless a number makes them one date or title."""
    if canonical_text(answer) == canonical_text(reference):
        return SAME_TEXT
    if len(answer) <= MAX_ANSWER and (in_order or not re.search(r"\d", reference)):
        given, expected = _names_in(answer), _names_in(reference)
        if given == expected or (not in_order and sorted(given) == sorted(expected)):
            return Verdict(True, "the same names")
    return Verdict(False, "the text differs")


def _names_in(text: str) -> list[str]:
    return [canonical_text(name) for name in _BETWEEN_NAMES.split(normalize(text))]


@cached
def range_parts(reference: str) -> tuple[str, ...]:
    """Return the numbers of "1914–1918" or "3-2", or nothing for any other reference.

    A stored answer is a result, so a dash between two plain numbers is no subtraction still to be done.
    """
    if not _MAY_BE_RANGE.fullmatch(reference):
        return ()
    text = normalize(reference)
    parts = _DASH_OR_COMMA.split(text)
    matches = [_RANGE_PART.fullmatch(part) for part in parts]
    if not _DASH.search(text) or not all(matches):
        return ()
    *endings, last_ending = (match[1] for match in matches if match)
    if all(ending == last_ending for ending in endings):  # as in "3-2" or "1980s-1990s"
        return tuple(parts)
    # Only the last number may have the unit, as in "10-20 years". But 3-2i is a value.
    last = None if any(endings) else parse(parts[-1])
    return tuple(parts) if last and last.kind in ("quantity", "time") else ()


def compare_range(answer: str, reference: str, tolerance: Tolerance) -> Verdict:
    expected = range_parts(reference)
    given = _DASH_OR_WORD.split(_OPENS_RANGE.sub("", normalize(answer[:MAX_ANSWER])))
    if len(given) == len(expected) and all(
        compare(part, wanted, tolerance).matches for part, wanted in zip(given, expected, strict=True)
    ):
        return Verdict(True, "the same numbers")
    return Verdict(False, "the numbers differ")


def unquoted(text: str) -> str:
    """Return "5, 3" for a list as a program prints it, such as ['5', '3']."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]") and text.count("[") == 1 and len(text) <= MAX_ANSWER:
        text = text[1:-1]
    return _QUOTED_ITEM.sub(r"\2", text) if len(text) <= MAX_ANSWER else text


def compare_sequence(answer: str, reference: str, tolerance: Tolerance, are_names: bool) -> Verdict:
    answer, reference = unquoted(answer), unquoted(reference)
    if are_names:
        return compare_names(answer, reference, in_order=True)
    return compare(answer, reference, tolerance, True)  # The cache takes no keywords.
