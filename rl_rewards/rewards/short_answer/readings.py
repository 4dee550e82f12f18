"""Finds a reply's answer with Verifier's extraction, which was made for values and may cut a name short.

So an answer can have several readings. They are all of the same answer, and none is a second guess.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import regex

from rl_rewards.core.sample import Sample
from rl_rewards.rewards.short_answer.compare import spelling
from rl_rewards.rewards.verifier.extract.extractors import has_explicit_marker
from rl_rewards.rewards.verifier.extract.selection import MAY_HOLD_ANSWER, NoAnswer, clean_reply, final_answer
from rl_rewards.rewards.verifier.extract.spans import Reply, words_before
from rl_rewards.rewards.verifier.limits import MAX_ANSWER
from rl_rewards.rewards.verifier.words import STOP_WORDS

_ONLY_A_TAG = re.compile(r"<answer>([^<]*)</answer>")
_LABEL = r"\banswer\*{0,2}(?: is\b:?|:)"
_MARKER = re.compile(rf"(?i)(?:{_LABEL}[\s*]{{0,9}})?<answer>|{_LABEL}")
# Before a marker, these words may deny its answer or offer another.
_DOUBT = re.compile(
    r"(?i)\b(?:or|nor|not|never|if|unless|whether|than|instead|except|maybe|perhaps|possibly|suppose|assum\w+"
    r"|(?:an)?other\w*|alternativ\w+|second|wrong|incorrect)\b|n['’]t"
)
# This is the dot of an initial or an abbreviation, unless a new sentence plainly follows.
_DOT_IN_NAME = regex.compile(
    r"(?i)\.(?<=\b(?:[a-z]|[js]r|mr?s?|dr|[smfl]t|[nc]o|vs|gen|col|rev|sgt|vol|inc|prof|capt|bros)\.)"
    rf"(?= (?!(?:{STOP_WORDS})\b)| (?-i:[a-z]))"
)
_SENTENCE = re.compile(r"(?:\S+ ){3}\S*[.!]$")


class Reading(NamedTuple):
    text: str
    source: str  # This says how the answer was found, and ends the score's reason.
    is_exact_only: bool = False  # It may hold remarks or leave words out, so it earns no partial credit.


def readings(sample: Sample, references: Sequence[str]) -> Iterator[Reading]:
    """Yield the readings of a reply's answer, the cheapest first. Raise `NoAnswer` if it has none.

    Exactly one of them may earn partial credit.
    """
    question, is_cut_off = sample.question.strip(), bool(sample.truncated)
    text = clean_reply(sample.final_text, question)
    is_yes_or_no = spelling(references[0]) in ("yes", "no")
    reply = Reply(text, ("yes/no", "text") if is_yes_or_no else ("text",), question)

    # Most replies are one tag around a few words, and the search would only find those words.
    tag = _ONLY_A_TAG.fullmatch(text)
    if tag and not is_yes_or_no and not MAY_HOLD_ANSWER.search(tag[1]):
        found = Reading(tag[1].strip(), "answer tag")
    else:
        if not is_cut_off or text.endswith("</answer>"):
            yield from _word_for_word(reply)
        found = _search(reply, is_cut_off)

    if found.source != "answer tag" and _DOT_IN_NAME.search(text):
        # The dot of "Vitamin C. Oranges have it" ends the answer, but that of "John F. Kennedy" does not.
        yield _checked(found)._replace(is_exact_only=True)
        found = _search(reply._replace(text=_DOT_IN_NAME.sub("", text)), is_cut_off)
    yield _checked(found)

    # The answer of "He was born in 1879." is the year, but that of "March 1879" is both words.
    is_sentence = found.source == "closing statement" and _SENTENCE.search(text[-200:])
    if is_sentence and any(spelling(reference).isdigit() for reference in references):
        with suppress(NoAnswer):
            number = _search(reply._replace(kinds=("math",)), is_cut_off)
            yield _checked(number)._replace(is_exact_only=True)


def _search(reply: Reply, is_cut_off: bool) -> Reading:
    answer = final_answer(reply, is_cut_off=is_cut_off)
    return Reading("; ".join(answer.values), answer.source)


def _checked(reading: Reading) -> Reading:
    if not reading.text:
        raise NoAnswer("the answer is empty")
    if len(reading.text) > MAX_ANSWER:
        raise NoAnswer("the answer is too long")
    return reading


def _word_for_word(reply: Reply) -> Iterator[Reading]:
    """Yield the whole reply, or all that follows its first marker, for a title such as "Love is Blind"."""
    text = reply.text
    marker = _MARKER.search(text, max(0, len(text) - MAX_ANSWER))
    if marker:
        before = reply._replace(text=text[: marker.start()])
        is_unclosed = marker[0].endswith(">") and not text.endswith("</answer>")
        if is_unclosed or _DOUBT.search(words_before(text, marker.start())) or has_explicit_marker(before):
            return
        text = text[marker.end() :].removesuffix("</answer>")
    if 0 < len(text.strip()) <= MAX_ANSWER:
        yield Reading(text.strip(), "word for word", is_exact_only=True)
