"""gpt-oss's harmony format, in which a turn is several messages, each on a channel."""

import re

from rl_rewards.chat.calls import named_call
from rl_rewards.chat.markers import Markers
from rl_rewards.chat.thinking import HARMONY, THINK, opening

TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>")

_CHANNEL_TOKEN = Markers(["<|channel|>"])
_CHANNEL = "(?P<channel>analysis|commentary|final)"
_HEADER = re.compile(
    rf"(?:<\|start\|>assistant)?(?: ?to=(?P<early>[\w.-]{{1,200}}) ?)?<\|channel\|>{_CHANNEL}"
    r"(?: to=(?P<late>[\w.-]{1,200}))? ?(?:<\|constrain\|>)?\w{0,20} ?<\|message\|>"
)
# Decoded without its special tokens, a header is words run together: "assistantfinal".
_BARE_HEADER = re.compile(
    rf"(?:\A|assistant)(?: ?to=(?P<early>[\w.-]{{1,200}}?) ?)?{_CHANNEL}"
    r"(?: to=(?P<late>[\w.-]{1,200}?)(?= |json\{|\{))?(?: ?json(?=\s?\{))?"
)
_BARE_START = re.compile(
    r"""analysis(?:[^\W_]|[\\$"*])|final[A-Z\d\\$*<]|commentary to=\w| ?to=functions\."""
)
_END = re.compile(r"<\|(?:end|call|return)\|>")


def as_tags(turn: str) -> str:
    """A harmony turn as empty <think> tags, <tool_call> blocks and its reply. Any other turn as it is."""
    headers = _headers(turn)
    if not headers or opening(turn) not in (None, HARMONY):
        return turn
    parts = [THINK.close] if turn[: headers[0].start()].strip() else []
    for this, following in zip(headers, [*headers[1:], None], strict=True):
        body, ends = _END.subn("", turn[this.end() : following.start() if following else None])
        if recipient := this["early"] or this["late"]:
            parts.append(named_call(recipient.removeprefix("functions."), body))
        elif this["channel"] == "analysis":
            parts.append(THINK.open + THINK.close if following or ends else HARMONY.open)
        else:
            parts.append(body)
    return "\n".join(parts)


def _headers(turn: str) -> list[re.Match[str]]:
    headers = list(_HEADER.finditer(turn)) if any(_CHANNEL_TOKEN.found_in(turn)) else []
    if len(headers) == 1 and turn.startswith(HARMONY.open):  # a prefill keeps its special tokens
        return [*headers, *_BARE_HEADER.finditer(turn, len(HARMONY.open))]
    if _BARE_START.match(turn) and not (headers and turn.startswith((" to=", "to="))):
        return list(_BARE_HEADER.finditer(turn))
    return headers or (list(_BARE_HEADER.finditer(turn)) if "assistantfinal" in turn else [])
