"""Compares an answer with a reference as normalised words.

The rules are those of SQuAD's evaluation script, except where that pays a wrong answer, as it does 35 for
3.5, or misses a right one, as it does Beyonce for Beyoncé.
"""

import re
import unicodedata
from collections.abc import Sequence

import regex

from rl_rewards.rewards.verifier.limits import cached

_ARTICLES = ("a", "an", "the")
_VERDICTS = {("yes",), ("no",), ("noanswer",)}  # As in HotpotQA, these get no partial credit.

# Unicode decomposes none of these into a plain letter and an accent.
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th", "⁄": "/"}
)
# These are accents, the optional vowels of Hebrew and Arabic, and invisible characters. Other scripts' marks
# stay, because they are part of the spelling.
_ACCENTS = regex.compile(r"[\u0300-\u036f\u0591-\u05bd\u064b-\u0652\p{Cf}\ufe0f]")
_APOSTROPHES = re.compile("[´ʹʻʼʾʿ]")
_DASHES = regex.compile(r"[\p{Pd}−]")
_RAISED_NUMBER = regex.compile(r"(?<=\d)(?=\p{No})")  # Without a space here, 10² would become 102.
_LATEX = re.compile(r"\\(?:text|math)[a-z]*(?=\{)")
_PUNCTUATION = regex.compile(
    r"""(?x) (?=[\p{P}$+<=>^`|~]) (?:
        (   (?<=\d) (?: [-./:] | ,(?!\d{3}(?!\d)) ) (?=\d)   # 3.5, 1/2 and 4:30, but not 1,000
          | (?<![\w.-] | \d\ ) [-.] (?=\d)                   # -5 and .5
          | (?<=\b[a-z]) (?: \+\+? | \# ) (?!\w)             # C++, C# and A+
        ) | . )"""
)
# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)[ -](?=\d)")

# Each of these offers another answer, unless it is the first or the last word, as in "Portland, OR".
_OR = regex.compile(
    r"""(?ix) (?<!\A) (?:
        \b (?: or | maybe | perhaps | possibly | probably | otherwise | alternatively
             | ou | oder | oppure | или | veya | atau | أو ) \b
        | 或 | 还是 | 可能是 | 也许 | または | 또는 | 혹은
    ) (?=\W*\w)"""
)
_NOT = re.compile(r"(?i)\b(?:not|never|neither|nor)\b|n['’]t\b|不是")
_JOINING_WORDS = ("and", "vs", "versus")
# Each of these starts another item of a list. The 和 of 共和国, "republic", does not.
_NEXT_ITEM = regex.compile(
    rf"[;；、|&\n]|(?<!\d)/|/(?!\d)|\b(?i:{'|'.join(_JOINING_WORDS)})\b"
    r"|(?<=\p{Han}{2})(?<!共)[和与](?=\p{Han}{2})"
)
# One of these alone may only qualify a name, as in "Paris, France".
_PAUSE = r",(?!\d{3}(?!\d))|[，（(]|\s[-–—]\s|(?<=\w\w)[.!?]\s|[。！？]"
_SEPARATOR = regex.compile(rf"(?:(?:{_NEXT_ITEM.pattern}|{_PAUSE})\s*)+")


@cached
def words(text: str) -> tuple[str, ...]:
    """Return a text's words without case, accents, punctuation or articles. Only blank text has none."""
    text = text.casefold() if text.isascii() else _without_accents(text)
    if "\\" in text:
        text = _LATEX.sub("", text)
    bare = text if text.replace(" ", "").isalnum() else _PUNCTUATION.sub(r"\1", text)
    found = bare.split() if bare.isascii() else _WORD.findall(bare)
    if not found:
        return tuple(text.split())  # An answer such as "*" is all punctuation.
    kept = [word for word in found if word not in _ARTICLES]
    if not kept or found[-1] == "a":  # These are no articles: "The", "Vitamin A".
        kept.append(found[-1])
    return tuple(kept)


def _without_accents(text: str) -> str:
    text = _RAISED_NUMBER.sub(" ", _APOSTROPHES.sub("'", text))
    text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return _DASHES.sub("-", unicodedata.normalize("NFC", text)).translate(_PLAIN_LETTERS)


@cached
def spelling(text: str) -> str:
    """Return what an exact match compares. "Spider-Man" equals "Spider Man", but "1 2" is not "12"."""
    found = words(text)
    joined = "".join(found)
    if joined.isalpha():
        return joined
    return _BETWEEN_NUMBERS.sub("-", " ".join(found)).replace(" ", "")


def f1(answer: str, reference: str) -> float:
    """Return the harmonic mean of the precision and the recall of the answer's words."""
    given, expected = words(answer), words(reference)
    if given in _VERDICTS or expected in _VERDICTS:
        return float(given == expected)
    shared = sum(min(given.count(word), expected.count(word)) for word in set(given).intersection(expected))
    return 2 * shared / (len(given) + len(expected))


def is_hedge(answer: str, reference: str, aliases: Sequence[str]) -> bool:
    """Tell whether the answer offers more guesses than the reference has parts, or denies its own words.

    Marks are counted on both sides, because a reference such as "Truth or Dare" may have them too.
    """
    if answer.isascii() and answer.isalnum():
        return False  # One word is one guess.
    for pattern in (_OR, _NOT):
        if pattern.search(answer) and len(pattern.findall(answer)) > len(pattern.findall(reference)):
            return True
    if not _OR.search(answer):
        separators = len(_separators(answer))
        is_qualified_name = separators == 1 and not _NEXT_ITEM.search(answer)
        if not separators or is_qualified_name or separators <= len(_separators(reference)):
            return False
    # A list of nothing but accepted answers holds no guess.
    accepted = set(_JOINING_WORDS).union(*map(words, aliases))
    return not accepted.issuperset(words(answer))


def _separators(text: str) -> list[str]:
    return _SEPARATOR.findall(text.strip(" \n.。!?"))
