"""Finding values in sentences: where "18 eggs", "$x = 3$ or $x = 4$" or "(B)" starts and ends."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import regex

from rl_rewards.rewards.verifier.limits import MAX_STATEMENT, cached_small
from rl_rewards.rewards.verifier.parse.notation import GREEK
from rl_rewards.rewards.verifier.words import (
    FUNCTION,
    GRAMMAR,
    MAYBE,
    ROMAN_OPTION,
    SCALES,
    SPELLED_NUMBER,
    SPOKEN,
)

Kind = Literal["choice", "math", "yes/no", "text"]


class Reply(NamedTuple):
    text: str
    kinds: Sequence[Kind]  # the sorts of answer to look for, the likeliest first
    question: str
    is_reference: bool = False  # a data set's worked solution, whose box holds all that was asked for

    @property
    def value_kinds(self) -> list[Kind]:
        return [kind for kind in self.kinds if kind != "text"]


class Mark(NamedTuple):
    """A candidate for the answer, and its span in the reply."""

    start: int
    end: int
    answer: str
    kind: Kind | Literal["box", "tag"]
    source: str = ""  # the extractor's name


_FULL_STOP = (
    r"\.(?:\$\$?|\\[)\]])(?= [A-Z])|[。！？\n]"
    r"|[.!?](?=[\s*\"”]|$)(?<!\b(?:[ap]\.m|e\.g|i\.e|Mr|Mrs|Dr|St|[A-Z]\.[A-Z])\.)"
)
_SENTENCE_END = regex.compile(_FULL_STOP)
_SPOKEN = "|".join((*SPOKEN, SPELLED_NUMBER, *SCALES, r"[ap]\.m\.?|o'clock|below zero"))
_ASIDE = r"(?<=[\w%$] )\((?:[a-z]{2}|≈|\$?[\d.,]++ [a-z]{3}|[\d. ]++[-+*×/][^a-z]*?\)(?! ?[-+*×/÷=^]))"
_ATOMS = (  # mathematics is a run of these
    r"\d++(?:[a-z]{1,3}(?![a-z]))?",  # 12, 12cm
    r"\$\$[^$]{1,600}+\$\$|\$[^$\n]{1,600}+\$(?!\d)",  # but not "$5 and $7"
    r"\\\((?s:.{1,600}?)\\\)|\\\[(?s:.{1,600}?)\\\]|\\begin\{(?s:.{1,600}?)\\end\{\w+\*?\}",
    r"\\[a-zA-Z]++(?:\{[^{}]*+\})?|\\[^)\]]",
    rf"(?<![a-zA-Z]|[a-z]['’]|[a-zA-Z]&)(?=[a-zA-Z])(?:(?:(?i:{_SPOKEN})|(?:{FUNCTION}|{GREEK})[xyz]?)(?![a-z])"
    r"|(?<=\d )(?:mod|choose|(?:more|less) than)(?= [\d.]++(?! [a-z]))"
    rf"|(?!(?i:{GRAMMAR})\b|[aAI] [a-z]{{2}}|a (?:[$\d]|\\\()|us\b|I['’]|i\.e\.)"
    r"[a-zA-Z]{1,2}(?![a-zA-Z]|['’][a-z]|&[A-Z]|-[a-z]{4}))",  # variables
    r"[.．](?=\d|\\overline|\\bar|\\dot|\(\d)|(?<=\.\d+|, ?)\.\.\.|(?<=\d)[:：](?=\S)|(?<=\d ):(?= \d)",
    rf"!(?= ?[-+*/=)])|(?!{_ASIDE})\(|根号|[负万亿_°℃℉ℝ]|\p{{Greek}}|\p{{No}}",  # an aside: 7 (3 + 4)
    r"(?!\\|&[A-Z]|-[a-z]{5}|(?:\*|(?<=\*))\*(?![\w(]))[^\w\s\p{So}(.。!！?？:：\"“”#【】]",  # other signs
)
_ATOM = f"(?:{'|'.join(_ATOMS)})"
NOUNS = (
    rf"(?:(?: ?(?!(?i:{GRAMMAR}|{SPELLED_NUMBER}|a|above|below|plus|minus|out)\b|[a-zA-Z]++[-&][a-zA-Z])"
    r"[a-zA-Z]++(?:/[a-z]++|\^\{?-?\d\}?|[²³])*+){1,3}"
    r"| ?(?:[平立]方)?(?:[千厘毫分]?[米克升]|公[里斤]|小时|分钟|[个元度天秒吨年人种只次岁])(?:以[上下])?)"
)
_AND_OR = (
    rf"(?:[ ,，、(]*+(?:(?<!\()(?:and|to)\b|or\b|或者?|[和且到至]|(?i:{MAYBE}))|[,，、])(?: |(?i:{MAYBE}))*+"
)
_LABEL = regex.compile(  # what a term of a sum is called: 8 (goats) + 15 hens = 23
    rf"(?<=[\d%])(?! ?(?:[a-z]|{_SPOKEN})\b)(?:{NOUNS}|(?= \())"
    r"(?: \((?=[^()]*[a-zA-Z]{2})[^()=\n]{1,80}\))?+"
    r"(?= (?:[+×÷=]|[-−–*/](?=[^.\n]{1,200}=)) ?[\d$(\\])"
)
_TERM = (
    rf"{_ATOM}(?:(?:{_LABEL.pattern})?[ \t]*+(?!(?<=\d )\w+-[a-z]{{3}}){_ATOM})*+"  # 5 8-point bucks are 5
    rf"(?:(?<=[\w$}})%°²³])(?<!\.\$\$?){NOUNS})?+"
)
_LETTER = (
    r"(?:(?i:options?|choices?) *|选项)?(?:[$*{]|\\\(|\\(?:text|math)[a-z]*\{){0,6}+"
    r"(?:[(（\[] ?[A-Ja-jＡ-Ｊ] ?[)）\]]"
    r"|(?![AI] (?!(?:is|and|or|because|since|as)\b)[a-z]{2}|I['’])"  # not "A cat" or "I think"
    r"[A-JＡ-Ｊ]++(?![a-zA-Z\d_^]| ?&?=| ?[-+<>/] ?[\da-z](?![a-z]))\)?)"
    r"(?:[$*}]|\\\)){0,6}+(?:选?项)?"
)
_YES_NO = (
    r"(?:(?i:yes|no|true|false)\b(?! (?!(?:or|and|it|because|since)\b)[a-z])|正确|错误|(?:是的?|否)(?!\w))"
)
_CLAUSE = rf"(?!{_FULL_STOP}|,? (?:because|since|which|while|whereas|as it)\b|, (?:not|but)\b|[，；])"
_VALUES: dict[Kind, regex.Pattern[str]] = {
    "math": regex.compile(rf"{_TERM}(?:{_AND_OR}{_TERM})*+"),
    "choice": regex.compile(
        rf"(?<![a-zA-Z])(?:[a-j](?=\.?$)|{_LETTER}"
        rf"(?:(?!{ROMAN_OPTION})(?:{_AND_OR}|[ /&]*+){_LETTER}(?! is (?:not|wrong|incorrect)))*+)"
    ),
    "yes/no": regex.compile(rf"(?<![a-zA-Z]){_YES_NO}(?:(?:{_AND_OR}|[ /]*+){_YES_NO})*+"),
    "text": regex.compile(rf"(?:{_CLAUSE}(?! \().)++"),
}
_OPTION_TEXT = regex.compile(rf"(?:(?<=\))[.:]?|[.:](?= )|(?= [\d$]))(?:{_CLAUSE}.)++")
_LEAD_IN = regex.compile(
    r"(?i)(?:[\s:：,=≈\"“'‘`}]|\*\*|\*(?=\w)|约为?|(?:therefore|thus|then|simply|just|clearly|indeed|about|around|"
    r"approximately|roughly|exactly|equal to|actually|probably|likely|either|both|still|that)\b){1,30}+"
)
_CORE = regex.compile(  # without bullets, arrows and punctuation at either end
    r"(?s)(?:(?<=\n {0,9})[-*] |->|[\s,，、;；=≈)）'’>•]|\*\*)*+(.*[^\s,，、;；(（*`—])(?<! -)"
)
_CONTEXT, _SHORT_ENDING = 3, 16  # characters
_OPENING, _SUBSTANCE = re.compile(r"[(（\[]"), regex.compile(r"[\w∞∅]")


def value_at(text: str, position: int, kinds: Sequence[Kind]) -> Mark | None:
    """The value that the text starts with at this position."""
    if position < _CONTEXT or len(text) - position > _SHORT_ENDING:
        return _value_at(text, position, kinds)
    shift = position - _CONTEXT
    value = _value_in_ending(text[shift:], _CONTEXT, tuple(kinds))
    return value and Mark(value.start + shift, value.end + shift, value.answer, value.kind)


def _value_at(text: str, position: int, kinds: Sequence[Kind]) -> Mark | None:
    limit = position + MAX_STATEMENT
    if lead_in := _LEAD_IN.match(text, position, limit):
        position = lead_in.end()
    for kind in kinds:
        found = _VALUES[kind].match(text, position, limit)
        if found and found.end() < limit - 1 and (value := _trimmed(found, kind)):
            return value
    return None


_value_in_ending = cached_small(_value_at)  # many replies end alike: "is (B)."


def is_last(text: str, position: int) -> bool:
    """Whether only punctuation follows."""
    return len(text) - position < _SHORT_ENDING and not text[position:].strip("$.\\)] \n")


def values_in(text: str, start: int, end: int, kind: Kind) -> Iterator[Mark]:
    return filter(None, (_trimmed(found, kind) for found in _VALUES[kind].finditer(text, start, end)))


def lead_up(text: str, position: int) -> str:
    """The last few words of a sentence before this position. Replies share them, so they cache well."""
    return text[max(0, position - 60) : position].rpartition(".")[2].lstrip()


def sentence_end(text: str, position: int) -> int:
    end = _SENTENCE_END.search(text, position)
    return end.end() if end else len(text)


def _trimmed(found: regex.Match[str], kind: Kind) -> Mark | None:
    if not (core := _CORE.match(text := found.string, *found.span())):
        return None
    if kind == "choice" and (option_text := _OPTION_TEXT.match(text, found.end(), found.end() + 300)):
        return Mark(core.start(1), found.end(), text[core.start(1) : option_text.end()], kind)
    answer = _LABEL.sub("", core[1]) if kind == "math" and "=" in core[1] else core[1]
    if not _OPENING.search(answer):
        answer = answer.rstrip(")）")  # the end of an aside
    answer = answer if "{" in answer else answer.rstrip("} ")  # the end of a JSON object
    return Mark(*core.span(1), answer, kind) if _SUBSTANCE.search(answer) else None
