"""The ways in which models mark their thinking. A new one is an entry in `FORMATS`."""

import re
from typing import NamedTuple

from rl_rewards.chat.markers import Markers


class Thinking(NamedTuple):
    open: str
    close: str
    around_reply: tuple[str, ...] = ()  # markers that enclose what follows the thinking

    def outside(self, text: str) -> list[str]:
        """The stretches that are not thinking. All before a lone closing tag is: a template opened it."""
        *closed, last = text.split(self.close)
        stretches = [piece.partition(self.open)[0] if self.open in piece else "" for piece in closed]
        if closed and not last.strip():
            return stretches  # it may have answered, then thought
        return [*stretches, last.partition(self.open)[0]]


THINK = Thinking("<think>", "</think>")
# Harmony has more channels than these two, and harmony.py reads them all.
HARMONY = Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>")
FORMATS = (
    THINK,
    Thinking("<thinking>", "</thinking>"),
    Thinking("<thought>", "</thought>"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<start_working_out>", "<end_working_out>"),
    Thinking("◁think▷", "◁/think▷"),
    Thinking("<|begin_of_thought|>", "<|end_of_thought|>", ("<|begin_of_solution|>", "<|end_of_solution|>")),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>", "<|END_RESPONSE|>")),
    HARMONY,
)

_OPENED_BY = {form.open: form for form in FORMATS}
_CLOSED_BY = {form.close: form for form in FORMATS}
TAGS = (*_OPENED_BY, *_CLOSED_BY)
TAG = re.compile("|".join(map(re.escape, TAGS)))
_OPENING = re.compile(rf"\s*({'|'.join(map(re.escape, _OPENED_BY))})")
_TAGS = Markers(TAGS)
_FIRST_CHARACTERS = {tag[0] for tag in TAGS}


def formats_in(text: str) -> list[Thinking]:
    """Those with a tag in the text. The one that opens the text comes first, since it encloses the others."""
    if not (tags := set(_TAGS.found_in(text))):
        return []
    found = [form for form in FORMATS if form.open in tags or form.close in tags]
    return sorted(found, key=lambda form: form is not opening(text)) if len(found) > 1 else found


def opening(text: str) -> Thinking | None:
    """The format whose opening tag starts the text."""
    match = _OPENING.match(text)
    return _OPENED_BY[match[1]] if match else None


def outside_thinking(text: str) -> list[str]:
    """The stretches of a turn that are not thinking. The last is its reply."""
    stretches = [text]
    for form in formats_in(text):
        stretches = [part for stretch in stretches for part in form.outside(stretch)]
        for marker in form.around_reply:
            stretches = [stretch.replace(marker, "") for stretch in stretches]
    return stretches


def left_open(text: str) -> Thinking | None:
    """The format of the thinking that the text ends inside."""
    for form in formats_in(text):
        text = text.rpartition(form.close)[2]
        if form.open in text:
            return form
    return None


def closes_unopened(text: str) -> bool:
    """Whether the first tag is a closing one."""
    tags = set() if opening(text) else set(_TAGS.found_in(text))
    return bool(tags) and min(tags, key=text.index) in _CLOSED_BY


def may_close_unopened(text: str) -> bool:
    """Take a quick look that rules out most replies, before `Rollout.closes_unopened_thinking` parses one."""
    if "assistantfinal" in text:  # This is HARMONY's closing tag without its special tokens.
        return True
    return any(first in text for first in _FIRST_CHARACTERS) and closes_unopened(text)


def prefill_ending(prompt: str) -> str | None:
    """The opening tag that ends a rendered prompt; "" if it turns thinking off; else None."""
    text = prompt.rstrip()
    if not text.endswith(TAGS):
        return None
    for form in FORMATS:
        if text.endswith(form.open):
            return form.open + prompt[len(text) :]
        if text.endswith(form.close):
            before = text.removesuffix(form.close).rstrip().removesuffix(form.open)
            return None if before.endswith((" ", ".")) else ""  # not "Reason in <think>...</think>"
    return None
