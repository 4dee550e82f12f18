"""Formats in which a turn is several messages, each under a header: gpt-oss's harmony, Muse and Inkling."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from rl_rewards.chat.call_formats import CallFormat, parse_arguments, parse_json_calls
from rl_rewards.chat.thinking import BARE_HARMONY, HARMONY, INKLING, MUSE, ThinkingFormat

TOKENS = (
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|eom|>"),
    *("<|message_model|>", "<|content_text|>", "<|content_invoke_tool_json|>", "<|end_message|>"),
)
CUES = ("<|message|>", "<|content_")  # A header that has kept its special tokens has one of these.
BARE_CUES = ("assistantfinal", "assistantanalysis", "assistantcommentary", "assistant to=", "to=assistant")
MESSAGE_END = re.compile(r"<\|(?:end|call|return|eom|eot|end_message|content_model_end_sampling)\|>")


class Header(NamedTuple):
    """What a header says of the message under it. One that is neither thinking nor a call is the reply."""

    form: ThinkingFormat
    is_thinking: bool = False
    call: CallFormat | None = None
    is_bare: bool = False  # It has lost its special tokens.


_CHANNEL = "(?P<channel>analysis|commentary|final)"
# This matches <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>.
# The recipient of a call may stand before the channel or after it.
_HARMONY = re.compile(
    rf"(?:<\|start\|>assistant)?(?: ?to=(?P<to_before>[\w.-]{{1,200}}) ?)?<\|channel\|>{_CHANNEL}"
    r"(?: to=(?P<to_after>[\w.-]{1,200}))? ?(?:<\|constrain\|>)?\w{0,20} ?<\|message\|>"
)
# This matches the same without its special tokens: "assistantcommentary to=functions.f json".
_BARE_CHANNEL = re.compile(
    rf"(?: ?to=(?P<to_before>[\w.-]{{1,200}}?) ?)?{_CHANNEL}"
    r"(?: to=(?P<to_after>[\w.-]{1,200}?)(?= |json\{|\{))?(?: ?json(?=\s?\{))?"
)
_BARE_HARMONY = re.compile(rf"(?:\A|assistant){_BARE_CHANNEL.pattern}")
_MUSE = re.compile(r"(?:<\|start\|>assistant)? ?to=(?P<to>[\w.-]{1,200})<\|message\|>")
_INKLING = re.compile(
    r"(?:(?:<\|message_model\|>|\A)[\w.-]{0,200})?<\|content_(?P<kind>thinking|text|invoke_tool_json)\|>"
)

# A reply starts with one of these only in harmony. A name such as `analysisResult` or `finalX` is not one:
# the channel must run on into a word that can only start a sentence, or into a formula.
_SENTENCE_START = (
    r"(?:(?:We|I|You|It|They|The|This|That|There|An?|So|Let|To|Given|First|Need|User|Ok|Okay|Hm+|Yes|No)\b"
    r"""(?!\s*[=(\[]|\.\w)|\d+\b(?!\s*[=(\[])|[\\$"*])"""
)
_BARE_START = re.compile(rf"(?:analysis|final){_SENTENCE_START}|commentary to=\w| ?to=functions\.")
_BARE_LATER_HEADER = re.compile(r"assistant(?:final|analysis|commentary| to=functions\.)")


def find_headers(text: str, is_bare_harmony: bool) -> Iterator[tuple[re.Match[str], Header]]:
    """Yield the text's headers. `is_bare_harmony` says that the policy is known to write harmony."""
    if "<|message|>" in text:
        for match in _HARMONY.finditer(text):
            yield match, _harmony_header(match)
        for match in _MUSE.finditer(text):
            yield match, Header(MUSE, is_thinking=match["to"] == "self")  # Its calls have tags of their own.
    elif "<|content_" in text:
        for match in _INKLING.finditer(text):
            call = CallFormat(None, parse_json_calls) if match["kind"] == "invoke_tool_json" else None
            yield match, Header(INKLING, match["kind"] == "thinking", call)
    elif is_bare_harmony or _BARE_START.match(text) or _BARE_LATER_HEADER.search(text):
        for match in _BARE_HARMONY.finditer(text):
            yield match, _harmony_header(match)._replace(is_bare=True)


def bare_header_at(text: str, position: int) -> tuple[re.Match[str], Header] | None:
    """Return the bare header that starts a later turn, where the template has written the role already."""
    match = _BARE_CHANNEL.match(text, position)
    return (match, _harmony_header(match)) if match else None


def _harmony_header(match: re.Match[str]) -> Header:
    recipient = match["to_before"] or match["to_after"]
    if recipient:
        parser = partial(parse_arguments, recipient.removeprefix("functions."))
        return Header(HARMONY, call=CallFormat(None, parser))
    return Header(HARMONY, is_thinking=match["channel"] == BARE_HARMONY.open)
