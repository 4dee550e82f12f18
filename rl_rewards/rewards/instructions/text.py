"""Cutting a reply into sentences, words and parts. Every pattern here takes linear time."""

import json
import re
from collections.abc import Iterator
from itertools import groupby

from rl_rewards.rewards.instructions.terms import Miss, counted

LETTER = re.compile(r"[^\W\d_]")


def _not_after(words: str) -> str:
    """Follows a full stop in a pattern. A look-behind must have one width, so there is one for each."""
    by_width = groupby(sorted(words.split(), key=len), key=len)
    return "".join(rf"(?<!\b(?:{'|'.join(map(re.escape, same))})\.)" for _, same in by_width)


_ABBREVIATIONS = (
    "mr mrs ms dr prof st jr sr inc ltd co corp bros vs gen sen rep lt col maj ft ave "
    "jan feb aug sep sept oct nov dec a.m p.m u.s u.k u.n u.s.a d.c ph.d"
)
_STARTS_A_SENTENCE = r"\s+(?:The|This|These|It|In|He|They|But|However|If|There|When|While|So)\b"

# IFEval counts with NLTK's Punkt, which needs a downloaded model. This follows its habits.
_SENTENCE_END = re.compile(
    rf"""[.?!](?:
        (?<=[?!])(?![?!])
        | (?<=\.)(?:
            (?<![\s(*"][^\W\d]\.)(?<!^[^\W\d]\.)  # an initial
            (?<!\.\.)(?i:{_not_after(_ABBREVIATIONS)})
            (?!(?<=\d\.)\s*[a-z:;,])  # an ordinal
            | (?<!\s\w\.)(?={_STARTS_A_SENTENCE})
        )
    )(?=[\s)";}}\]*:@'({{\[‘’“”«»])(?!["')\]}}‘’“”«»]*\Z)""",
    re.VERBOSE,
)

# IF-RLVR has a splitter of its own, which needs no space after a stop.
_STOP = re.compile(
    rf"""[.?!](?:
        (?<=[?!]) | (?=\.)
        | (?<!\s[A-Za-z]\.)(?<!^[A-Za-z]\.)(?!(?<=[A-Za-z]\.)[A-Za-z]\.)
          {_not_after("Mr Mrs Ms Dr St Ph Ph.D")}(?!com|net|org|io|gov|edu|me)(?!(?<=\d\.)\d)
          (?:(?<![A-Za-z]\.[A-Za-z]\.){_not_after("Inc Ltd Jr Sr Co")} | (?={_STARTS_A_SENTENCE}))
    )[.?!]*["”]?""",
    re.VERBOSE,
)

# As the Penn Treebank has them, which NLTK follows: "don't," is "do", "n't" and ",".
_APART = r"""\s;@#$%&?!*()\[\]{}<>"`“”‘’«»„‒–—―"""
_CLITIC = rf"(?i:n't|'(?:s|m|d|ll|re|ve))(?![^{_APART}.,:])"
_TOKEN = re.compile(
    rf"""{_CLITIC}
    | (?:[^{_APART}.,:'nN-] | (?!{_CLITIC})(?:[nN]|(?<=\w)'(?=\w)) | [,:](?=\d) | -(?!-) | \.(?=\w))+
    | \.{{2,}} | -- | \S""",
    re.VERBOSE,
)


def sentence_ends(text: str) -> Iterator[object]:
    """One item for each sentence, as IFEval counts them."""
    yield from _SENTENCE_END.finditer(text.rstrip())
    yield None


def sentences(text: str) -> Iterator[str]:
    """As IF-RLVR cuts them."""
    text, start = text.replace("\n", " "), 0
    for stop in _STOP.finditer(text):
        yield text[start : stop.end()].lstrip()
        start = stop.end()
    if rest := text[start:].strip():
        yield rest


def tokens(text: str) -> Iterator[str]:
    """Words and punctuation marks. An opening quotation mark differs from a closing one."""
    return (match[0] for match in _TOKEN.finditer(re.sub(r'"(?<![^\s(\[{<]")', "“", text)))


def words(text: str) -> Iterator[str]:
    return filter(re.compile(r"[^\W_]").search, tokens(text))


def whole_words(text: str, word: str) -> Iterator[object]:
    """Where a word stands alone. It may end in punctuation, as C++ does."""
    escaped = re.escape(word)
    return re.finditer(rf"{escaped}(?!\w)(?<!\w{escaped})", text)


def has_word(text: str, word: str) -> bool:
    return any(whole_words(text, word))


def parts_of(pieces: list[str]) -> list[str]:
    """What dividers have cut apart, stripped. A divider may open or close the reply."""
    pieces = list(map(str.strip, pieces))
    return pieces[0 if pieces[0] else 1 : None if pieces[-1] else -1]


def paragraph_count(paragraphs: list[str], wanted: int) -> Miss:
    if not all(paragraphs):
        return "an empty paragraph between two dividers"
    return counted("paragraphs", len(paragraphs), "exactly", wanted)


def placeholders(text: str) -> Iterator[object]:
    return re.finditer(r"\[[^\[\]\n]*\]", text)


def json_fault(text: str) -> Miss:
    try:
        json.loads(text, parse_int=str)
    except ValueError as error:
        return f"not JSON: {error}"
    except RecursionError:
        return "JSON nested too deeply"
    return None
