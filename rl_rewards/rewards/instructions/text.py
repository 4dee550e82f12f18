"""Splits a reply into sentences, words and sections. Every pattern here takes linear time."""

import re
from collections.abc import Iterator
from itertools import groupby


def _not_after(words: str) -> str:
    """Return a pattern to put after a full stop, which fails if the stop follows one of these words."""
    pattern = ""
    # A look-behind must have a fixed width, so each length of word gets its own.
    for _, same_length in groupby(sorted(words.split(), key=len), key=len):
        alternatives = "|".join(map(re.escape, same_length))
        pattern += rf"(?<!\b(?:{alternatives})\.)"
    return pattern


_ABBREVIATIONS = (
    "mr mrs ms dr prof st jr sr inc ltd co corp bros vs gen sen rep lt col maj ft ave "
    "jan feb aug sep sept oct nov dec a.m p.m u.s u.k u.n u.s.a d.c ph.d"
)
_STARTS_A_SENTENCE = r"\s+(?:The|This|These|It|In|He|They|But|However|If|There|When|While|So)\b"

# IFEval counts sentences with NLTK's Punkt, which needs a downloaded model. This pattern imitates Punkt.
# It finds the ends inside a text: one in "Dr. J. Smith left. Why?", and one in "in the U.S. The end."
_IFEVAL_SENTENCE_END = re.compile(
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

# IF-RLVR has its own splitter, which needs no space after a stop. It splits "Go.Stop.", but not "3.5",
# "Mr. Li" or "site.com".
_IF_RLVR_SENTENCE_END = re.compile(
    rf"""[.?!](?:
        (?<=[?!]) | (?=\.)
        | (?<!\s[A-Za-z]\.)(?<!^[A-Za-z]\.)(?!(?<=[A-Za-z]\.)[A-Za-z]\.)
          {_not_after("Mr Mrs Ms Dr St Ph Ph.D")}(?!com|net|org|io|gov|edu|me)(?!(?<=\d\.)\d)
          (?:(?<![A-Za-z]\.[A-Za-z]\.){_not_after("Inc Ltd Jr Sr Co")} | (?={_STARTS_A_SENTENCE}))
    )[.?!]*["”]?""",
    re.VERBOSE,
)

# Tokens follow the Penn Treebank, as NLTK's do: "don't," is "do", "n't" and ",".
_SEPARATORS = r"""\s;@#$%&?!*()\[\]{}<>"`“”‘’«»„‒–—―"""
_CLITIC = rf"(?i:n't|'(?:s|m|d|ll|re|ve))(?![^{_SEPARATORS}.,:])"
_TOKEN = re.compile(
    rf"""{_CLITIC}
    | (?:[^{_SEPARATORS}.,:'nN-] | (?!{_CLITIC})(?:[nN]|(?<=\w)'(?=\w)) | [,:](?=\d) | -(?!-) | \.(?=\w))+
    | \.{{2,}} | -- | \S""",
    re.VERBOSE,
)
_OPENING_QUOTE = re.compile(r'"(?<![^\s(\[{<]")')  # at the start, or after a space or an opening bracket
_ALPHANUMERIC = re.compile(r"[^\W_]")


def sentence_ends(text: str) -> Iterator[object]:
    """Yield one item for each sentence, as IFEval counts them."""
    yield from _IFEVAL_SENTENCE_END.finditer(text.rstrip())
    yield None  # The last sentence ends with the text.


def sentences(text: str) -> Iterator[str]:
    """Yield the sentences, as IF-RLVR splits them."""
    text = text.replace("\n", " ")
    start = 0
    for stop in _IF_RLVR_SENTENCE_END.finditer(text):
        yield text[start : stop.end()].lstrip()
        start = stop.end()
    rest = text[start:].strip()
    if rest:
        yield rest


def tokens(text: str) -> Iterator[str]:
    """Yield words and punctuation marks. An opening quotation mark is another token than a closing one."""
    text = _OPENING_QUOTE.sub("“", text)
    return (match[0] for match in _TOKEN.finditer(text))


def words(text: str) -> Iterator[str]:
    return filter(_ALPHANUMERIC.search, tokens(text))


def whole_word_matches(text: str, word: str) -> Iterator[re.Match[str]]:
    """Find a word wherever it is not part of a longer one. The word may end in punctuation, as C++ does."""
    escaped = re.escape(word)
    return re.finditer(rf"{escaped}(?!\w)(?<!\w{escaped})", text)


def has_word(text: str, word: str) -> bool:
    return any(whole_word_matches(text, word))


def split_sections(text: str, divider: str) -> list[str]:
    """Return the stripped sections between dividers. A divider may also open or close the text."""
    sections = [section.strip() for section in text.split(divider)]
    start = 0 if sections[0] else 1
    end = None if sections[-1] else -1
    return sections[start:end]
