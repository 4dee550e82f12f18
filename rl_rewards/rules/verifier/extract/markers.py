"""Answers that a reply marks as such: in a box or a tag, after a phrase, or in bold."""

import re
from collections.abc import Iterator, Sequence

from rl_rewards.rules.verifier.extract.prose import Kind, Mark, sentence_end, value_at
from rl_rewards.rules.verifier.limits import MAX_ANSWER, MAX_MARKERS, MAX_TOKENS

CUT_OFF = "\0cut off"  # the answer of a box or a tag that never closes

# A quick scan for where a marker may be. The patterns below then look closer.
_CUE = re.compile(
    r"boxed|\\fbox|<answer>|<ANSWER>|[aA]nswer|ANSWER|####|\nA:|答|故选|orrect (?:option|choice)"
)
_BOX = re.compile(r"(?:boxed|\\fbox)\s{0,9}(?:(\{)|$)|(?<=\\)boxed ([^\s$]+)")
_BRACE = re.compile(r"\\.|[{}]")
_TAG = re.compile(r"(?is)<answer>(?:(.*?)</answer>)?")
_PHRASE = re.compile(
    r"""(?ix)
    (?: (?<!this\ )(?<!your\ )(?<!wrong\ )(?<!incorrect\ ) answers? | orrect\ (?:option|choice) )
    (?: \ (?:choices?|options?|here) | \ (?:to|for)\ (?:the|this|your)\ (?:question|problem) )? [*"}]*
    (?: \s* [:：=] | \ (?:is|are|(?:would|should|must|will)\ be|seems\ to\ be)\b | (?<=[\w*])[ ]*(?=\n) (?P<heading>) )
    | 答案(?:应该?|就)?(?:[】\]是为选:：]|\*\*)+ | 答[:：] | 故选 | \nA: (?P<alone>) | \#\#\#\# (?P<line>)
    """
)
_HEADING = re.compile(r"(?i)(?:^|\n)[#*\s]*(?:final |the )?$")
_COMMENT = re.compile(r"(?i)(?:in)?correct|right|wrong|not\b|based|as follows|given|unknown")
_BOLD = re.compile(
    r"(?<![\w)])\*\*(?![\s*])([^*\n]{1,200})\*\*(?![:：\d])|\\(?:textbf|mathbf)\{([^{}]{1,200})\}"
)


def marked(text: str, kinds: Sequence[Kind]) -> list[Mark]:
    """In order. A phrase that leads up to a box or a tag leaves the marking to it."""
    cues = [cue.start() for cue in _CUE.finditer(text)][-MAX_MARKERS:]
    enclosed = list(_enclosed(text, cues))
    marks = enclosed.copy()
    for cue in cues:
        phrase = _PHRASE.match(text, cue)
        if not phrase or any(mark.start <= cue < mark.end for mark in enclosed):
            continue
        following = next((mark.start for mark in enclosed if mark.start > cue), None)
        if following is not None and _leads_up_to(text, phrase.end(), following):
            continue
        if (mark := _after(phrase, kinds)) and not (following is not None and following < mark.end):
            marks.append(mark)
    return sorted(marks, key=lambda mark: mark.start)


def bold(text: str, kinds: Sequence[Kind]) -> list[Mark]:
    """Bold text that is a value and nothing else. A bold heading is not."""
    marks = []
    for found in list(_BOLD.finditer(text))[-MAX_MARKERS:]:
        inside = (found[1] or found[2]).rstrip(".。 ")
        value = value_at(inside, 0, kinds)
        if not value or inside.endswith((":", "：")) or (value.end < len(inside) and value.kind != "choice"):
            continue
        numbering = found[0].endswith(".**") and text[found.end() :][:1] == " "
        heading = (
            value.kind == "text"
            and text[found.start() - 1 : found.start()] in "\n"
            and found.end() < len(text) - 1
        )
        if not numbering and not heading:
            marks.append(Mark(found.start(), found.end(), value.answer, value.kind))
    return marks


def _enclosed(text: str, cues: list[int]) -> Iterator[Mark]:
    covered = 0
    for cue in cues:
        if cue < covered:
            continue
        if tag := _TAG.match(text, cue):
            if tag[1] is not None and "<answer>" in tag[1].lower():
                continue  # it only spoke of the tag
            mark = Mark(cue, tag.end(), CUT_OFF if tag[1] is None else tag[1], "tag")
        elif box := _BOX.match(text, cue):
            mark = _box(text, box)
        else:
            continue
        covered = mark.end
        if "phantom" not in mark.answer:  # a blank to fill in, copied from the question
            yield mark


def _box(text: str, box: re.Match[str]) -> Mark:
    start = box.start() - text.endswith("\\", 0, box.start())
    if box[2]:
        return Mark(start, box.end(), box[2].rstrip("."), "box")
    depth = 1
    for count, brace in enumerate(_BRACE.finditer(text, box.end(), box.end() + MAX_ANSWER)):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return Mark(start, brace.end(), text[box.end() : brace.start()].strip(), "box")
        if count > MAX_TOKENS:
            break
    return Mark(start, box.end(), CUT_OFF, "box")


def _leads_up_to(text: str, start: int, end: int) -> bool:
    between = text[start:end]
    return len(between) < 200 and (
        not between.strip(" \n:$\\[(*")
        or sentence_end(between, 0) == len(between)
        and between[-1] not in ".\n。"
    )


def _after(phrase: re.Match[str], kinds: Sequence[Kind]) -> Mark | None:
    text = phrase.string
    if phrase["heading"] is not None and not _HEADING.search(
        text[max(0, phrase.start() - 20) : phrase.start()] or "\n"
    ):
        return None
    value = value_at(text, phrase.end(), kinds)
    if not value or (value.kind == "text" and _COMMENT.match(value.answer)):
        return None
    # "#### 2. Add them" is a heading, and "A: 18" may be the first of a list of options.
    rest = text[value.end : value.end + 200]
    if phrase["line"] is not None and (
        rest.partition("\n")[0].strip(" .") or (value.kind == "text" and rest.strip(" ."))
    ):
        return None
    if phrase["alone"] is not None and ("choice" in kinds or "\nB:" in rest):
        return None
    return value
