"""The answer of a reply that marks none: what its closing statement says."""

from collections.abc import Sequence
from itertools import groupby

import regex

from rl_rewards.rules.verifier.extract.prose import (
    Kind,
    Mark,
    NoAnswer,
    has_digits,
    sentence_end,
    sentence_start,
    value_at,
    values_in,
)
from rl_rewards.rules.verifier.extract.stance import CORRECTS
from rl_rewards.rules.verifier.limits import MAX_STATEMENT

_IS = r"\b(?:is|are|was|were|be|equals?|equal to)\b|(?<=\b(?:it|that))['’]s\b|[是为]"
_VERB = regex.compile(rf"(?i){_IS}")
_PRESENTED = regex.compile(  # (?r) reads backwards from a value
    rf"(?ir)(?<!\bthat (?=are|have)|\bto (?=make))(?:{_IS}|[=≈:：得选有]|等于|"
    r"\b(?:gets?|gives?(?: us)?|makes?|ha(?:s|ve|d)|yields?|choose|select|"
    r"pick|go with|matches|corresponds to|comes to|total of|(?<=\bnot .{1,20})but)\b)"
    r"(?:[\s:：*$]|\b(?:about|approximately|exactly|only|just|now|therefore|thus|not|the)\b)*"
)
_CONFIRMED = regex.compile(
    r"(?i) (?:is|are) (?:the )?(?:correct|right|best|(?:final )?answer|result)|是?正确"
)
_OPENS_CLAUSE = regex.compile(r"(?ir)(?:^|[.!?。\n,]|\bso)[ *]{0,9}")
_OPENS_LINE = regex.compile(r"(?<=(?:^|\n)[ *-]{0,9})")
_AFTER_SO = regex.compile(r"(?i)(?<=\b(?:so|thus|hence|therefore),? )")
_AS_OPTION = regex.compile(r"(?i)\(.\)|option|choice|项|\\text")
_IN_EQUATION = regex.compile(r" ?&?=")
_GOES_ON = regex.compile(r"(?<!\)) [a-z]")  # "Option A ignores friction"
_ASIDE = regex.compile(
    r"(?i)(?:\b(?:because|since|when|if|after|given|at(?= \W{0,2}(?:[a-z] ?=|$)))\b|\(|当且仅当|此时)"
    r"(?!.*(?:, |\b(?:so|thus|therefore|then)\b))"
)
_LAST_SO = regex.compile(r"(?ir), (?:and )?(?:so|thus|therefore|hence)\b")
_CIRCUMSTANCE = regex.compile(
    r"(?i)(?<=\b(?:in|over|after|for|from|within|during|across|by \w+ing)(?: all)?(?: the)? )"
)
_BRACKETED = regex.compile(r"(?<= \([^()\n]{0,80})")
_PREMISE = regex.compile(r"(?i)(?<=\b(?:since|because|as|when|if) )(?:\$[^$]+\$|\\\([^,]+\\\)), +")
_POSTSCRIPT = regex.compile(r"(?i)\W*(?:check|verification|note)\**:")
_SMALL_TALK = regex.compile(r"(?i)\W*(?:I hope|hope|let me know|feel free|thank|please|good luck)")
_NUMBERING = regex.compile(
    r"(?i)(?<=(?:^|\n)[ #*]{0,9})\d+[.)] +[^\s\d]|(?<=\b(?:step|case|part|question) )\d"
)
_NUMBER = regex.compile(r"\d+(?:[.,]\d+)*")
_MAX_AFTERWORD = 100  # characters that may follow the closing statement
_MAX_VALUES = 40  # the last ones


def stated(text: str, kinds: Sequence[Kind], question: str, start: int = 0) -> list[Mark]:
    """The values that the last sentences put forward, in order."""
    if len(text) - start > MAX_STATEMENT:
        start = sentence_end(text, len(text) - MAX_STATEMENT)
    question = question[-MAX_STATEMENT:]
    body, _, last_line = text.rpartition("\n")
    if len(body) > start and _POSTSCRIPT.match(last_line) and not CORRECTS.search(last_line):
        text = body.rstrip()
    for kind in kinds:
        if kind == "text":
            return _last_words(text, start, question)
        found = [_without_premise(text, value) for value in list(values_in(text, start, kind))[-_MAX_VALUES:]]
        values = [value for value in found if _may_answer(text, value)]
        sentences = groupby(values, lambda value: sentence_start(text, value.start))
        marks = [mark for at, group in sentences for mark in _results(text, at, list(group), question)]
        if kind == "choice":
            marks = _without_listed_options(text, marks)
        if marks and (kind != "math" or len(text) - sentence_end(text, marks[-1].end) < _MAX_AFTERWORD):
            return marks
    return []


def is_presented(text: str, value: Mark) -> bool:
    """Whether the words around it offer it as a result: "is 7", "we get 7", "B is correct"."""
    before = _PRESENTED.match(text, max(0, value.start - 40), value.start)
    return bool(
        before
        or "=" in value.answer
        or _CONFIRMED.match(text, value.start + len(value.answer))
        or _CONFIRMED.match(text, value.end)
    )


def _without_premise(text: str, value: Mark) -> Mark:
    """The second formula of "Since $x > 0$, $x = 4$"."""
    if premise := _PREMISE.match(text, value.start, value.end):
        return value._replace(start=premise.end(), answer=value.answer[len(premise[0]) :])
    return value


def _may_answer(text: str, value: Mark) -> bool:
    if value.answer.endswith(("=", "+", "-", "/")) or _NUMBERING.match(text, value.start):
        return False
    if value.kind == "choice" and _names_a_point(text, value):
        return False
    if (value.kind == "math" and has_digits(value.answer)) or is_presented(text, value):
        return True
    if value.kind == "yes/no":
        return bool(_OPENS_CLAUSE.match(text, 0, value.start))
    alone = not _GOES_ON.match(text, value.end) if value.kind == "choice" else value.end >= len(text) - 1
    return alone and bool(_OPENS_LINE.match(text, value.start) or _AFTER_SO.match(text, value.start))


def _names_a_point(text: str, letters: Mark) -> bool:
    """Whether letters are part of a formula, as in "$R = 2 D$" or "the area of $ABC$ is 4"."""
    written = text[letters.start : letters.end]
    if _AS_OPTION.search(written):
        return False
    in_formula = "$" in written or text.count("$", text.rfind("\n", 0, letters.start) + 1, letters.start) % 2
    goes_on = letters.end < len(text) - 2 and not _CONFIRMED.match(text, letters.end)
    return bool(_IN_EQUATION.match(text, letters.end) or (in_formula and goes_on))


def _results(text: str, start: int, values: list[Mark], question: str) -> list[Mark]:
    """Of a sentence's values, the results rather than what they were worked out from."""
    sentence = text[start : sentence_end(text, values[-1].end)].strip()
    if sentence.endswith(("?", "？")):
        return []
    if len(sentence) <= len(values[0].answer) + 4:
        return values[:1]
    if sentence.rstrip(".") in question:
        return []
    given = set(_NUMBER.findall(question))
    new = [value for value in values if not given.issuperset(_NUMBER.findall(value.answer) or [""])]
    so = _LAST_SO.search(text, start, values[-1].start)
    if so and any(value.start > so.end() and has_digits(value.answer) for value in new):
        values, new = ([value for value in group if value.start > so.end()] for group in (values, new))
    if results := [value for value in values if is_presented(text, value)]:
        results = [value for value in results if has_digits(value.answer)] or results
        aside = _ASIDE.search(text, results[0].end, results[-1].start)  # it is 7, because 14 / 2 is 7
        return [value for value in results if not aside or value.end <= aside.start()]
    new = [value for value in new if _NUMBER.search(value.answer)] or new
    for lesser in (_BRACKETED, _CIRCUMSTANCE):  # she sold 72 in 2 months (48 at first)
        new = [value for value in new if not lesser.match(text, value.start)] or new
    return new


def _without_listed_options(text: str, marks: list[Mark]) -> list[Mark]:
    """A reply that goes through the options, one a line, does not choose by that."""
    listed = [mark for mark in marks if _OPENS_LINE.match(text, mark.start)]
    if len({mark.answer for mark in listed}) < 2:
        return marks
    if listed[-1] == marks[-1] and "\n" not in text[listed[-1].end :]:
        is_bare = listed[-1].end >= len(text) - 1
        if is_bare and len(text[listed[-2].end : listed[-1].start].strip()) > 1:
            return listed[-1:]  # a letter by itself, below the list
        raise NoAnswer("it lists options without choosing")
    return [mark for mark in marks if mark not in listed]


def _last_words(text: str, start: int, question: str) -> list[Mark]:
    """What follows the last "is" of a sentence, or what precedes it if the rest was in the question."""
    known = _words(question) | {"it", "that", "the", "answer", "correct", "so"}
    marks = []
    for sentence in _sentences(text, start)[-2:]:
        verbs = list(_VERB.finditer(text, sentence.start, sentence.end))
        claim = value_at(text, verbs[-1].end(), ["text"]) if verbs else sentence
        if claim and verbs and _words(claim.answer) <= known:
            subject = text[sentence.start : verbs[-1].start()].strip()
            claim = claim if _words(subject) <= known else Mark(sentence.start, claim.end, subject, "text")
        if claim and not text.startswith(("?", "？"), sentence.end):
            marks.append(claim)
    return marks


def _sentences(text: str, start: int) -> list[Mark]:
    """Each up to its first aside."""
    sentences = []
    while start < len(text):
        sentence = value_at(text, start, ["text"])
        if sentence and not _SMALL_TALK.match(sentence.answer):
            sentences.append(sentence)
        start = sentence_end(text, sentence.end if sentence else start)
    return sentences


def _words(text: str) -> set[str]:
    return set(regex.findall(r"\w+", text.lower()))
