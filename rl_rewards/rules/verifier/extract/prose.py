"""Finding values in sentences: where "18 eggs", "$x = 3$ or $x = 4$" or "(B)" starts and ends."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import regex

from rl_rewards.rules.verifier.limits import MAX_STATEMENT
from rl_rewards.rules.verifier.words import (
    FUNCTION,
    GRAMMAR,
    MAYBE,
    ROMAN_OPTION,
    SCALES,
    SPELLED_NUMBER,
    SPOKEN,
)

Kind = Literal["choice", "math", "yes/no", "text"]  # the sorts of answer to look for


class Mark(NamedTuple):
    """An answer and its place in the reply."""

    start: int
    end: int
    answer: str
    kind: Kind | Literal["box", "tag"]


class NoAnswer(Exception):
    """The reply gives none. The message says why."""


_FULL_STOP = (
    r"\.\$(?= [A-Z])|[.!?](?=[\s*\"”]|$)(?<!\b(?:[ap]\.m|e\.g|i\.e|Mr|Mrs|Dr|St|[A-Z]\.[A-Z])\.)|[。！？\n]"
)
SENTENCE_END = regex.compile(_FULL_STOP)
_LAST_SENTENCE_END = regex.compile(rf"(?r){_FULL_STOP}")

# Mathematics is a run of these.
_ATOMS = (
    r"\d++(?:[a-z]{1,3}(?![a-z]))?",  # 12, 12cm
    r"\$\$[^$]{1,600}+\$\$|\$[^$\n]{1,600}+\$(?!\d)",  # but not "$5 and $7"
    r"\\\((?s:.{1,600}?)\\\)|\\\[(?s:.{1,600}?)\\\]|\\begin\{(?s:.{1,600}?)\\end\{\w+\*?\}",
    r"\\[a-zA-Z]++(?:\{[^{}]*+\})?|\\.",
    r"(?<![a-zA-Z]|[a-z]['’])(?=[a-zA-Z])(?:"
    rf"(?i:{'|'.join((*SPOKEN, SPELLED_NUMBER, *SCALES))}|[ap]\.m\.?|o'clock)(?![a-z])"
    rf"|(?:{FUNCTION}|pi)[xyz]?(?![a-z])|(?:mod|choose|(?:more|less) than)(?= \d)"
    rf"|(?!(?i:{GRAMMAR})\b|[aAI] [a-z]{{2}}|a (?:[$\d]|\\\()|us\b|I['’]|i\.e\.)"
    r"[a-zA-Z]{1,2}(?![a-zA-Z]|['’][a-z]))",  # variables
    r"[.．](?=\d)|(?<=\.\d+|, ?)\.\.\.|(?<=\d)[:：](?=\S)|(?<=\d ):(?= \d)|!(?= ?[-+*/=)])",
    r"(?!(?<=[\w%$] )\((?:[a-z]{2}|≈|[\d. ]++[-+*×/][^a-z]*?\)))\(",  # but not an aside: 7 (3 + 4)
    r"根号|[负万亿_°℃℉ℝ]|\p{Greek}|\p{No}|[^\w\s\p{So}(.。!！?？:：\"“”#【】]",
)
_ATOM = f"(?:{'|'.join(_ATOMS)})"
_NOUNS = (
    rf"(?:(?: ?(?!(?i:{GRAMMAR}|{SPELLED_NUMBER})\b|a\b)[a-zA-Z]++(?:/[a-z]++|\^\{{?-?\d\}}?|[²³])*+){{1,3}}"
    r"| ?(?:[平立]方)?(?:[千厘毫分]?[米克升]|公[里斤]|小时|分钟|[个元度天秒吨年人种只次岁])(?:以[上下])?)"
)
NOUNS = regex.compile(_NOUNS)
_TERM = rf"{_ATOM}(?:[ \t]*+{_ATOM})*+(?:(?<=[\w$}})%°²³])(?<!\.\$){_NOUNS})?+"
_AND_OR = rf"(?:[ ,，、(]*+(?:and\b|or\b|to\b|或者?|[和且到至]|(?i:{MAYBE}))|[,，、])(?: |(?i:{MAYBE}))*+"
_LETTER = (
    r"(?:(?i:options?|choices?) *|选项)?(?:[$*{]|\\\(|\\(?:text|math)[a-z]*\{){0,6}+"
    r"(?:[(（\[] ?[A-Ja-jＡ-Ｊ] ?[)）\]]"
    r"|(?![AI] (?!(?:is|and|or|because|since|as)\b)[a-z]{2}|I['’])"  # not "A cat" or "I think"
    r"[A-JＡ-Ｊ]++(?![a-zA-Z\d_^]| ?[-+=<>/] ?[\da-z](?![a-z]))\)?)"
    r"(?:[$*}]|\\\)){0,6}+(?:选?项)?"
)
_YES_NO = (
    r"(?:(?i:yes|no|true|false)\b(?! (?!(?:or|and|it|because|since)\b)[a-z])|正确|错误|(?:是的?|否)(?=\W|$))"
)
_CLAUSE = rf"(?!{_FULL_STOP}|,? (?:because|since|which|while|whereas|as it)\b|, (?:not|but)\b|[，；])"
_VALUES: dict[Kind, regex.Pattern[str]] = {
    "math": regex.compile(rf"{_TERM}(?:{_AND_OR}{_TERM})*+"),
    "choice": regex.compile(
        rf"(?<![a-zA-Z])(?:{_LETTER}"
        rf"(?:(?!{ROMAN_OPTION})(?:{_AND_OR}|[ /&]*+){_LETTER}(?! is (?:not|wrong|incorrect)))*+"
        r"|[a-j](?=\.?$))"
    ),
    "yes/no": regex.compile(rf"(?<![a-zA-Z]){_YES_NO}(?:(?:{_AND_OR}|[ /]*+){_YES_NO})*+"),
    "text": regex.compile(rf"(?:{_CLAUSE}(?! \().)++"),
}
_OPTION_TEXT = regex.compile(rf"(?:(?<=\))[.:]?|[.:](?= )|(?= [\d$]))(?:{_CLAUSE}.)++")
_LEAD_IN = regex.compile(
    r"(?i)(?:[\s:：,=≈\"“'‘`]|\*\*|\*(?=\w)|约为?|(?:therefore|thus|then|simply|just|clearly|indeed|about|around|"
    r"approximately|roughly|exactly|equal to|actually|probably|likely|either|both|still|that)\b){1,30}+"
)
_LOOSE_START = regex.compile(r"(?:(?<=\n {0,9})[-*] |->|[\s,，、;；=≈)）'’>•]|\*\*)++")
_LOOSE_END = regex.compile(r"(?r)(?:[\s,，、;；(（*`—]| -)++")
_OPENING_BRACKET = regex.compile(r"[(（\[]")
_SUBSTANCE = regex.compile(r"[\w∞∅]")
_DIGITS = regex.compile(
    rf"[\d\p{{No}}π∞∅]|\\(?:pi|infty|emptyset|frac|sqrt)|\b(?!one\b)(?i:{SPELLED_NUMBER})"
)


def value_at(text: str, position: int, kinds: Sequence[Kind]) -> Mark | None:
    """The value that the text starts with at this position."""
    limit = position + MAX_STATEMENT
    if lead_in := _LEAD_IN.match(text, position, limit):
        position = lead_in.end()
    for kind in kinds:
        found = _VALUES[kind].match(text, position, limit)
        if found and found.end() < limit - 1 and (mark := _trimmed(found, kind)):
            return mark
    return None


def values_in(text: str, start: int, kind: Kind) -> Iterator[Mark]:
    return filter(None, (_trimmed(found, kind) for found in _VALUES[kind].finditer(text, start)))


def has_digits(value: str) -> bool:
    return bool(_DIGITS.search(value))


def sentence_start(text: str, position: int) -> int:
    earliest = max(0, position - MAX_STATEMENT)
    previous = _LAST_SENTENCE_END.search(text, earliest, position)
    return previous.end() if previous else earliest


def sentence_end(text: str, position: int) -> int:
    end = SENTENCE_END.search(text, position)
    return end.end() if end else len(text)


def _trimmed(found: regex.Match[str], kind: Kind) -> Mark | None:
    text, (start, end) = found.string, found.span()
    if loose := _LOOSE_START.match(text, start, end):
        start = loose.end()
    if kind == "choice" and (option_text := _OPTION_TEXT.match(text, end, end + 300)):
        return Mark(start, end, text[start : option_text.end()], kind)
    if loose := _LOOSE_END.match(text, start, end):
        end = loose.start()
    answer = text[start:end]
    if not _OPENING_BRACKET.search(answer):
        answer = answer.rstrip(")）")
    if "{" not in answer:
        answer = answer.rstrip("} ")  # the end of a JSON object
    return Mark(start, end, answer, kind) if _SUBSTANCE.search(answer) else None
