"""Which of a reply's answers it stands by: not one it denied or corrected, and all that it hedges between."""

import re
from collections.abc import Sequence

import regex

from rl_rewards.rules.verifier.extract.closing import is_presented, stated
from rl_rewards.rules.verifier.extract.markers import CUT_OFF, bold, marked
from rl_rewards.rules.verifier.extract.prose import SENTENCE_END, Kind, Mark, has_digits, value_at, values_in
from rl_rewards.rules.verifier.limits import MAX_MARKERS, MAX_REPLY


class NoAnswer(Exception):
    """The reply gives none. The message says why."""


_SPECIAL_TOKEN = re.compile(
    r"<(?:[|｜][^<>]{1,30}[|｜]|/s|eo[aes]|end_of_turn|pad|/?(?:p|b|br|final|solution))>"
)
_DECORATION = r"(?:[\s$*:{}]|\\[()\[\]])*+"
_DENIED_BEFORE = regex.compile(
    rf"(?ir)(?:(?:\bnot|n['’]t|\bnever|\bcannot|\bnor|\bneither|\brather than|\binstead of|\bother than|"
    rf"\banything but|\b(?:wrong|incorrect) answer is|≠|\\neq?|不是|不为|不等于|不选|不可能是)"
    rf"(?: (?:be|equals?|to|exactly|simply|just|choose))*{_DECORATION}"
    r"|(?:(?:\bnot|n['’]t) (?:think|believe|say|true|sure)|\bdoubt|\b(?:false|wrong) (?:that|to say))\b[^.,;\n]{0,40})"
)
_BOUND_BEFORE = regex.compile(
    r"(?ir)(?:\bthan(?: or equal to)?|answer is (?:at (?:least|most)|over|under|above|below))\s*"
)
_WRONG = r"(?:wrong|incorrect|false|a mistake|impossible|not (?:the (?:\w+ )?answer|correct|right|it))\b"
_DENIED_AFTER = regex.compile(
    rf"(?i){_DECORATION}(?:(?:is|was|would be) {_WRONG}|(?:isn['’]t|cannot be) (?:the|correct|right)|是?(?:错误|不正确|不对))"
)
_RETRACTED = regex.compile(
    rf"(?is)(?:\W|\b(?:but|wait|hmm+|oh|oops|sorry|no|actually|however)\b){{0,40}}?"
    rf"(?:(?:that|this|it|which)(?: answer)?(?: is| was|['’]s) {_WRONG}|wait,? no\b|no,? wait\b|no[,!] |I mean[t ]|"
    r"scratch that|just kidding|actually,? (?=it(?:['’]s| is| should)|[\d$])|不对)"
    r"|.{0,300}?\b(?:I made an? (?:mistake|error)|I was wrong|correction:)"
)
_CORRECTS = re.compile(
    r"(?i)\b(?:wait|actually|mistake|wrong|incorrect|error|correct(?:ion|ed|ing)?|sorry|oops|rather|instead|no|I mean|"
    r"re-?(?:check|comput|calculat|consider)\w*)\b(?<!the correct)|不对|更正|错"
)
_CONCLUDES = re.compile(
    r"(?i)\b(?:so|therefore|thus|hence|finally|which|giv(?:es|ing)|in total)\b|所以|因此|综上|故"
)
_ALSO = (
    r"(?:\bor\b|\b(?:maybe|perhaps|possibly|alternatively)\b|\b(?:could|might|may|can)(?: also| well)? be\b|"
    r"\b(?:another|other|second) (?:possib\w+|answer|option|candidate|guess)\b|\bis also\b|或者?|也可能是?|也许是?)"
)
_HEDGES = regex.compile(rf"(?i){_ALSO}")
_HEDGE_BEFORE = regex.compile(rf"(?ir)(?:\bor|或者?)(?: (?:maybe|perhaps|possibly))?{_DECORATION}")
_HEDGE_AFTER = regex.compile(
    rf"(?i){_DECORATION}(?: ?[a-z]++(?<!\bor)){{0,2}}?(?:\W|\b(?:but|though|although|however|and|it|this|the answer)\b){{0,12}}?"
    rf"{_ALSO}(?:[ ,]*+(?:{_ALSO}|it['’]s\b|(?:it|is|the|answer|even|else|also|equivalently)\b))*+"
)
_OPEN_ENDED = re.compile(r" (?:more|less|fewer|greater|higher|lower|not|something|any)\b")
_SEPARATORS = re.compile(r"\\(?:q?quad|text)|\b(?:and|or|[a-z](?:_\S+)?\s*=)|[\W_和或]")
_ANNOUNCEMENT = re.compile(r"(?i)\b(?:the|my|final|answer|is|it)\b|答案[是为]?")


def final_answers(text: str, kinds: Sequence[Kind], question: str, strict: bool) -> list[str]:
    """The final answer, or several if the reply gives them side by side. Raises `NoAnswer`."""
    text = _SPECIAL_TOKEN.sub("\n", text[-MAX_REPLY:]).rstrip()
    for _ in range(MAX_MARKERS):
        marks = _standing(text, _candidates(text, kinds, question, strict))
        last = marks[-1]
        if not (len(text) - last.end > 4 and (retraction := _RETRACTED.match(text, last.end))):
            break
        text = text[retraction.end() :]
    else:
        raise NoAnswer("it keeps taking its answer back")
    together = [last]
    for earlier in reversed(marks[:-1]):
        if not _side_by_side(text, earlier, together[0]):
            break
        together.insert(0, earlier)
    together = [*_hedge_before(text, together[0], kinds), *together, *_hedge_after(text, last, kinds)]
    answers = [answer for mark in together for answer in _contents(mark, kinds, question)]
    return list(dict.fromkeys(answers))


def _candidates(text: str, kinds: Sequence[Kind], question: str, strict: bool) -> list[Mark]:
    if marks := marked(text, kinds):
        return marks
    marks = bold(text, kinds)
    if marks and (strict or not _concludes_after(text, marks[-1], kinds, question)):
        return marks
    if strict:
        raise NoAnswer("no marked answer")
    return stated(text, kinds, question)


def _concludes_after(text: str, mark: Mark, kinds: Sequence[Kind], question: str) -> bool:
    """Whether bold text was only emphasis on the way to a result."""
    last = next(iter(stated(text, kinds, question)[-1:]), mark)
    between = text[mark.end : last.start]
    if last.start < mark.end or last.kind == "text":
        return False
    return bool(_CONCLUDES.search(between)) or (is_presented(text, last) and not is_presented(text, mark))


def _standing(text: str, marks: list[Mark]) -> list[Mark]:
    """Those that count as answers."""
    standing: list[Mark] = []
    for mark in marks[-MAX_MARKERS:]:
        if _is_denied(text, mark):
            standing = [] if any(mark.answer == other.answer for other in standing) else standing
        elif not (standing and _is_remark(text, standing[-1], mark)):
            standing.append(mark)
    if not standing:
        raise NoAnswer("the answer is negated" if marks else "no final answer")
    return standing


def _is_denied(text: str, mark: Mark) -> bool:
    before = (max(0, mark.start - 80), mark.start)
    return bool(
        _DENIED_BEFORE.match(text, *before)
        or _DENIED_AFTER.match(text, mark.end)
        or (mark.kind == "math" and _BOUND_BEFORE.match(text, *before))
    )


def _is_remark(text: str, earlier: Mark, mark: Mark) -> bool:
    """Whether it only talks about the answer given before, or about some other case."""
    between = text[earlier.end : mark.start]
    if mark.kind in ("box", "tag"):
        return mark.answer == "" and bool(re.search(r"(?i)\b(?:in|within|inside)\W*$", between[-20:]))
    if _CORRECTS.search(between):
        return False
    return (mark.kind == "text" and earlier.kind != "text") or bool(
        re.search(r"(?i)\bif\b[^.\n]*answer[^.\n]*$", between[-200:])
    )


def _side_by_side(text: str, earlier: Mark, later: Mark) -> bool:
    """Whether both are put forward, rather than the later one replacing or following from the earlier."""
    between = text[earlier.end : later.start]
    if len(between) > 120 or _CORRECTS.search(between):
        return False
    if _HEDGES.search(between):
        return not _CONCLUDES.search(between)
    if "=" in earlier.answer + later.answer and later.kind == "math":
        return False  # lines of working
    if not (words := _SEPARATORS.sub(" ", between).strip()):
        return "=" not in between or bool(re.search(r"and|[,;\n]", between))
    if not _ANNOUNCEMENT.sub("", words).strip():  # "Answer: 1. Answer: 2."
        return words != "is" and bool(_ANNOUNCEMENT.search(text, max(0, earlier.start - 12), earlier.start))
    in_one_sentence = not SENTENCE_END.search(between) and not _CONCLUDES.search(between)
    return (
        in_one_sentence
        and later.kind == earlier.kind == "box"
        and bool(re.search(r"\band\b|[,;，]", between))
    )


def _hedge_before(text: str, mark: Mark, kinds: Sequence[Kind]) -> list[Mark]:
    """The 5 of "either 5 or \\boxed{7}"."""
    if not (hedge := _HEDGE_BEFORE.match(text, max(0, mark.start - 40), mark.start)):
        return []
    before = text[max(0, hedge.start() - 80) : hedge.start()].rstrip(" ,")
    values = [value for value in values_in(before, 0, kinds[0]) if value.end >= len(before) - 2]
    return [value for value in values if value.kind != "math" or has_digits(value.answer)]


def _hedge_after(text: str, mark: Mark, kinds: Sequence[Kind]) -> list[Mark]:
    """The 7 of "\\boxed{5}, though it could be 7"."""
    if len(text) - mark.end < 3 or not (hedge := _HEDGE_AFTER.match(text, mark.end, mark.end + 200)):
        return []
    if _OPEN_ENDED.match(text, hedge.end()):
        raise NoAnswer("the answer is left open")
    value = value_at(text, hedge.end(), [kind for kind in kinds if kind != "text"] or kinds)
    return [value] if value else []


def _contents(mark: Mark, kinds: Sequence[Kind], question: str) -> list[str]:
    if mark.answer == CUT_OFF:
        raise NoAnswer("the answer is cut off, or too long")
    if not mark.answer.strip():
        raise NoAnswer("the answer is empty")
    if mark.kind != "tag":
        return [mark.answer]
    inside = mark.answer.strip()
    if kinds[0] == "text" and "boxed" not in inside and not re.search(r"\bis\b|:", inside):
        return [inside]
    try:
        return final_answers(inside, kinds, question, strict=False)
    except NoAnswer:
        return [inside]
