"""What the words around an answer do to it: deny it, take it back, or set another beside it."""

import re
from collections.abc import Sequence

import regex

from rl_rewards.rules.verifier.extract.prose import (
    SENTENCE_END,
    Kind,
    Mark,
    NoAnswer,
    has_digits,
    value_at,
    values_in,
)
from rl_rewards.rules.verifier.words import MAYBE

# Patterns with (?r) read backwards from the answer.
_ORNAMENTS = r"(?:[\s$*:{}]|\\[()\[\]])*+"
_WRONG = r"(?:wrong|incorrect|false|a mistake|impossible|not (?:the (?:\w+ )?answer|correct|right))\b(?! to)"
_DENIED_BEFORE = regex.compile(
    r"(?ir)(?:(?:\b(?:not|never|cannot|nor|neither|rather than|instead of|other than|anything but|except"
    r"|(?:wrong|incorrect) answer is|no longer|rul(?:e[sd]?|ing) out|different from|a mistake to answer)"
    r"|n['’]t|≠|\\neq?|不(?:是|为|等于|选|可能是)|并非|排除)"
    rf"(?: (?:be|equals?|going|to|exactly|simply|just|possibly|choose))*{_ORNAMENTS}"
    r"|(?:(?:\bnot|n['’]t) (?:think|believe|say|true|sure)|\bdoubt"
    r"|\b(?:false|wrong|unlikely) (?:that|to say))\b[^.,;\n]{0,40})"
)
_DENIED_AFTER = regex.compile(
    rf"(?i){_ORNAMENTS}(?:(?:is|was|would be) {_WRONG}|(?:isn['’]t|cannot be) (?:the|correct|right)"
    r"|是?(?:错误|不正确|不对))"
)
_ONLY_RELATED = regex.compile(
    r"(?ir)(?:\b(?:than(?: or equal to)?|half of|twice|multiple of|divisible by|close to"
    r"|answer is (?:at least|at most|over|under|above|below))|[大小]于)\s*"
)
_SUPPOSED = regex.compile(
    r"(?ir)\b(?:if|suppose|assum(?:e|ing)|whether|no way|some say)(?: that)? "
    r"(?:the answer|it) (?:is|were|was)\s*"
)
_IT_IS = r"(?=\bit(?:['’]s| is| should be)(?: actually| really)? [\d$-])"
_RETRACTED = regex.compile(
    r"(?is)(?:\W|\b(?:but|wait|hmm+|oh|oops|sorry|no|actually|however)\b){0,40}?"
    rf"(?:(?:that|this|it|which)(?: answer)?(?: is| was|['’]s) {_WRONG}|wait,? no\b|no,? wait\b|no[,!] "
    r"|(?:that|this) (?:can['’]t|cannot) be right|on second thoughts?,? (?=[\d$]|it\b)"
    r"|I meant? |or rather|scratch that|just kidding|actually,? (?=it(?:['’]s| is| should)|[\d$])|不对)"
    rf"|.{{0,300}}?\b(?:I made an? (?:mistake|error)|I was wrong|I misread|I miscalculated|correction:"
    rf"|(?:wait|hmm|actually)\b.{{0,150}}?{_IT_IS})"
    rf"|\W{{0,9}}but {_IT_IS}"
)
CORRECTS = re.compile(
    r"(?i)\b(?:wait|actually|mistake|wrong|incorrect|error|correct(?:ion|ed|ing)|sorry|oops|rather|instead|no"
    r"|I mean|re-?(?:check|comput|calculat|consider)\w*)\b|不对|更正|错"
)
CONCLUDES = re.compile(
    r"(?i)\b(?:so|therefore|thus|hence|finally|which|giv(?:es|ing)|in total)\b|所以|因此|综上|故"
)
_ALSO = (
    rf"(?:\b(?:or|unless|versus|vs)\b|或者?|还是|{MAYBE}"
    r"|\b(?:could|might|may|can(?= also))(?: also| well)? be\b|\bis also\b"
    r"|\b(?:another|other|second) (?:possib\w+|answer|option|candidate|guess)\b)"
)
_FILLER = r"\bit['’]s\b|\b(?:it|is|the|answer|even|else|also|equivalently)\b"
_OR_BEFORE = regex.compile(
    rf"(?ir){_ALSO}(?:[ ,]*+(?:{_ALSO}|{_FILLER}))*{_ORNAMENTS}(?:\b[a-z] ?={_ORNAMENTS})?"
)
_OR_AFTER = regex.compile(
    rf"(?i){_ORNAMENTS}(?: ?[a-z]++(?<!\bor)){{0,2}}?"  # a unit
    r"(?:\W|\b(?:but|though|although|however|hmm+|and|it|this|the answer|I (?:could|may) be wrong)\b){0,12}?"
    rf"(?:{_ALSO}(?:[ ,]*+(?:{_ALSO}|{_FILLER}))*+"
    r"|(?=\b(?:[\d./]+|[A-J]) (?:is (?:also|equally) (?:possible|plausible|likely)|could also be)))"
    rf"|{_ORNAMENTS}(?:,? ?if [^.\n]{{1,80}}? (?:and|or|otherwise)|[,;]) "  # 7 if it is odd, and 8 if not
    r"(?=\$?-?[\d./]+\$?(?: if | otherwise|\.?$))"
    r"|(?-i:\n(?=(?:-?[\d./]+|[A-J])(?:\n|$)))"  # a column of guesses
)
_OPEN_ENDED = re.compile(r" (?:more|less|fewer|greater|higher|lower|not|something|any)\b")
_SEPARATORS = re.compile(r"\\(?:q?quad|text)|\band\b|\b[a-z](?:_\S{1,4})?\s*=|(?<=\n)\d+[.)]|[\W_和]")
_OTHER_CASE = re.compile(r"(?i)\bif\b[^.\n]*answer[^.\n]*$")
_INSTRUCTION = re.compile(r"(?i)\b(?:in|within|inside)\W*$")
_NEXT_GUESS = re.compile(r"(?i)\W*(?:option|answer|guess|case) [2-9]\W*")
_ROOT = re.compile(r"\W*([a-z])(?:_\S{1,3})? ?= ?-?\d+\W*")
_MAX_GAP = 120  # characters between answers that stand side by side


def is_denied(text: str, mark: Mark) -> bool:
    before = (max(0, mark.start - 80), mark.start)
    return bool(
        _DENIED_BEFORE.match(text, *before)
        or _DENIED_AFTER.match(text, mark.end, mark.end + 80)
        or (mark.kind == "math" and _ONLY_RELATED.match(text, *before))
    )


def is_supposed(text: str, mark: Mark) -> bool:
    return mark.kind != "box" and bool(_SUPPOSED.match(text, max(0, mark.start - 40), mark.start))


def after_retraction(text: str, mark: Mark) -> str | None:
    """The rest of the reply, if it takes this answer back."""
    retraction = len(text) - mark.end > 4 and _RETRACTED.match(text, mark.end, mark.end + 400)
    return text[retraction.end() :] if retraction else None


def is_remark(text: str, earlier: Mark, mark: Mark) -> bool:
    """Whether it only talks about the answer given before, or about some other case."""
    between = text[max(earlier.end, mark.start - 200) : mark.start]
    if mark.kind in ("box", "tag"):
        return not mark.answer and bool(_INSTRUCTION.search(between))
    in_words = mark.kind == "text" and earlier.kind != "text"
    return (in_words or bool(_OTHER_CASE.search(between))) and not CORRECTS.search(between)


def conjunction(text: str, earlier: Mark, later: Mark) -> str | None:
    """How both are put forward, "or" or "and"; None if the later replaces the earlier or follows from it."""
    between = text[earlier.end : later.start]
    if len(between) > _MAX_GAP or CORRECTS.search(between):
        return None
    if _OR_BEFORE.match(text, earlier.end, later.start):
        return "or"
    if _NEXT_GUESS.fullmatch(between):
        return "or"
    if later.kind == "math" and "=" in earlier.answer + later.answer and not _are_roots(earlier, later):
        return None  # lines of working
    if later.kind == "math" and between == ".\n\n" and text[: earlier.start][-1:] not in ("", "\n"):
        return None  # a value by itself, below a paragraph
    if not (words := _words(between)):
        return "and" if "=" not in between or re.search(r"and|[,;\n]", between) else None
    introduction = _words(text[max(0, earlier.start - _MAX_GAP) : earlier.start])
    if introduction[-len(words) :] == words != ["is"]:
        return "or"  # "Answer: 1. Answer: 2."
    in_one_sentence = not SENTENCE_END.search(between) and not CONCLUDES.search(between)
    listed = in_one_sentence and earlier.kind == later.kind == "box" and re.search(r"\band\b|[,;，]", between)
    return "and" if listed else None


def alternatives(text: str, first: Mark, last: Mark, kinds: Sequence[Kind]) -> list[Mark]:
    """Unmarked guesses beside the answers: the 5 and the 9 of "5 or \\boxed{7}, though it could be 9"."""
    found: list[Mark] = []
    if before := _OR_BEFORE.match(text, max(0, first.start - 40), first.start):
        lead = text[max(0, before.start() - 80) : before.start()].rstrip(" ,")
        nearest = [value for value in values_in(lead, 0, kinds[0]) if value.end >= len(lead) - 2]
        found += [value for value in nearest if value.kind != "math" or has_digits(value.answer)]
    if len(text) - last.end > 2 and (after := _OR_AFTER.match(text, last.end, last.end + 200)):
        if _OPEN_ENDED.match(text, after.end()):
            raise NoAnswer("the answer is left open")
        found += filter(
            None, [value_at(text, after.end(), [kind for kind in kinds if kind != "text"] or kinds)]
        )
    return found


def _are_roots(earlier: Mark, later: Mark) -> bool:
    """True of x = 1 and x = 2, as neither can be a step towards the other."""
    first, second = _ROOT.fullmatch(earlier.answer), _ROOT.fullmatch(later.answer)
    return bool(first and second and first[1] == second[1])


def _words(text: str) -> list[str]:
    return _SEPARATORS.sub(" ", text).lower().split()
