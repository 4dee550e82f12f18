"""Answers that a reply marks as such: in a box or a tag, after a phrase, or in bold."""

import re
from collections.abc import Iterator, Sequence

import regex

from rl_rewards.rules.verifier.extract.prose import NOUNS, SENTENCE_END, Kind, Mark, value_at
from rl_rewards.rules.verifier.limits import MAX_ANSWER, MAX_MARKERS, MAX_TOKENS
from rl_rewards.rules.verifier.parse.notation import normalize
from rl_rewards.rules.verifier.parse.units import read_unit

CUT_OFF = "\0cut off"  # the answer of a box or a tag that never closes

# Where a marker may be. Finding these is several times as fast as searching for the patterns below.
_CUES = (
    "boxed",
    "fbox",
    "answer",
    "Answer",
    "ANSWER",
    "####",
    "\nA:",
    "答",
    "故选",
    "ct option",
    "ct choice",
)
_BOX = re.compile(r"(?:boxed|fbox)\s{0,9}\{|(?<=\\)boxed(?:$| ([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAG = re.compile(r"(?is)(?:(?<=<)|(?<=<final_))answer>(?:(.*?)</(?:final_)?answer>)?")
_PHRASE = regex.compile(
    r"""(?ix)
    (?: (?<!(?:this|your|wrong|incorrect|(?:check|verify)(?:ing)?\ (?:the|our|my))\ ) answers?
      | (?<=\bcorre)ct\ (?:option|choice) )
    (?: \ (?:choices?|options?|here) | \ (?:to|for)\ (?:the|this|your)\ (?:question|problem) )? [*"}]*
    (?: \s{0,9} [:：]
      | \ (?:is|are|(?:would|should|must|will|seems\ to)\ be)\b
      | (?<=(?-i:A)nswer|final\ answer) (?:\ ?=|\ [-–—→]\ )       # but not a line of code
      | (?<=(?:^|\n) [#* ]{0,9} (?:final\ )? answer \**) \ *\n   # a heading
    )
    | 答案(?:应该?|就)? (?:[】\]是为:：]|选(?!项)|\*\*)+ | 答[:：] | 故选
    | (?P<letter>\nA:) | (?P<hashes>\#\#\#\#)
    """
)
_COMMENT = re.compile(r"(?i)(?:(?:in)?correct|right|wrong|not|based|as follows|given)\b")
_BOLD = re.compile(
    r"\*\*(?<![\w)]..)(?![\s*])([^*\n]{1,200})\*\*(?![:：\d])|\\(?:textbf|mathbf)\{([^{}]{1,200})\}"
)
_ANSWER_FIRST = re.compile(r"(?i)([^\n]{1,200})(?=\n\W{0,9}(?:explanation|reason|because|解析))")
_TYPESET_UNIT = re.compile(
    r"(?:(?:[ ~/]|\\[ ,;]){0,4}\\(?:text|mathrm)\{[^{}]{1,40}\}(?:\^(?:\d|\{-?\d\}))?){1,4}"
)
_AFTER_MATH = re.compile(r"\$*(?:\\[)\]])?(?:(\\?%)|(?= ?[^\W\d]))")


def marked(text: str, kinds: Sequence[Kind]) -> list[Mark]:
    """In order. A phrase that leads up to a box or a tag leaves the marking to it."""
    cues = _cues(text)
    enclosed = list(_enclosed(text, cues))
    marks = enclosed.copy()
    for cue in cues:
        following = next((mark.start for mark in enclosed if mark.end > cue), len(text))
        if following <= cue or not (phrase := _PHRASE.match(text, cue)):
            continue
        if following < len(text) and _leads_up(text[phrase.end() : following]):
            continue
        if (mark := _after(phrase, kinds)) and mark.end <= following:
            marks.append(mark)
    return sorted(marks)


def emphasised(text: str, kinds: Sequence[Kind]) -> list[Mark]:
    """Values that stand alone in bold, or on a first line above their explanation."""
    marks = []
    for found in filter(None, [_ANSWER_FIRST.match(text), *list(_BOLD.finditer(text))[-MAX_MARKERS:]]):
        inside = found[found.lastindex or 0].rstrip(".。 ")
        value = value_at(inside, 0, kinds)
        whole = value and (value.end == len(inside) or value.kind == "choice")
        if value and whole and not (found.re is _BOLD and _is_heading(found, value)):
            unit = _unit_after(text, found.end()) if inside[-1:].isdigit() else ""
            marks.append(Mark(found.start(), found.end(), value.answer + unit, value.kind))
    return marks


def _cues(text: str) -> list[int]:
    cues: list[int] = []
    for cue in _CUES:
        position, enough = len(text), len(cues) + MAX_MARKERS
        while len(cues) < enough and (position := text.rfind(cue, 0, position)) >= 0:
            cues.append(position)
    return sorted(cues)[-MAX_MARKERS:]


def _is_heading(bold: re.Match[str], value: Mark) -> bool:
    text = bold.string
    opens_line = (
        not text[max(0, bold.start() - 6) : bold.start()].rpartition("\n")[2].strip("-*#. 0123456789")
    )
    goes_on = bold.end() < len(text) - 1
    numbering = text.startswith(".** ", bold.end() - 3)
    return bold[0].endswith((":**", "：**")) or (
        opens_line and goes_on and (value.kind == "text" or numbering)
    )


def _enclosed(text: str, cues: list[int]) -> Iterator[Mark]:
    covered = 0
    for cue in cues:
        if cue < covered:
            continue
        if (tag := _TAG.match(text, cue)) and "<answer>" not in (tag[1] or "").lower():
            mark = Mark(cue - 1, tag.end(), CUT_OFF if tag[1] is None else tag[1].strip(), "tag")
        elif box := _BOX.match(text, cue):
            mark = _box(text, box)
        else:
            continue
        covered = mark.end
        if "phantom" not in mark.answer:  # a blank to fill in, copied from the question
            yield mark


def _box(text: str, box: re.Match[str]) -> Mark:
    start = box.start() - text.endswith("\\", 0, box.start())
    if box[1]:
        return Mark(start, box.end(), box[1].rstrip("."), "box")
    depth = 1
    for _, brace in zip(
        range(MAX_TOKENS), _BRACE.finditer(text, box.end(), box.end() + MAX_ANSWER), strict=False
    ):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            inside = text[box.end() : brace.start()].strip()
            unit = _unit_after(text, brace.end()) if inside[-1:].isdigit() else ""
            return Mark(start, brace.end(), inside + unit, "box")
    return Mark(start, box.end(), CUT_OFF, "box")


def _unit_after(text: str, position: int) -> str:
    """The kg of "$\\boxed{8}$ kg"."""
    typeset = _TYPESET_UNIT.match(text, position)
    if typeset and read_unit(normalize(typeset[0]), nouns_allowed=False):
        return typeset[0]
    if not (closing := _AFTER_MATH.match(text, position)):
        return ""
    if closing[1]:
        return closing[1]
    words = NOUNS.match(text, closing.end(), closing.end() + 60)
    if not words or text.startswith(("$", "\\"), words.end()) or not read_unit(words[0], nouns_allowed=False):
        return ""
    return rf"\text{{{words[0]}}}"


def _leads_up(between: str) -> bool:
    return len(between) < 200 and not SENTENCE_END.search(between.lstrip(" \n:$\\[(*"))


def _after(phrase: regex.Match[str], kinds: Sequence[Kind]) -> Mark | None:
    value = value_at(phrase.string, phrase.end(), kinds)
    if not value or (value.kind == "text" and _COMMENT.match(value.answer)):
        return None
    rest = phrase.string[value.end : value.end + 200]
    if phrase["hashes"] and (rest if value.kind == "text" else rest.partition("\n")[0]).strip(" ."):
        return None  # a heading, such as "#### 2. Add them"
    if phrase["letter"] and ("choice" in kinds or "\nB:" in rest):
        return None  # the first of a list of options
    return value
