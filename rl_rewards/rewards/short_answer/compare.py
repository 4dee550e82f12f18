"""Compares an answer with a reference as normalised words.

The rules are those of SQuAD's evaluation script, except where that pays a wrong answer, as it does 35 for
3.5, or misses a right one, as it does Beyonce for Beyoncé.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from rl_rewards.rewards.verifier.limits import cached
from rl_rewards.rewards.writing import UNSPACED_SCRIPTS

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
_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]\p{{M}}*|[^\s{UNSPACED_SCRIPTS}]+")
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)[ -](?=\d)")

# These words put a second answer beside the first, or deny it.
_OR_OR_NOT = regex.compile(
    r"""(?ix) (?<!\A) (?: \b (?: or | vs | versus | maybe | perhaps | possibly | probably | otherwise
                                 | alternatively | else | ou | oder | oppure | или | veya | atau | أو ) \b
                          | 或 | 还是 | 可能是 | 也许 | または | 또는 | 혹은 ) (?=\W*\w)
      | \b (?: not | never | neither | nor ) \b | n['’]t\b | 不是"""
)
# Each of these starts another item of a list.
_NEXT_ITEM = regex.compile(
    r"[;；、|&\n]|(?<!\d)/|/(?!\d)|\b(?i:and)\b|(?<=\p{Han}[^\P{Han}共])[和与](?=\p{Han}{2})"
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
    return _BETWEEN_NUMBERS.sub("-", " ".join(words(text))).replace(" ", "")


def f1(answer: str, reference: str) -> float:
    """Return the harmonic mean of the precision and the recall of the answer's words."""
    given, expected = words(answer), words(reference)
    if given in _VERDICTS or expected in _VERDICTS:
        return float(given == expected)
    if set(given).isdisjoint(expected):
        return 0.0
    shared = (Counter(given) & Counter(expected)).total()
    return 2 * shared / (len(given) + len(expected))


def is_hedge(answer: str, reference: str, aliases: Sequence[str]) -> bool:
    """Tell whether the answer offers more guesses than the reference has parts, or denies its own words.

    Marks are counted on both sides, because a reference such as "Truth or Dare" may have them too.
    """
    if len(_OR_OR_NOT.findall(answer)) > len(_OR_OR_NOT.findall(reference)):
        return True
    separators = _separators(answer)
    if len(separators) <= len(_separators(reference)):
        return False
    if len(separators) == 1 and not _NEXT_ITEM.search(answer):
        return False
    # A list of nothing but accepted answers holds no guess.
    accepted = {"and"}.union(*map(words, aliases))
    return not accepted.issuperset(words(answer))


def _separators(text: str) -> list[str]:
    return _SEPARATOR.findall(text.strip(" \n.。!?"))
