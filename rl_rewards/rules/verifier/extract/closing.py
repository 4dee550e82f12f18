"""The answer of a reply that marks none: what its closing statement says."""

from collections.abc import Sequence
from itertools import groupby

import regex

from rl_rewards.rules.verifier.extract.prose import (
    Kind,
    Mark,
    has_digits,
    sentence_end,
    sentence_start,
    value_at,
    values_in,
)
from rl_rewards.rules.verifier.limits import MAX_STATEMENT

_IS = r"\b(?:is|are|was|were|be|equals?|equal to)\b|(?<=\b(?:it|that))['’]s\b|[是为]"
_VERB = regex.compile(rf"(?i){_IS}")
# Read backwards from a value: the words that present it as a result.
_PRESENTED = regex.compile(
    rf"(?ir)(?:{_IS}|\b(?:gets?|gives?(?: us)?|makes?|ha(?:s|ve)|yields?|choose|select|pick|go with|matches|"
    r"corresponds to|total of)\b|[=≈:：得选有]|等于|>>)"
    r"(?:[\s:：*$]|\b(?:about|approximately|exactly|only|just|now|therefore|thus|not|the)\b)*"
)
_CONFIRMED = regex.compile(
    r"(?i)[^.\n]{0,40}? is (?:the )?(?:correct|right|best|(?:final )?answer|result|solution)|是?正确"
)
_ASIDE = regex.compile(r"(?i)\b(?:because|since|when|if|after|given)\b|\(")
_SMALL_TALK = regex.compile(r"(?i)\W*(?:I hope|hope|let me know|feel free|thank|please|good luck)")
_NUMBERING = regex.compile(
    r"(?i)(?<=(?:^|\n)[\s#*]*)\d+[.)] +\S|(?<=\b(?:step|case|part|question|problem) )\d"
)
_MAX_AFTERWORD = 300  # characters without a value that may follow the closing statement


def stated(text: str, kinds: Sequence[Kind], question: str) -> list[Mark]:
    """The value that each of the last sentences puts forward, in order."""
    start = 0 if len(text) <= MAX_STATEMENT else sentence_end(text, len(text) - MAX_STATEMENT)
    for kind in kinds:
        if kind == "text":
            return _last_words(text, start, question)
        values = [value for value in values_in(text, start, kind) if _may_answer(text, value)]
        sentences = groupby(values, lambda value: sentence_start(text, value.start))
        marks = [mark for at, group in sentences if (mark := _main_value(text, at, list(group), question))]
        if kind == "choice" and len({m.answer for m in marks if _opens_line(text, m)}) > 1:
            marks = [mark for mark in marks if not _opens_line(text, mark)]  # it goes through the options
        if marks and (kind != "math" or len(text) - marks[-1].end < _MAX_AFTERWORD):
            return marks
    return []


def is_presented(text: str, value: Mark) -> bool:
    return bool(
        _PRESENTED.match(text, max(0, value.start - 40), value.start) or _CONFIRMED.match(text, value.end)
    )


def _may_answer(text: str, value: Mark) -> bool:
    if value.kind == "math":
        if value.answer.endswith(("=", "+", "-", "/")) or _NUMBERING.match(text, value.start):
            return False
        if has_digits(value.answer):
            return True
    if value.kind == "yes/no":
        return (
            is_presented(text, value)
            or regex.match(r"(?i)(?<=(?:^|[.!?。\n,]|\bso)[\s*]*)", text, pos=value.start) is not None
        )
    alone = _opens_line(text, value) and (value.kind == "choice" or value.end >= len(text) - 1)
    if (
        value.kind == "choice"
        and alone
        and regex.match(r" [a-z]", text, pos=value.end)
        and value.answer[-1] != ")"
        and not value.answer.startswith("(")
    ):
        alone = False  # "Option A ignores friction"
    return alone or is_presented(text, value) or "=" in value.answer


def _opens_line(text: str, value: Mark) -> bool:
    return not text[max(0, value.start - 8) : value.start].rpartition("\n")[2].strip(" *-")


def _main_value(text: str, start: int, values: list[Mark], question: str) -> Mark | None:
    """Of a sentence's values, the result rather than what it was worked out from."""
    sentence = text[start : sentence_end(text, values[-1].end)].strip()
    bare = len(sentence) <= values[-1].end - values[0].start + 5 and len(values) == 1
    if sentence.endswith(("?", "？")) or (not bare and sentence.rstrip(".") in question):
        return None
    results = [value for value in values if is_presented(text, value) or "=" in value.answer]
    if bare or results:
        results = [value for value in results if has_digits(value.answer)] or results or values
        aside = _ASIDE.search(text, results[0].end, results[-1].start)  # it is 7, because 14 / 2 is 7
        if aside and not regex.search(
            r"\b(?:so|thus|therefore|then)\b", text[aside.end() : results[-1].start]
        ):
            results = [value for value in results if value.end <= aside.start()]
        return results[-1]
    given = set(_numbers(question))
    return next(
        (value for value in reversed(values) if not given.issuperset(_numbers(value.answer) or ["?"])), None
    )


def _numbers(text: str) -> list[str]:
    return regex.findall(r"\d+(?:[.,]\d+)*", text[-MAX_STATEMENT:])


def _last_words(text: str, start: int, question: str) -> list[Mark]:
    """What follows the last "is" of the last sentence; what precedes it if the rest was in the question."""
    sentences = [value for value in _sentences(text, start) if not _SMALL_TALK.match(value.answer)]
    marks = []
    for sentence in sentences[-2:]:
        verbs = list(_VERB.finditer(text, sentence.start, sentence.end))
        predicate = value_at(text, verbs[-1].end(), ["text"]) if verbs else sentence
        if (
            predicate
            and verbs
            and _words(predicate.answer) <= _words(question) | {"the", "answer", "correct"}
        ):
            subject = text[sentence.start : verbs[-1].start()].strip()
            if not _words(subject) <= _words(question) | {"it", "that", "the", "answer", "so"}:
                predicate = Mark(sentence.start, predicate.end, subject, "text")
        if predicate and not text.startswith(("?", "？"), sentence.end):
            marks.append(predicate)
    return marks


def _sentences(text: str, start: int) -> list[Mark]:
    """Each up to its first aside."""
    sentences = []
    while start < len(text):
        if sentence := value_at(text, start, ["text"]):
            sentences.append(sentence)
        start = sentence_end(text, sentence.end if sentence else start)
    return sentences


def _words(text: str) -> set[str]:
    return set(regex.findall(r"\w+", text[-MAX_STATEMENT:].lower()))
