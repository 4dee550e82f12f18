"""Which of a reply's answers it stands by."""

import re
from collections.abc import Sequence

from rl_rewards.rules.verifier.extract import stance
from rl_rewards.rules.verifier.extract.closing import is_presented, stated
from rl_rewards.rules.verifier.extract.markers import CUT_OFF, emphasised, marked
from rl_rewards.rules.verifier.extract.prose import Kind, Mark, NoAnswer
from rl_rewards.rules.verifier.limits import MAX_MARKERS, MAX_REPLY

_END_TOKEN = re.compile(r"<(?:[|｜][^<>]{1,30}[|｜]|/s|eo[aes]|end_of_turn|pad|/?(?:p|br|final|solution))>")
_CALCULATOR_NOTE = re.compile(r"<<[^<>=]{1,80}=[^<>]{1,40}>>")  # GSM8K's <<3+4=7>>
_OPENING = re.compile(r"(?i)(?:the )?(?:final )?answer(?: is:?|:)")
_SENTENCE_IN_BOX = re.compile(r"\\text\{((?:Yes|No), [^{}]*)\}")
_MAX_RETRACTIONS = 3


def final_answers(text: str, kinds: Sequence[Kind], question: str, strict: bool) -> list[str]:
    """The final answer, or several if the reply gives them side by side. A hedge is one: "5 or 7"."""
    text = _CALCULATOR_NOTE.sub("", _END_TOKEN.sub("\n", text[-MAX_REPLY:])).rstrip()
    for _ in range(_MAX_RETRACTIONS):
        marks = _standing(text, _candidates(text, kinds, question, strict))
        if (rest := stance.after_retraction(text, marks[-1])) is None:
            break
        text = rest
    else:
        raise NoAnswer("it keeps taking its answer back")

    together, conjunctions = [marks.pop()], []
    while marks and (conjunction := stance.conjunction(text, marks[-1], together[0])):
        together.insert(0, marks.pop())
        conjunctions.append(conjunction)
    guesses = stance.alternatives(text, together[0], together[-1], kinds)
    contents = (_contents(mark, kinds, question, alone=len(together) < 3) for mark in together + guesses)
    answers = list(dict.fromkeys(answer for content in contents for answer in content))
    return [" or ".join(answers)] if guesses or "or" in conjunctions else answers


def ends_on(text: str, answer: str, strict: bool) -> bool:
    """Whether its one answer is this very text, which may be more sentences than a search would take."""
    untagged = text.removesuffix("</answer>")
    ending = next(filter(untagged.endswith, (answer, f"{answer}.", f"{answer}\n")), None)
    if ending is None:
        return False
    if not (lead := untagged.removesuffix(ending)):
        return not strict
    earlier, _, opening = lead.rstrip().rpartition("\n")
    is_marker = _OPENING.fullmatch(opening) if untagged == text else opening == "<answer>"
    return bool(is_marker) and not re.search("(?i)answer|boxed|####", earlier[-MAX_REPLY:])


def _candidates(text: str, kinds: Sequence[Kind], question: str, strict: bool) -> list[Mark]:
    if marks := marked(text, kinds):
        if kinds[0] == "text" or any(mark.kind != "text" for mark in marks):
            return marks
        # "Answer: There are 7 apples."
        return stated(text, [kind for kind in kinds if kind != "text"], question, marks[-1].start) or marks
    marks = emphasised(text, kinds)
    if strict and not marks:
        raise NoAnswer("no marked answer")
    closing = [] if strict else stated(text, kinds, question)
    return closing if closing and (not marks or _supersedes(text, closing[-1], marks[-1])) else marks


def _supersedes(text: str, closing: Mark, bold: Mark) -> bool:
    """Whether the bold text was only emphasis on the way to a result."""
    if closing.kind == "text":
        return False
    if closing.start < bold.end:
        return bold.kind == "text"
    concludes = stance.CONCLUDES.search(text, bold.end, closing.start)
    same_line = "\n" not in text[bold.end : closing.start]
    offered = is_presented(text, closing) and not is_presented(text, bold) and (same_line or bold.start > 0)
    return bool(concludes) or offered or bold.kind == "text"


def _standing(text: str, marks: list[Mark]) -> list[Mark]:
    """Those that count as answers."""
    standing: list[Mark] = []
    for mark in marks[-MAX_MARKERS:]:
        if stance.is_supposed(text, mark):
            continue
        if stance.is_denied(text, mark):
            standing = [] if any(mark.answer == other.answer for other in standing) else standing
        elif not (standing and stance.is_remark(text, standing[-1], mark)):
            standing = [*(other for other in standing if other.answer), mark]
    if not standing:
        raise NoAnswer("the answer is negated, or only supposed" if marks else "no final answer")
    return standing


def _contents(mark: Mark, kinds: Sequence[Kind], question: str, alone: bool) -> list[str]:
    if mark.answer == CUT_OFF:
        raise NoAnswer("the answer is cut off, or too long")
    if not mark.answer:
        raise NoAnswer("the answer is empty")
    # A tag may hold a sentence, or a whole solution with its own box.
    if mark.kind == "box" and kinds[0] == "yes/no" and (words := _SENTENCE_IN_BOX.fullmatch(mark.answer)):
        mark = mark._replace(answer=words[1], kind="tag")
    if mark.kind == "tag" and alone and (kinds[0] != "text" or re.search(r"boxed|\bis\b|:", mark.answer)):
        try:
            return final_answers(mark.answer, kinds, question, strict=False)
        except NoAnswer:
            pass
    return [mark.answer]
