"""The tags with which models mark their thinking, and the search for tags in a text.

To support a new way of marking thinking, add an entry to `FORMATS`.
"""

import re
from collections.abc import Collection
from typing import NamedTuple


class ThinkingFormat(NamedTuple):
    """One way to mark thinking."""

    open: str
    close: str
    reply_tags: tuple[str, ...] = ()  # Some formats also enclose the reply that follows the thinking.


THINK = ThinkingFormat("<think>", "</think>")
# Harmony is gpt-oss's format. It has more channels than these two, and turns.py reads them all.
HARMONY = ThinkingFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
)
GEMMA = ThinkingFormat("<|channel>thought", "<channel|>")
FORMATS = (
    THINK,
    ThinkingFormat("<thinking>", "</thinking>"),
    ThinkingFormat("<thought>", "</thought>"),
    ThinkingFormat("<seed:think>", "</seed:think>"),
    ThinkingFormat("[THINK]", "[/THINK]"),
    ThinkingFormat("<start_working_out>", "<end_working_out>"),
    ThinkingFormat("◁think▷", "◁/think▷"),
    ThinkingFormat(
        "<|begin_of_thought|>", "<|end_of_thought|>", ("<|begin_of_solution|>", "<|end_of_solution|>")
    ),
    GEMMA,
    ThinkingFormat("<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>", "<|END_RESPONSE|>")),
    HARMONY,
)

# Decoding without special tokens leaves these words of harmony's closing tag, and of a tool result's header.
BARE_HARMONY_CLOSE = "assistantfinal"
BARE_HARMONY_RESULT = "to=assistant"

_OPENED_BY = {form.open: form for form in FORMATS}
_CLOSED_BY = {form.close: form for form in FORMATS}
_FORMAT_OF = _OPENED_BY | _CLOSED_BY
TAGS = tuple(_FORMAT_OF)
_LAST_CHARACTERS = {tag[-1] for tag in TAGS}
TAG = re.compile("|".join(map(re.escape, TAGS)))
_OPENING_TAG = re.compile(rf"\s*({'|'.join(map(re.escape, _OPENED_BY))})")


# Finding tags. Every reply is searched, so this part is written for speed.

# There is one pattern for each first character, because `re` is many times faster with a fixed start.
# The first matches <think>, </tool_call> or <|im_start|>. Its lookahead quickly rejects the `<` of "x < 1".
# Three tags go on past their first `>`, so they are spelt out.
_COMPOUND_TAGS = "|".join(re.escape(tag[1:]) for tag in (HARMONY.open, HARMONY.close, GEMMA.open))
_ANGLE_TAG = re.compile(rf"<(?=[a-z/|｜])(?:{_COMPOUND_TAGS}|[A-Za-z_:/|｜▁]{{2,30}}>)")
_MISTRAL_TAG = re.compile(r"\[(?:/?THINK|TOOL_[A-Z]{1,20})\]")
_KIMI_TAG = re.compile("◁/?think▷")

# `str.find` jumps to the next `<` far faster than `re` walks there, but each jump has a cost of its own.
# So a text gets one jump for this many characters, and `re` searches the rest.
_CHARS_PER_JUMP = 2000


def find_tags(text: str) -> list[str]:
    """Return whatever has the shape of a tag for thinking, a tool call or a tool result.

    Tags that start with the same character are in the order of the text.
    """
    tags: list[str] = []
    if "<" in text:
        tags = _ANGLE_TAG.findall(text) if len(text) < _CHARS_PER_JUMP else _angle_tags_in_long_text(text)
    # Mathematics is full of `[`, so the text must also have some rarer characters of THINK or TOOL_.
    if "[" in text and ("K" in text or ("O" in text and "_" in text)):
        tags += _MISTRAL_TAG.findall(text)
    if "◁" in text:
        tags += _KIMI_TAG.findall(text)
    return tags


def _angle_tags_in_long_text(text: str) -> list[str]:
    tags: list[str] = []
    position = -1
    for _ in range(len(text) // _CHARS_PER_JUMP):
        position = text.find("<", position + 1)
        if position < 0:
            return tags
        match = _ANGLE_TAG.match(text, position)
        if match:
            tags.append(match[0])
    return tags + _ANGLE_TAG.findall(text, position + 1)


def find_markup(text: str) -> list[str]:
    """Return the text's tags, then any words that harmony's tags leave without their special tokens."""
    markup = find_tags(text)
    # One search usually rules out both. A longer string is ruled out faster, and a text with no "=" can
    # only have the closing tag.
    needle = "assistant" if "=" in text else BARE_HARMONY_CLOSE
    if needle in text:
        markup += [words for words in (BARE_HARMONY_CLOSE, BARE_HARMONY_RESULT) if words in text]
    return markup


def thinking_tags(text: str, found: list[str] | None = None) -> list[str]:
    """Return the text's thinking tags in order. Pass what `find_tags` has `found` to save a search."""
    if found is None:
        found = find_tags(text)
    tags = [tag for tag in found if tag in _FORMAT_OF]
    if tags and tags[0][0] != tags[-1][0]:
        return TAG.findall(text)  # The tags start with different characters, so their order was lost.
    return tags


# Reading thinking.


def opening_format(text: str) -> ThinkingFormat | None:
    """Return the format whose opening tag starts the text, apart from white space."""
    match = _OPENING_TAG.match(text)
    return _OPENED_BY[match[1]] if match else None


def formats_used(text: str, tags: Collection[str]) -> list[ThinkingFormat]:
    """Return the formats of a text's thinking tags. A format that starts the text encloses the others.

    So that format comes first, and the others follow in the order of `FORMATS`.
    """
    formats = list({_FORMAT_OF[tag] for tag in tags})
    if len(formats) > 1:
        outermost = opening_format(text)
        formats.sort(key=lambda form: (form is not outermost, FORMATS.index(form)))
    return formats


def outside_thinking(text: str, tags: list[str] | None = None) -> list[str]:
    """Return the segments of a turn that are not thinking. The last segment is the turn's reply.

    Pass the turn's `thinking_tags` to save a search.
    """
    if tags is None:
        tags = thinking_tags(text)
    segments = [text]
    for form in formats_used(text, tags):
        segments = [part for segment in segments for part in _outside_format(segment, form)]
        for tag in form.reply_tags:
            segments = [segment.replace(tag, "") for segment in segments]
    return segments


def _outside_format(text: str, form: ThinkingFormat) -> list[str]:
    *closed_pieces, last_piece = text.split(form.close)
    segments = []
    for piece in closed_pieces:
        before, opening_tag, _ = piece.partition(form.open)
        # A piece with no opening tag is all thinking, because the template wrote that tag.
        segments.append(before if opening_tag else "")
    if closed_pieces and not last_piece.strip():
        return segments  # The model may have answered first and thought afterwards.
    return [*segments, last_piece.partition(form.open)[0]]


def left_open(text: str) -> ThinkingFormat | None:
    """Return the format of the thinking that is still open at the end of the text."""
    for form in formats_used(text, thinking_tags(text)):
        text = text.rpartition(form.close)[2]
        if form.open in text:
            return form
    return None


def first_tag_closes(tags: list[str]) -> bool:
    """Tell whether the first of a text's `thinking_tags` is a closing tag."""
    return bool(tags) and tags[0] in _CLOSED_BY


def may_close_unopened(text: str, markup: list[str]) -> bool:
    """Rule out most replies by their `find_markup`, before `Rollout.closes_unopened_thinking` reads one."""
    if not markup:
        return False
    return BARE_HARMONY_CLOSE in markup or first_tag_closes(thinking_tags(text, markup))


def prefill_ending(prompt: str) -> str | None:
    """Return the opening tag that ends a rendered prompt, with the white space after it.

    The result is "" if the prompt turns thinking off with an empty thought, and None if it shows neither.
    """
    text = prompt.rstrip()
    # Every prompt comes here, and its last character rules out most of them at once.
    if not text or text[-1] not in _LAST_CHARACTERS or not text.endswith(TAGS):
        return None
    for form in FORMATS:
        if text.endswith(form.open):
            return form.open + prompt[len(text) :]
        if text.endswith(form.close):
            before = text.removesuffix(form.close).rstrip().removesuffix(form.open)
            # A prompt such as "Reason in <think>...</think>" only mentions the tags.
            return None if before.endswith((" ", ".")) else ""
    return None
