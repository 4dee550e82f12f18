"""The tags with which models mark their thinking, and the thinking that a prompt leaves open.

To support a new way of marking thinking, add an entry to `FORMATS`.
"""

import re
from typing import NamedTuple


class ThinkingFormat(NamedTuple):
    """One way to mark thinking."""

    open: str
    close: str
    has_channels: bool = False  # Thinking is a message on a channel of its own, which channels.py finds.


THINK = ThinkingFormat("<think>", "</think>")
HARMONY = ThinkingFormat(  # This is gpt-oss's format.
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", True
)
MUSE = ThinkingFormat("to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", True)
INKLING = ThinkingFormat("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", True)
FORMATS = (
    THINK,
    ThinkingFormat("<thinking>", "</thinking>"),
    ThinkingFormat("<thought>", "</thought>"),
    ThinkingFormat("<seed:think>", "</seed:think>"),
    ThinkingFormat("<mm:think>", "</mm:think>"),
    ThinkingFormat("<ifm|think>", "</ifm|think>"),
    ThinkingFormat("<ifm|think_fast>", "</ifm|think_fast>"),
    ThinkingFormat("<ifm|think_faster>", "</ifm|think_faster>"),
    ThinkingFormat("[THINK]", "[/THINK]"),
    ThinkingFormat("<start_working_out>", "<end_working_out>"),
    ThinkingFormat("◁think▷", "◁/think▷"),
    ThinkingFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ThinkingFormat("<|begin_of_thought|>", "<|end_of_thought|>"),
    ThinkingFormat("<|channel>thought", "<channel|>"),
    ThinkingFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    HARMONY,
    MUSE,
    INKLING,
)

# These two formats are ordinary words, so they are read only where something shows that they are in use.
GRANITE = ThinkingFormat("Here is my thought process:", "Here is my response:")
BARE_HARMONY = ThinkingFormat("analysis", "assistantfinal", True)  # Decoding has dropped its special tokens.

TAGS = tuple(tag for form in FORMATS for tag in (form.open, form.close))
TAG = re.compile("|".join(map(re.escape, TAGS)))
_OPENED_BY = {form.open: form for form in FORMATS}
_LAST_CHARACTERS = {tag[-1] for tag in TAGS}


def left_open(text: str, own: ThinkingFormat | None = None) -> ThinkingFormat | None:
    """Return the thinking that is open at the end of a prompt or a prefill. `own` is the user's format."""
    if own and text.rfind(own.open) > text.rfind(own.close):
        return own
    opened = None
    for tag in TAG.findall(text):
        if opened is None:
            opened = _OPENED_BY.get(tag)
        elif tag == opened.close:
            opened = None
    return opened


def prefill_ending(prompt: str, own: ThinkingFormat | None = None) -> str | None:
    """Return the opening tag that ends a rendered prompt, with the white space after it.

    The result is "" if the prompt turns thinking off with an empty thought, and None if it shows neither.
    """
    text = prompt.rstrip()
    # Every prompt comes here, and its last character rules out most of them at once.
    if not own and (not text or text[-1] not in _LAST_CHARACTERS or not text.endswith(TAGS)):
        return None
    for form in (own, *FORMATS) if own else FORMATS:
        if text.endswith(form.open):
            return form.open + prompt[len(text) :]
        if text.endswith(form.close):
            before = text.removesuffix(form.close).rstrip().removesuffix(form.open)
            # A prompt such as "Reason in <think>...</think>" only mentions the tags.
            return None if before.endswith((" ", ".")) else ""
    return None
