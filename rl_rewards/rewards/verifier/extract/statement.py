"""Finds the value that a sentence states as its result, when no marker points at one."""

import re
from collections.abc import Callable, Sequence

import regex

from rl_rewards.rewards.verifier.extract.spans import (
    Reply,
    Span,
    find_veto,
    sentence_end,
    value_at,
    values_in,
)
from rl_rewards.rewards.verifier.limits import MAX_AFTERWORD, MAX_STATEMENT, MAX_VALUES
from rl_rewards.rewards.verifier.words import ENGLISH_NUMBER

_IS = r"\b(?:is|are|was|were|be|equals?|equal to)\b|(?<=\b(?:it|that))['’]s\b|[是为]"
_IS_VERB = regex.compile(rf"(?i){_IS}")
# "is", "= ", "gives us about", "a total of"
_INTRODUCES_RESULT = (
    rf"(?<!\bthat (?=are|have)|\bto (?=make))(?:{_IS}|[=≈:：得选有]|等于|\b(?:gets?|gives?(?: us| me)?|makes?"
    r"|ha(?:s|ve|d)|yields?|leav(?:es|ing)|choose|select|pick|go with|matches|corresponds to|comes to"
    r"|total of|but)\b)"
    r"(?:[\s:：*$]|\b(?:about|approximately|exactly|only|just|now|therefore|thus|not|the)\b){0,9}"
)

# The next five patterns are matched at the start of a value, and mostly look behind it.
# "we get 7", "B is correct"
_PRESENTED = regex.compile(
    rf"(?i)(?<={_INTRODUCES_RESULT})|[^\n.]{{0,9}}?(?: (?:is|are) (?:the )?(?:correct|right|best)|正确)"
)
# "So 7", or a value after a comma or at the start of a sentence
_STARTS_CLAUSE = regex.compile(r"(?i)(?<=(?:^|[.!?。\n,]|\b(?:so|thus|hence|therefore))(?:[ *-]|\\\(){0,9})")
# "because she has 7", "(with 7", "out of 7"
_IN_SIDE_CLAUSE = regex.compile(
    r"(?i)(?<=(?:\b(?:because|since|when|if|assuming|given|at(?= \W{0,2}[a-z] ?=))\b|当且仅当|此时)"
    r"(?:(?!, |\b(?:so|then)\b)[^.\n]){0,200}| \([^()\n]{0,80}|\bout of (?:the )?)"
)
# "she sold them in 2 months"
AFTER_PREPOSITION = regex.compile(
    r"(?i)(?<=\b(?:in|over|after|for|from|within|during|across|(?<!total )of|by \w+ing)(?: all)?(?: the)? )"
)
# "2. Add them", "step 2"
_NUMBERING = regex.compile(
    r"(?i)(?<=(?:^|\n)[ #*]{0,9})\d+[.)] +[^\s\d]|(?<=\b(?:step|case|part|question) )\d"
)

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# A number in any form: 7, ½, \pi, "seven". "One" is too often a pronoun.
_NUMERAL = regex.compile(
    rf"[\d\p{{No}}π∞∅]|\\(?:pi|infty|emptyset|frac|sqrt)|\b(?!one\b)(?i:{ENGLISH_NUMBER})"
)
# The flag (?r) searches backwards, so these two patterns find the last match.
_LAST_SO = regex.compile(r"(?ir), (?:and )?(?:so|thus|therefore|hence)\b")
_LAST_TWO_OPTION_LINES = regex.compile(r"(?rm)(?:^[ *-]*\(?[A-J][.):][^\n]*(?:\n+|\Z)){2}")
_POSTSCRIPT = re.compile(r"(?i)\n\W*(?:check|verif(?:y|ication)|note)\**:(?!.*wrong)")  # "Check: 7 + 1 = 8"
_SMALL_TALK = re.compile(r"(?i)\W*(?:(?:I )?hope|let me know|feel free|thank)")
_FILLER_WORDS = {"it", "that", "the", "answer", "correct", "so"}


def stated_results(reply: Reply, start: int, end: int) -> list[Span]:
    """Return the results of the last few sentences between two positions, in order."""
    text = reply.text
    if end - start > MAX_STATEMENT:
        start = sentence_end(text, end - MAX_STATEMENT)
    if "choice" in reply.kinds:
        listed = _LAST_TWO_OPTION_LINES.search(text, start, end)
        if listed:
            start = listed.end()  # A reply that goes through the options has not chosen one yet.
    last_line = max(start, text.rfind("\n", start, end))
    if _POSTSCRIPT.match(text, last_line, end):
        end = last_line

    sentences = _statements(reply, start, end)
    for kind in reply.kinds:
        results: list[Span] = []
        for sentence_start, sentence_stop in reversed(sentences):
            if len(results) > 2:
                break
            if not results and kind == "math" and end - sentence_stop > MAX_AFTERWORD:
                break
            values = values_in(text, sentence_start, sentence_stop, kind)[-MAX_VALUES:]
            if kind == "text" and values:
                results = _claim_in(reply, values[0]) + results
            else:
                results = _results_among(reply, values) + results
        if results:
            return results
    return []


def is_presented(text: str, value: Span) -> bool:
    """Return whether the words around a value offer it as a result: "is 7", "we get 7", "B is correct"."""
    return "=" in value.answer or bool(_PRESENTED.match(text, value.start))


def _statements(reply: Reply, start: int, end: int) -> list[tuple[int, int]]:
    """Return the start and end of each sentence, except questions, small talk and copies of the prompt."""
    statements = []
    while start < end:
        stop = min(end, sentence_end(reply.text, start))
        sentence = reply.text[start:stop].strip()
        if sentence and sentence[-1] not in "?？" and not _SMALL_TALK.match(sentence):
            # In multiple choice, a sentence copied from the prompt may be the chosen option.
            is_copied = len(sentence) > 12 and "choice" not in reply.kinds and sentence in reply.question
            if not is_copied:
                statements.append((start, stop))
        start = stop
    return statements


def _results_among(reply: Reply, values: Sequence[Span]) -> list[Span]:
    """Return those of a sentence's values that are results, not the inputs that led to them."""
    text = reply.text
    values = [_without_premise(text, value) for value in values]
    values = [value for value in values if _may_be_result(text, value)]
    if len(values) < 2:
        return values

    # A number that the question or the working has already mentioned is unlikely to be the result.
    working = text[max(0, values[0].start - MAX_STATEMENT) : values[0].start]
    in_question = set() if "choice" in reply.kinds else set(_NUMBER.findall(reply.question[-MAX_STATEMENT:]))
    mentioned = in_question.union(_NUMBER.findall(working))
    # But a reply may repeat its result: that of its last equation, or else the new number it opened with.
    earlier_result = _NUMBER.search(working.rpartition("=")[2])
    if earlier_result and ("=" in working or earlier_result[0] not in in_question):
        mentioned.discard(earlier_result[0])

    # The result comes no earlier than the sentence's last equation and its last ", so".
    equation_starts = [
        value.start
        for value in values
        if "=" in value.answer and not _IN_SIDE_CLAUSE.match(text, value.start)
    ]
    last_so = _LAST_SO.search(text, values[0].start, values[-1].start)
    conclusion_start = max([*equation_starts, last_so.end() if last_so else 0])

    def is_new(value: Span, known: set[str]) -> bool:
        return value.start in equation_starts or not known.issuperset(_NUMBER.findall(value.answer))

    # Each preference narrows the values down, unless no value meets it.
    preferences: tuple[Callable[[Span], object], ...] = (
        lambda value: not find_veto(reply, value),
        lambda value: not _IN_SIDE_CLAUSE.match(text, value.start),
        lambda value: value.start >= conclusion_start,
        lambda value: _NUMBER.search(value.answer),  # It is written in digits.
        lambda value: text.endswith("**", 0, value.start),  # It is in bold.
        lambda value: is_new(value, mentioned),
        lambda value: is_new(value, in_question),
        lambda value: is_presented(text, value),
        lambda value: not AFTER_PREPOSITION.match(text, value.start),
        lambda value: " ".join(value.answer.split()[:2]) not in reply.question,
    )
    for preference in preferences:
        preferred = list(filter(preference, values))
        if preferred:
            values = preferred
    return values


def _without_premise(text: str, value: Span) -> Span:
    """Drop a premise that was read as part of a list: "Since $x > 0$, $x = 4$", "After 2 days, 3 remain"."""
    comma = text.find(", ", value.start, value.end)
    if comma < 0 or "(" in text[value.start - 1 : comma]:
        return value
    is_phrase = text[comma - 2 : comma].isalpha() and AFTER_PREPOSITION.match(text, value.start)
    if is_phrase or _IN_SIDE_CLAUSE.match(text, value.start):
        return value_at(text, comma, ["math"]) or value
    return value


def _may_be_result(text: str, value: Span) -> bool:
    if value.answer.endswith(("=", "+", "-", "/")) or _NUMBERING.match(text, value.start):
        return False
    if is_presented(text, value):
        return True
    if value.kind == "math" and _NUMERAL.search(value.answer):
        return not _IN_SIDE_CLAUSE.match(text, value.start)
    # A letter or a variable must be a clause by itself: "So B.", but not "So B lies on the line."
    if not _STARTS_CLAUSE.match(text, value.start):
        return False
    if value.kind == "yes/no" or text[value.end - 1] == ")":
        return True
    return not re.match(r" [a-z]", text[value.end : value.end + 2])


def _claim_in(reply: Reply, clause: Span) -> list[Span]:
    """Return the side of a clause's last "is" that the question does not hold: "Paris is the capital"."""
    verbs = list(_IS_VERB.finditer(reply.text, clause.start, clause.end))
    if not verbs:
        return [clause]
    predicate = value_at(reply.text, verbs[-1].end(), ["text"])
    if not predicate:
        return []
    subject_text = reply.text[clause.start : verbs[-1].start()].strip()
    subject = predicate._replace(start=clause.start, answer=subject_text)
    known_words = _FILLER_WORDS.union(re.findall(r"\w+", reply.question.lower()))
    for side in (predicate, subject):
        if not known_words.issuperset(re.findall(r"\w+", side.answer.lower())):
            return [side]
    return [predicate]
