"""Finding values in sentences: where "18 eggs", "$x = 3$ or $x = 4$" or "(B)" starts and ends."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import regex

from rl_rewards.rules.verifier.limits import MAX_STATEMENT
from rl_rewards.rules.verifier.words import FUNCTION, GRAMMAR, SCALES, SPELLED_NUMBER, SPOKEN

Kind = Literal["choice", "math", "yes/no", "text"]  # what sort of answer to look for


class Mark(NamedTuple):
    """An answer and its place in the reply."""

    start: int
    end: int
    answer: str
    kind: Kind | Literal["box", "tag"]


SENTENCE_END = regex.compile(
    r"[.!?](?=[\s*\"”]|$)(?<!\b(?:[A-Z]|[ap]\.m|e\.g|i\.e|Mr|Mrs|Dr|St)\.)|[。！？\n]"
)
MAYBE = r"(?i:maybe|perhaps|possibly|probably|alternatively|else|even|also|可能是?|也许是?)"

_DISPLAYED = (
    r"\$\$[^$]{1,600}+\$\$|\$[^$\n]{1,600}+\$(?!\d)|\\\((?s:.{1,600}?)\\\)|\\\[(?s:.{1,600}?)\\\]"
    r"|\\begin\{(?s:.{1,600}?)\\end\{\w+\*?\}"
)
_SPOKEN = rf"(?i:{'|'.join(SPOKEN)}|{SPELLED_NUMBER}|{'|'.join(SCALES)}|[ap]\.m\.?|o'clock)(?![a-z])"
_VARIABLES = rf"(?!(?i:{GRAMMAR})\b|[aAI] [a-z]{{2}}|I['’])[a-zA-Z]{{1,2}}(?![a-zA-Z]|['’][a-z])"
_ATOM = (
    rf"(?:\d++|{_DISPLAYED}|\\[a-zA-Z]++(?:\{{[^{{}}]*+\}})?|\\.|\.\.\.|[.．](?=\d)|(?<=\d)[a-z]{{1,3}}(?![a-z])"
    rf"|(?<![a-zA-Z]|[a-z]['’])(?=[a-zA-Z])(?:{_SPOKEN}|(?:{FUNCTION}|pi)[a-z]?(?![a-z])|{_VARIABLES})"
    r"|根号|[负万亿]|[:：](?=\S)(?<=\d.)|:(?= \d)(?<=\d :)|!(?=\s*[-+*/=)])|\p{Greek}|\p{No}"
    r"|[^\w\s.。!！?？:：\"“”#【】]|_)"
)
_NOUNS = (
    rf"(?:(?: ?(?!(?i:{GRAMMAR})\b|(?i:{SPELLED_NUMBER}))[a-zA-Z]++(?:/[a-z]++|\^\{{?-?\d\}}?|[²³])*+){{1,3}}"
    r"| ?(?:平方|立方)?(?:[千厘毫分]?[米克升]|公[里斤]|小时|分钟|[个元度天秒吨年人种只次岁])(?:以[上下])?)"
)
_TERM = rf"{_ATOM}(?:[ \t]*+{_ATOM})*+{_NOUNS}?+"
_AND_OR = rf"(?:[ ,，、(]*+(?:and\b|or\b|to\b|或者?|[和且到至])(?: *{MAYBE})*+|[,，、]) *+"
_DIGITS = regex.compile(
    rf"\d|\p{{No}}|[π∞∅]|\\(?:pi|infty|emptyset|frac|sqrt)|\b(?!one\b)(?i:{SPELLED_NUMBER})"
)

_LETTER = (
    r"(?:(?i:options?|choices?) *|选项)?(?:[$*]|\\\(|\\(?:text|math)[a-z]*\{)*+ ?"
    r"(?:[(（\[] ?[A-Ja-jＡ-Ｊ] ?[)）\]]|(?![AI] (?!is\b|and\b|or\b|because\b|since\b|as\b)[a-z]{2}|I['’])"
    r"[A-JＡ-Ｊ]++(?![a-zA-Z\d_^]| ?[-+=<>/] ?[\da-z])\)?)(?:[$*}]|\\\))*+(?:选项)?"
)
_YES_NO = (
    r"(?:(?i:yes|no|true|false)\b(?! (?!or\b|and\b|it\b|because\b|since\b)[a-z])|正确|错误|[是否](?=\W|$))"
)
VALUES: dict[Kind, regex.Pattern[str]] = {
    "math": regex.compile(rf"{_TERM}(?:{_AND_OR}{_TERM})*+"),
    "choice": regex.compile(
        rf"{_LETTER}(?:(?:{_AND_OR}|[ /&]*+){_LETTER}(?! (?:is|are) (?:not|wrong|incorrect)))*+|[a-j](?=\.?\s*$)"
    ),
    "yes/no": regex.compile(rf"{_YES_NO}(?:(?:{_AND_OR}|[ /]*+){_YES_NO})*+"),
    "text": regex.compile(
        rf"(?:(?!{SENTENCE_END.pattern}|,? (?:because|since|which|as it)\b|, not\b| \(|[，；]).)++"
    ),
}
_OPTION_TEXT = regex.compile(rf"[.:]? *{VALUES['text'].pattern}")
_LEAD_IN = regex.compile(
    r"(?i)(?:[\s:：,=≈\"“`]|\*\*|\*(?=\w)|(?:therefore|thus|then|simply|just|clearly|indeed|about|around|"
    r"approximately|roughly|exactly|equal to|actually|probably|likely|either|both|still|that)\b|约为?)*+"
)
_LOOSE_START = regex.compile(r"(?:[\s,，、;；=≈)）'’>•]|\*\*|[-*] (?=[\d$a-zA-Z])(?<=^..)|<<[^<>]*>>)*+")
_LOOSE_END = regex.compile(r"(?r)(?:[\s,，、;；(（*`—]| -)*+")


def value_at(text: str, position: int, kinds: Sequence[Kind]) -> Mark | None:
    """The value that the text starts with at this position."""
    limit = min(position + MAX_STATEMENT, len(text))
    position = _end(_LEAD_IN.match(text, position, limit))
    for kind in kinds:
        found = VALUES[kind].match(text, position, limit)
        if found and (found.end() < limit or limit == len(text)) and (mark := _trimmed(found, kind)):
            return mark
    return None


def values_in(text: str, start: int, kind: Kind) -> Iterator[Mark]:
    for found in VALUES[kind].finditer(text, start):
        if not (found[0][0].isalpha() and regex.match("[a-zA-Z]", text[found.start() - 1 : found.start()])):
            if mark := _trimmed(found, kind):
                yield mark


def has_digits(value: str) -> bool:
    return bool(_DIGITS.search(value))


def sentence_start(text: str, position: int) -> int:
    ends = SENTENCE_END.finditer(text, max(0, position - 300), min(len(text), position + 1))
    return max((end.end() for end in ends if end.end() <= position), default=max(0, position - 300))


def sentence_end(text: str, position: int) -> int:
    end = SENTENCE_END.search(text, position)
    return end.end() if end else len(text)


def _trimmed(found: regex.Match[str], kind: Kind) -> Mark | None:
    text, (start, end) = found.string, found.span()
    start += _end(_LOOSE_START.match(found[0]))
    if kind == "choice" and regex.match(r"(?<=\))|\.? *[\d$]|[.:] ", text, pos=end):
        if option_text := _OPTION_TEXT.match(text, end, end + MAX_STATEMENT):
            return Mark(start, end, text[start : option_text.end()], kind)
    loose = _LOOSE_END.match(text, start, end)
    end = loose.start() if loose else end
    answer = text[start:end]
    if answer.endswith((")", "）")) and not regex.search(r"[(（\[]", answer):
        answer = answer[:-1]
    return Mark(start, end, answer, kind) if regex.search(r"[\w∞∅]", answer) else None


def _end(found: regex.Match[str] | None) -> int:
    assert found, "the pattern also matches nothing"
    return found.end()
