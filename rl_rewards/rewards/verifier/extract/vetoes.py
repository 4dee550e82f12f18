"""The words that make a value no answer. The tests hold each veto to its two examples."""

from typing import NamedTuple

import regex

from rl_rewards.rewards.verifier.extract.prose import Mark, is_last, lead_up
from rl_rewards.rewards.verifier.limits import cached_small


class Veto(NamedTuple):
    name: str
    refuses: str
    spares: str
    before: str = "(?!)"  # the words that lead up to the value
    after: str = "(?!)"
    of_boxes: bool = True


_MARKUP = r"(?:[\s$*:{}]|\\[()\[\]])*"
_WRONG = r"(?:wrong|incorrect|false|a mistake|impossible|not (?:the (?:\w+ )?answer|correct|right))\b(?! to)"
VETOES = (
    Veto(
        "denied",
        refuses=r"The answer is not \boxed{7}.",
        spares=r"The number that is not even is \boxed{7}.",
        before=r"(?:\b(?:not|never|cannot|nor|neither|rather than|instead of|other than|anything but|except"
        r"|no longer|rul(?:e[sd]?|ing) out|different from|mistake to answer)|n['’]t|≠|\\neq?|并非|排除"
        r"|不(?:是|为|等于|选|可能是))"
        rf"(?: (?:be|equals?|going|to|exactly|simply|just|possibly)){{0,4}}{_MARKUP}"
        r"|(?:(?:\bnot|n['’]t) (?:think|believe|say|true|sure)|\bunlikely that)\b[^.,;\n]{0,40}",
        after=rf"{_MARKUP}(?:(?:is|was|would be) {_WRONG}|(?:isn['’]t|cannot be) (?:the|correct|right)"
        r"|是?(?:错误|不正确))",
    ),
    Veto(
        "withdrawn",
        refuses=r"\boxed{7}. Wait, that is wrong.",
        spares=r"\boxed{7}. My first attempt was wrong.",
        after=r"(?:\W|\b(?:but|wait|hmm+|oh|oops|sorry|no|actually|however)\b){0,40}?(?:scratch that|不对"
        r"|just kidding"
        rf"|(?:that|this|which)(?: answer)?(?:(?: is|['’]s) {_WRONG}| (?:can['’]t|cannot) be right))",
    ),
    Veto(
        "only supposed",
        refuses="If the answer is 7, we get a contradiction.",
        spares="If we add them, the answer is 7.",
        before=r"\b(?:if|suppose|assum(?:e|ing)|whether|no way|some say)(?: that)?"
        r" (?:the answer|it) (?:is|were) ",
        of_boxes=False,
    ),
    Veto(
        "only a bound or a part",
        refuses="It is more than 7.",
        spares="He needs at least 7 tiles.",
        before=r"(?:\b(?:than(?: or equal to)?|half of|twice|multiple of|divisible by|close to"
        r"|answer is (?:at least|at most|over|under|above|below))|[大小]于) ?",
        of_boxes=False,
    ),
    Veto(
        "left open",
        refuses="It is 7 or more.",
        spares="It is 7, or more precisely 7.0.",
        after=rf"{_MARKUP},? ?or (?:maybe )?"
        r"(?:more|less|fewer|greater|higher|lower|not|something)\b(?! \w+ly\b)",
    ),
)
_BEFORE = regex.compile("(?ir)" + "|".join(f"({veto.before})" for veto in VETOES))  # (?r) reads backwards
_AFTER = regex.compile("(?i)" + "|".join(f"({veto.after})" for veto in VETOES))


def veto_on(text: str, value: Mark) -> str | None:
    found = _vetoed_by(lead_up(text, value.start))
    if not found and not is_last(text, value.end):
        found = _AFTER.match(text, value.end, value.end + 120)
    veto = found and VETOES[(found.lastindex or 0) - 1]
    return veto.name if veto and (veto.of_boxes or value.kind not in ("box", "tag")) else None


@cached_small
def _vetoed_by(words: str) -> regex.Match[str] | None:
    return _BEFORE.match(words)
