"""Finds values in prose: where "18 eggs", "$x = 3$ or $x = 4$" or "(B)" starts and ends.

It also holds the vetoes: the words beside a value which show that the value is not the answer.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import regex

from rl_rewards.rewards.verifier.limits import MAX_SHORT_TEXT, MAX_STATEMENT, cached_small
from rl_rewards.rewards.verifier.parse.notation import GREEK
from rl_rewards.rewards.verifier.words import (
    ENGLISH_NUMBER,
    FUNCTION,
    MAYBE,
    ROMAN_NUMERAL,
    SCALES,
    SPOKEN,
    STOP_WORDS,
)

Kind = Literal["choice", "math", "yes/no", "text"]

_MAX_SHORT_ENDING = 16  # characters
_MAX_LOOK_BEHIND = 3  # characters before a short ending that are cached with it


class Reply(NamedTuple):
    """A text to search, and what to search it for."""

    text: str
    kinds: Sequence[Kind]  # the kinds of answer to look for, the likeliest first
    question: str
    is_reference: bool = False  # In a data set's worked solution, the box holds the whole answer.

    @property
    def value_kinds(self) -> list[Kind]:
        """The kinds without "text", because any words at all would match that one."""
        return [kind for kind in self.kinds if kind != "text"]


class Span(NamedTuple):
    """A candidate for the answer, and its place in the reply."""

    start: int
    end: int
    answer: str  # the text to compare, which may differ from the text between `start` and `end`
    kind: Kind | Literal["box", "tag"]
    source: str = ""  # the name of the extractor that found it


# The end of a sentence. The dots in "p.m.", "e.g." and "Dr." do not count.
_FULL_STOP = (
    r"\.(?:\$\$?|\\[)\]])(?= [A-Z])|[。！？\n]"
    r"|[.!?](?=[\s*\"”]|$)(?<!\b(?:[ap]\.m|e\.g|i\.e|Mr|Mrs|Dr|St|[A-Z]\.[A-Z])\.)"
)
_SENTENCE_END = regex.compile(_FULL_STOP)
_SPOKEN = "|".join((*SPOKEN, ENGLISH_NUMBER, *SCALES, r"[ap]\.m\.?|o'clock|below zero"))
# The bracket that opens a remark on a value: "7 (see above)", "7 (≈ 6.9)", "7 (3 + 4)"
_ASIDE = r"(?<=[\w%$] )\((?:[a-z]{2}|≈|\$?[\d.,]++ [a-z]{3}|[\d. ]++[-+*×/][^a-z]*?\)(?! ?[-+*×/÷=^]))"
# A formula in prose is a run of these atoms.
_ATOMS = (
    # 12, 12cm
    r"\d++(?:[a-z]{1,3}(?![a-z]))?",
    # $$...$$ and $...$, but not "$5 and $7"
    r"\$\$[^$]{1,600}+\$\$|\$[^$\n]{1,600}+\$(?!\d)",
    # \(...\), \[...\] and environments
    r"\\\((?s:.{1,600}?)\\\)|\\\[(?s:.{1,600}?)\\\]|\\begin\{(?s:.{1,600}?)\\end\{\w+\*?\}",
    # \sqrt{2}, \%
    r"\\[a-zA-Z]++(?:\{[^{}]*+\})?|\\[^)\]]",
    # "squared", "twelve", "sinx", the "mod" of "7 mod 3", or one or two variables that are no English word
    rf"(?<![a-zA-Z]|[a-z]['’]|[a-zA-Z]&)(?=[a-zA-Z])(?:(?:(?i:{_SPOKEN})|(?:{FUNCTION}|{GREEK})[xyz]?)(?![a-z])"
    r"|(?<=\d )(?:mod|choose|(?:more|less) than)(?= [\d.]++(?! [a-z]))"
    rf"|(?!(?i:{STOP_WORDS})\b|[aAI] [a-z]{{2}}|a (?:[$\d]|\\\()|us\b|I['’]|i\.e\.)"
    r"[a-zA-Z]{1,2}(?![a-zA-Z]|['’][a-z]|&[A-Z]|-[a-z]{4}))",
    # the dots and colons in 0.5, 0.33... and 4:30
    r"[.．](?=\d|\\overline|\\bar|\\dot|\(\d)|(?<=\.\d+|, ?)\.\.\.|(?<=\d)[:：](?=\S)|(?<=\d ):(?= \d)",
    # a factorial inside a formula, a bracket that opens no remark, and Unicode mathematics
    rf"!(?= ?[-+*/=)])|(?!{_ASIDE})\(|根号|[负万亿_°℃℉ℝ]|\p{{Greek}}|\p{{No}}",
    # any other sign that is not Markdown, an emoji or a sentence's punctuation
    r"(?!\\|&[A-Z]|-[a-z]{5}|(?:\*|(?<=\*))\*(?![\w(]))[^\w\s\p{So}(.。!！?？:：\"“”#【】]",
)
_ATOM = f"(?:{'|'.join(_ATOMS)})"
# Up to three words after a number, or a Chinese unit: " red apples", " m/s^2", "千克"
NOUNS = (
    rf"(?:(?: ?(?!(?i:{STOP_WORDS}|{ENGLISH_NUMBER}|a|above|below|plus|minus|out)\b|[a-zA-Z]++[-&][a-zA-Z])"
    r"[a-zA-Z]++(?:/[a-z]++|\^\{?-?\d\}?|[²³])*+){1,3}"
    r"| ?(?:[平立]方)?(?:[千厘毫分]?[米克升]|公[里斤]|小时|分钟|[个元度天秒吨年人种只次岁])(?:以[上下])?)"
)
# The words between two values of a list, a range or a hedge: ", and ", " to ", " or maybe "
_AND_OR = (
    rf"(?:[ ,，、(]*+(?:(?<!\()(?:and|to)\b|or\b|或者?|[和且到至]|(?i:{MAYBE}))|[,，、])(?: |(?i:{MAYBE}))*+"
)
# The words after a term of a sum: " (goats)" and " hens" in "8 (goats) + 15 hens = 23"
_TERM_LABEL = regex.compile(
    rf"(?<=[\d%])(?! ?(?:[a-z]|{_SPOKEN})\b)(?:{NOUNS}|(?= \())"
    r"(?: \((?=[^()]*[a-zA-Z]{2})[^()=\n]{1,80}\))?+"
    r"(?= (?:[+×÷=]|[-−–*/](?=[^.\n]{1,200}=)) ?[\d$(\\])"
)
# One formula and its unit. In "5 8-point bucks", the formula is only the 5.
_TERM = (
    rf"{_ATOM}(?:(?:{_TERM_LABEL.pattern})?[ \t]*+(?!(?<=\d )\w+-[a-z]{{3}}){_ATOM})*+"
    rf"(?:(?<=[\w$}})%°²³])(?<!\.\$\$?){NOUNS})?+"
)
# B, (b), option **B**, \text{B}, BD
_OPTION_LETTER = (
    r"(?:(?i:options?|choices?) *|选项)?(?:[$*{]|\\\(|\\(?:text|math)[a-z]*\{){0,6}+"
    r"(?:[(（\[] ?[A-Ja-jＡ-Ｊ] ?[)）\]]"
    r"|(?![AI] (?!(?:is|and|or|because|since|as)\b)[a-z]{2}|I['’])"  # not "A cat" or "I think"
    r"[A-JＡ-Ｊ]++(?![a-zA-Z\d_^]| ?&?=| ?[-+<>/] ?[\da-z](?![a-z]))\)?)"
    r"(?:[$*}]|\\\)){0,6}+(?:选?项)?"
)
# "Yes" or "no, because", but not "no apples" or "No Doubt"
_YES_NO = (
    r"(?:(?i:yes|no|true|false)\b(?! (?!(?:or|and|it|because|since)\b)[a-z]|-[a-zA-Z]"
    rf"| (?!(?i:{STOP_WORDS}|explanation|reason)\b)[A-Z][a-z])|正确|错误|(?:是的?|否)(?!\w))"
)
# This fails where a clause ends: at a full stop, or before "because", ", but" and the like.
_CLAUSE_GOES_ON = rf"(?!{_FULL_STOP}|,? (?:because|since|which|while|whereas|as it)\b|, (?:not|but)\b|[，；])"
_VALUE_PATTERNS: dict[Kind, regex.Pattern[str]] = {
    "math": regex.compile(rf"{_TERM}(?:{_AND_OR}{_TERM})*+"),
    "choice": regex.compile(
        rf"(?<![a-zA-Z])(?:[a-j](?=\.?$)|{_OPTION_LETTER}"
        rf"(?:(?!{ROMAN_NUMERAL})(?:{_AND_OR}|[ /&]*+){_OPTION_LETTER}(?! is (?:not|wrong|incorrect)))*+)"
    ),
    "yes/no": regex.compile(rf"(?<![a-zA-Z]){_YES_NO}(?:(?:{_AND_OR}|[ /]*+){_YES_NO})*+"),
    "text": regex.compile(rf"(?:{_CLAUSE_GOES_ON}(?! \().)++"),
}
# The text after an option's letter: ". Paris" in "B. Paris"
_OPTION_TEXT = regex.compile(rf"(?:(?<=\))[.:]?|[.:](?= )|(?= [\d$]))(?:{_CLAUSE_GOES_ON}.)++")
# Filler between a marker and its value: ": **about " in "Answer: **about 7**"
_LEAD_IN = regex.compile(
    r"(?i)(?:[\s:：,=≈\"“'‘`}]|\*\*|\*(?=\w)|约为?|(?:therefore|thus|then|simply|just|clearly|indeed|about|around|"
    r"approximately|roughly|exactly|equal to|actually|probably|likely|either|both|still|that)\b){1,30}+"
)
# The group is a value without the bullets, arrows and punctuation at its ends.
_TRIMMED = regex.compile(
    r"(?s)(?:(?<=\n {0,9})[-*] |->|[\s,，、;；=≈)）'’>•]|\*\*)*+(.*[^\s,，、;；(（*`—])(?<! -)"
)
_OPENING_BRACKET = re.compile(r"[(（\[]")
_ANY_CONTENT = regex.compile(r"[\w∞∅]")


def value_at(text: str, position: int, kinds: Sequence[Kind]) -> Span | None:
    """Return the value that starts at this position, after any filler. The first kind that matches wins."""
    if position < _MAX_LOOK_BEHIND or len(text) - position > _MAX_SHORT_ENDING:
        return _match_value(text, position, kinds)
    # Many replies have the same short ending, such as "is (B).", so endings are cached.
    offset = position - _MAX_LOOK_BEHIND
    value = _match_value_cached(text[offset:], _MAX_LOOK_BEHIND, tuple(kinds))
    if value is None:
        return None
    return Span(value.start + offset, value.end + offset, value.answer, value.kind)


def values_in(text: str, start: int, end: int, kind: Kind) -> Sequence[Span]:
    """Return all values of one kind between two positions."""
    if len(text) <= MAX_SHORT_TEXT:  # A short reply such as "It is 42." recurs within its group.
        return _find_values_cached(text, start, end, kind)
    return _find_values(text, start, end, kind)


def _find_values(text: str, start: int, end: int, kind: Kind) -> tuple[Span, ...]:
    values = []
    for found in _VALUE_PATTERNS[kind].finditer(text, start, end):
        value = _to_span(found, kind)
        if value:
            values.append(value)
    return tuple(values)


def _match_value(text: str, position: int, kinds: Sequence[Kind]) -> Span | None:
    limit = position + MAX_STATEMENT
    lead_in = _LEAD_IN.match(text, position, limit)
    if lead_in:
        position = lead_in.end()
    for kind in kinds:
        found = _VALUE_PATTERNS[kind].match(text, position, limit)
        if found and found.end() < limit - 1:  # A value that reaches the limit may be incomplete.
            value = _to_span(found, kind)
            if value:
                return value
    return None


_find_values_cached = cached_small(_find_values)
_match_value_cached = cached_small(_match_value)


def _to_span(found: regex.Match[str], kind: Kind) -> Span | None:
    """Trim a match to its value. Return None if the match is only punctuation."""
    text = found.string
    trimmed = _TRIMMED.match(text, found.start(), found.end())
    if not trimmed:
        return None
    start, end = trimmed.span(1)
    if kind == "choice":
        option_text = _OPTION_TEXT.match(text, found.end(), found.end() + 300)
        if option_text:
            return Span(start, found.end(), text[start : option_text.end()], kind)
    answer = text[start:end]
    if kind == "math" and "=" in answer:
        answer = _TERM_LABEL.sub("", answer)
    if not _OPENING_BRACKET.search(answer):
        answer = answer.rstrip(")）")  # The bracket closes a remark that the value stands in.
    if "{" not in answer:
        answer = answer.rstrip("} ")  # The brace closes a JSON object.
    return Span(start, end, answer, kind) if _ANY_CONTENT.search(answer) else None


def sentence_end(text: str, position: int) -> int:
    end = _SENTENCE_END.search(text, position)
    return end.end() if end else len(text)


def words_before(text: str, position: int) -> str:
    """Return the sentence's last few words before a position. They recur in replies, so they cache well."""
    return text[max(0, position - 60) : position].rpartition(".")[2].lstrip()


def is_at_end(text: str, position: int) -> bool:
    """Return whether only punctuation follows the position."""
    return len(text) - position < _MAX_SHORT_ENDING and not text[position:].strip("$.\\)] \n")


class Veto(NamedTuple):
    """Words that rule out the value beside them. The tests run both examples of every veto."""

    name: str  # completes the reason "the answer is ..."
    rejected: str  # a reply in which the veto rules out the 7
    accepted: str  # a similar reply in which the 7 stands
    before: str = "(?!)"  # a pattern for the words before the value; the default never matches
    after: str = "(?!)"
    applies_to_boxes: bool = True  # and to tags
    unless_asked: re.Pattern[str] | None = None  # A question that matches may call for those very words.


_MARKUP = r"(?:[\s$*:{}]|\\[()\[\]])*"
_WRONG = r"(?:wrong|incorrect|false|a mistake|impossible|not (?:the (?:\w+ )?answer|correct|right))\b(?! to)"
VETOES = (
    Veto(
        "denied",
        rejected=r"The answer is not \boxed{7}.",
        accepted=r"The number that is not even is \boxed{7}.",
        before=r"(?:\b(?:not|never|cannot|nor|neither|rather than|instead of|other than|anything but|except"
        r"|no longer|rul(?:e[sd]?|ing) out|different from|mistake to answer)|n['’]t|≠|\\neq?|并非|排除"
        r"|不(?:是|为|等于|选|可能是))"
        rf"(?: (?:be|equals?|going|to|exactly|simply|just|possibly)){{0,4}}{_MARKUP}"
        r"|(?:(?:\bnot|n['’]t) (?:think|believe|say|true|sure)|\bunlikely that)\b[^.,;\n]{0,40}",
        after=rf"{_MARKUP}(?:(?:is|was|would be) {_WRONG}|(?:isn['’]t|cannot be) (?:the|correct|right)"
        r"|是?(?:错误|不正确))",
    ),
    Veto(
        "said not to be so",
        rejected="She did not sell 7.",
        accepted="The number that she did not sell is 7.",
        before=r"(?:\b(?:not|never|cannot)|n['’]t) (?!(?:is|are|was|were|equals?|only|but|so)\b)[a-z]+"
        rf"(?: (?:exactly|all|the))? {_MARKUP}",
        applies_to_boxes=False,
        unless_asked=re.compile(
            r"(?i)\b(?:not|no|never|cannot|left|remain\w*|fail\w*|miss\w*|un[a-z]+d)\b|n['’]t"
        ),
    ),
    Veto(
        "withdrawn",
        rejected=r"\boxed{7}. Wait, that is wrong.",
        accepted=r"\boxed{7}. My first attempt was wrong.",
        after=r"(?:\W|\b(?:but|wait|hmm+|oh|oops|sorry|no|actually|however)\b){0,40}?(?:scratch that|不对"
        r"|just kidding"
        rf"|(?:that|this|which)(?: answer)?(?:(?: is|['’]s) {_WRONG}| (?:can['’]t|cannot) be right))",
    ),
    Veto(
        "only supposed",
        rejected="If the answer is 7, we get a contradiction.",
        accepted="If we add them, the answer is 7.",
        before=r"\b(?:if|suppose|assum(?:e|ing)|whether|no way|some say)(?: that)?"
        r" (?:the answer|it) (?:is|were) ",
        applies_to_boxes=False,
    ),
    Veto(
        "only a bound or a part",
        rejected="It is more than 7.",
        accepted="He needs at least 7 tiles.",
        before=r"(?:\b(?:than(?: or equal to)?|half of|twice|multiple of|divisible by|close to"
        r"|answer is (?:at least|at most|over|under|above|below))|[大小]于) ?",
        applies_to_boxes=False,
    ),
    Veto(
        "left open",
        rejected="It is 7 or more.",
        accepted="It is 7, or more precisely 7.0.",
        after=rf"{_MARKUP},? ?or (?:maybe )?"
        r"(?:more|less|fewer|greater|higher|lower|not|something)\b(?! \w+ly\b)",
    ),
)
# Each veto is one group. The flag (?r) matches backwards from the end of the text.
_VETO_BEFORE = regex.compile("(?ir)" + "|".join(f"({veto.before})" for veto in VETOES))
_VETO_AFTER = regex.compile("(?i)" + "|".join(f"({veto.after})" for veto in VETOES))


def find_veto(reply: Reply, value: Span) -> str | None:
    """Return the name of the veto that rules the value out, if there is one."""
    text = reply.text
    found = _match_veto_before(words_before(text, value.start))
    if not found and not is_at_end(text, value.end):
        found = _VETO_AFTER.match(text, value.end, value.end + 120)
    if not found or not found.lastindex:
        return None
    veto = VETOES[found.lastindex - 1]
    if value.kind in ("box", "tag") and not veto.applies_to_boxes:
        return None
    if veto.unless_asked and veto.unless_asked.search(reply.question[-MAX_STATEMENT:]):
        return None
    return veto.name


@cached_small
def _match_veto_before(words: str) -> regex.Match[str] | None:
    return _VETO_BEFORE.match(words)
