"""From the text of one assistant message to its turns.

A message may hold a whole tool loop, as it does when verl or OpenRLHF delivers a rollout as one string.
`split_results` divides it at the tool results, and `read_turn` takes each turn apart. Most messages have no
tool use at all, and `read_simple_message` reads those in one step.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from rl_rewards.chat.call_syntax import LLAMA_CALL_START, SPLIT_TAGS, Calls, call_as_text, split_calls
from rl_rewards.chat.thinking import (
    BARE_HARMONY_CLOSE,
    BARE_HARMONY_RESULT,
    FORMATS,
    HARMONY,
    TAGS,
    THINK,
    ThinkingFormat,
    find_tags,
    left_open,
    opening_format,
    outside_thinking,
    thinking_tags,
)


class Turn(NamedTuple):
    """One turn of the policy, taken apart."""

    text: str  # This is the turn as written, with whatever a parser took out put back.
    tagged: str  # This has the template's opening tag in front, and harmony's channels as tags.
    thinking_tags: list[str]  # These are the thinking tags in `tagged`, in order.
    reply: str  # This is the turn without its thinking.
    final_text: str  # This is the reply without its calls.
    calls: Calls

    @property
    def thinks(self) -> bool:
        return bool(self.thinking_tags)


@dataclass
class RawTurn:
    """One turn of the policy, before its thinking and calls are read."""

    text: str
    results_after: list[str] = field(default_factory=list)
    results_in_thinking: list[str] = field(default_factory=list)  # These have been cut out of `text`.
    # These are the calls that a parser took out of the message, as text and as calls.
    parsed_call_text: str = ""
    parsed_calls: Calls = field(default_factory=list)


def read_turn(turn: RawTurn, opened: ThinkingFormat | None) -> Turn:
    """Take a turn apart. `opened` is the thinking that the template opened before it."""
    tagged = harmony_as_tags(opened.open + turn.text if opened else turn.text)
    tags = thinking_tags(tagged)
    *earlier_segments, reply = outside_thinking(tagged, tags)
    calls: Calls = []
    for segment in earlier_segments:
        calls += split_calls(segment)[1]
    final_text, last_calls = split_calls(reply)
    return Turn(
        text=with_calls(turn.text, turn.parsed_call_text),
        tagged=tagged,
        thinking_tags=tags,
        reply=with_calls(reply.strip(), turn.parsed_call_text),
        final_text=final_text.strip(),
        calls=calls + last_calls + turn.parsed_calls,
    )


def with_calls(text: str, call_text: str) -> str:
    """Return the text with the calls on a new line after it."""
    if text and call_text:
        return f"{text}\n{call_text}"
    return text or call_text


# Harmony is gpt-oss's format, in which a turn is several messages, each on a channel.

HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>")

_CHANNEL = "(?P<channel>analysis|commentary|final)"
# A header is like <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>.
# The recipient of a call may stand before the channel or after it.
_HEADER = re.compile(
    rf"(?:<\|start\|>assistant)?(?: ?to=(?P<to_before>[\w.-]{{1,200}}) ?)?<\|channel\|>{_CHANNEL}"
    r"(?: to=(?P<to_after>[\w.-]{1,200}))? ?(?:<\|constrain\|>)?\w{0,20} ?<\|message\|>"
)
# A bare header has lost its special tokens in decoding, as in "assistantcommentary to=functions.f json".
_BARE_HEADER = re.compile(
    rf"(?:\A|assistant)(?: ?to=(?P<to_before>[\w.-]{{1,200}}?) ?)?{_CHANNEL}"
    r"(?: to=(?P<to_after>[\w.-]{1,200}?)(?= |json\{|\{))?(?: ?json(?=\s?\{))?"
)
# This matches the start of "analysisWe need" and "final42", but not of "analysis of" or "finally".
_BARE_TURN_START = re.compile(
    r"""analysis(?:[^\W_]|[\\$"*])|final[A-Z\d\\$*<]|commentary to=\w| ?to=functions\."""
)
_MESSAGE_END = re.compile(r"<\|(?:end|call|return)\|>")


def harmony_as_tags(turn: str) -> str:
    """Rewrite a harmony turn as empty `<think>` blocks, `<tool_call>` blocks and its reply.

    A turn in any other format is returned as it is.
    """
    headers = _harmony_headers(turn)
    if not headers or opening_format(turn) not in (None, HARMONY):
        return turn
    parts = []
    if turn[: headers[0].start()].strip():
        parts.append(THINK.close)  # Text before the first header is thinking that the template opened.
    for header, next_header in zip(headers, [*headers[1:], None], strict=True):
        body_end = next_header.start() if next_header else len(turn)
        body, end_count = _MESSAGE_END.subn("", turn[header.end() : body_end])
        recipient = header["to_before"] or header["to_after"]
        if recipient:
            parts.append(call_as_text(recipient.removeprefix("functions."), body))
        elif header["channel"] != "analysis":
            parts.append(body)
        elif next_header or end_count:
            parts.append(THINK.open + THINK.close)
        else:
            parts.append(HARMONY.open)  # The thinking was cut off.
    return "\n".join(parts)


def _harmony_headers(turn: str) -> list[re.Match[str]]:
    headers = []
    if "<" in turn and "|" in turn and "<|channel|>" in turn:  # The search for one character is far faster.
        headers = list(_HEADER.finditer(turn))
    if len(headers) == 1 and turn.startswith(HARMONY.open):
        # A prefill keeps its special tokens even if the rest of the turn has lost them.
        return [*headers, *_BARE_HEADER.finditer(turn, len(HARMONY.open))]
    starts_with_recipient = bool(headers) and turn.startswith((" to=", "to="))
    if _BARE_TURN_START.match(turn) and not starts_with_recipient:
        return list(_BARE_HEADER.finditer(turn))
    if not headers and BARE_HARMONY_CLOSE in turn:
        return list(_BARE_HEADER.finditer(turn))
    return headers


# Tool results inside a message, where a real result cannot be told from one that the policy made up.

_HARMONY_TOOL = r"(?:functions\.|browser\.|python)[\w.-]{0,200} to=assistant"
_AFTER_CALL = "(?:(?<=</tool_call>)|(?<=</function_calls>))"
_NEXT_BARE_HEADER = "assistant(?=analysis|commentary|final| to=)"

# Each key is a pattern that starts a result, and its value is the pattern that ends the result.
_RESULT_FORMATS = {
    "<tool_response>": "</tool_response>",
    "<tool_result>": "</tool_result>",
    r"\[TOOL_RESULTS\]": r"\[/TOOL_RESULTS\]",
    r"<\|tool_response>": r"<tool_response\|>",
    "<｜tool▁output▁begin｜>": "<｜tool▁output▁end｜>",
    # ChatML, Llama and harmony give a result a message of its own.
    r"<\|im_start\|>(?:tool|environment)\n(?:<tool_response>)?": r"(?:</tool_response>\s?)?<\|im_end\|>",
    r"<\|start_header_id\|>(?:ipython|tool)<\|end_header_id\|>": r"<\|eot_id\|>",
    rf"<\|start\|>{_HARMONY_TOOL}<\|channel\|>\w{{1,20}}<\|message\|>": r"<\|end\|>",
    # These are the same three formats without their special tokens, as verl decodes them.
    rf"{_AFTER_CALL}\n{{0,2}}(?:tool|environment)\n(?!<tool_)": r"(?=\nassistant\n)",
    r"(?<=\})ipython\n\n": r"(?=assistant\n\n)",
    rf"{_HARMONY_TOOL}(?:commentary|analysis)": f"(?={_NEXT_BARE_HEADER})",
}
_RESULT_START = re.compile("|".join(f"({start})" for start in _RESULT_FORMATS))
_RESULT_ENDS = [re.compile(end) for end in _RESULT_FORMATS.values()]

# `_RESULT_START` is slow, so it is used only on a text with one of these tags or with a bare header.
RESULT_TAGS = frozenset(
    (
        "<tool_response>",
        "<tool_result>",
        "[TOOL_RESULTS]",
        "<|tool_response>",
        "<｜tool▁output▁begin｜>",
        "<|im_start|>",
        "<|start_header_id|>",
        "</tool_call>",
        "</function_calls>",
    )
)
_BARE_LLAMA_RESULT = "}ipython\n\n"

# The template writes its own text around a result, such as "<|im_end|>\n<|im_start|>user\n" before it and
# "<|im_end|>\n<|im_start|>assistant\n" after it. With `(?r)`, the first pattern matches backwards.
_END_OF_TURN = r"(?:(?:<\|(?:im_end|eot_id|eom_id|call)\|>|</s>|<｜end▁of▁sentence｜>)\s*)?"
_BEFORE_RESULT: regex.Pattern = regex.compile(
    rf"(?r)\s*{_END_OF_TURN}"
    r"(?:(?:<\|im_start\|>|(?<=\A|[>\n]))(?:user|tool)\n|<\|observation\|>\n?|<｜tool▁outputs▁begin｜>)?"
)
_AFTER_RESULT = re.compile(
    rf"\s*(?:<｜tool▁outputs▁end｜>)?{_END_OF_TURN}"
    r"(?P<header>(?:<\|im_start\|>)?assistant\n|<\|start_header_id\|>assistant<\|end_header_id\|>"
    rf"|<\|assistant\|>|<｜Assistant｜>|<\|start\|>assistant|{_NEXT_BARE_HEADER})?\s*"
)


def split_results(text: str, opened: ThinkingFormat | None) -> list[RawTurn]:
    """Divide a message into at least one turn. `opened` is the thinking that the template opened before it.

    A result ends the turn, unless it is inside thinking. A result that never ends takes the rest of the text.
    """
    starts = list(_RESULT_START.finditer(text)) if _may_have_results(text) else []
    if not starts:
        return [RawTurn(text)]
    next_starts = [start.start() for start in starts[1:]] + [len(text)]
    last_thinking_end = max(text.rfind(form.close) for form in FORMATS)

    turns: list[RawTurn] = []
    pieces: list[str] = []  # These are the parts of the current turn, between the results in its thinking.
    results_in_thinking: list[str] = []
    consumed = 0  # The text before this position has been given to a turn or a result.
    tracked = 0  # `opened` is the thinking that is open at this position.
    header_follows = False  # The template has started a new turn after the last result.
    for start, next_start in zip(starts, next_starts, strict=True):
        if start.start() < consumed:
            continue
        opening_tag = opened.open if opened else ""
        opened = left_open(harmony_as_tags(opening_tag + text[tracked : start.start()]))
        tracked = start.start()

        end_pattern = _RESULT_ENDS[(start.lastindex or 1) - 1]
        if opened or start.start() < last_thinking_end:
            end = end_pattern.search(text, start.end(), next_start)
            if not end:
                continue  # In thinking, a start with no end of its own is only a mention of the tag.
        else:
            end = end_pattern.search(text, start.end())
        result_end, next_position = end.span() if end else (len(text), len(text))
        result = text[start.end() : result_end].strip()

        before = text[consumed : start.start()]
        pieces.append(before[: _BEFORE_RESULT.match(before).start()])  # type: ignore[union-attr]
        consumed = tracked = next_position
        if opened:
            results_in_thinking.append(result)
            continue

        turn_text = "\n".join(pieces)
        if turn_text or not turns:  # Results that follow one another belong to the same turn.
            turns.append(RawTurn(turn_text, results_in_thinking=results_in_thinking))
        turns[-1].results_after.append(result)
        pieces, results_in_thinking = [], []
        after = _AFTER_RESULT.match(text, consumed)
        if after:
            consumed = tracked = after.end()
            header_follows = bool(after["header"])

    turn_text = "\n".join([*pieces, text[consumed:]])
    if turn_text or header_follows or not turns:
        turns.append(RawTurn(turn_text, results_in_thinking=results_in_thinking))
    return turns


def _may_have_results(text: str) -> bool:
    if not RESULT_TAGS.isdisjoint(find_tags(text)):
        return True
    # The search for one character is far faster, so it goes first.
    return ("=" in text and BARE_HARMONY_RESULT in text) or ("}" in text and _BARE_LLAMA_RESULT in text)


# The short cut for simple messages.

SimpleMessage = tuple[list[str], str]  # This is a turn's `thinking_tags` and its `reply`.

_OPEN, _CLOSE = THINK.open, THINK.close
_SIMPLE_TAGS: tuple[list[str], ...] = ([_OPEN, _CLOSE], [], [_OPEN], [_CLOSE])
_KNOWN_MARKUP = frozenset(
    (*TAGS, *SPLIT_TAGS, *RESULT_TAGS, *HARMONY_TOKENS, BARE_HARMONY_CLOSE, BARE_HARMONY_RESULT)
)


def read_simple_message(text: str, markup: list[str], opened: ThinkingFormat | None) -> SimpleMessage | None:
    """Read a message that has no tool use and at most one `<think>` block, at its start. Else return None.

    The result agrees with `split_results` and `read_turn`, but comes from the one search for tags that gave
    `markup`. `opened` is the thinking that the template opened before the message.
    """
    tags = [opened.open] if opened else []
    for tag in markup:
        if tag in _KNOWN_MARKUP:  # Other tags, such as <answer>, are only text.
            tags.append(tag)
    if tags not in _SIMPLE_TAGS or ("}" in text and _BARE_LLAMA_RESULT in text):
        return None

    if _OPEN in tags:
        if not opened and not text.lstrip().startswith(_OPEN):
            return None
    elif _BARE_TURN_START.match(text):
        return None

    if not tags:
        reply = text.strip()
    elif tags[-1] == _CLOSE:
        reply = text.rpartition(_CLOSE)[2].strip()
    else:
        reply = ""  # The thinking never closed.
    if reply and reply[0] == "{" and LLAMA_CALL_START.match(reply):
        return None
    return tags, reply
