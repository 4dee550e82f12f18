"""Finding tool calls in a turn's text or in a parsed message. A new format is an entry in `_BLOCKS`."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rl_rewards.chat import call_syntax as syntax
from rl_rewards.chat.call_syntax import MALFORMED, ToolCall
from rl_rewards.chat.markers import Markers
from rl_rewards.chat.messages import Message, blocks
from rl_rewards.plain import json_line

MAX_CALL_CHARS = 1_000_000

Calls = list[ToolCall | None]  # None stands for a malformed one


class _CallFormat(NamedTuple):
    close: str | None  # None where a call ends with its JSON
    parse: Callable[[str], syntax.Parsed]


_BLOCKS = {
    "<tool_call>": _CallFormat("</tool_call>", syntax.json_or_xml),
    "[TOOL_CALLS]": _CallFormat(None, syntax.mistral),
    "<function_calls>": _CallFormat("</function_calls>", syntax.python),
    "<|tool_call_start|>": _CallFormat("<|tool_call_end|>", syntax.python),
    "<|tool_call>": _CallFormat("<tool_call|>", syntax.gemma),
    "<｜tool▁call▁begin｜>": _CallFormat("<｜tool▁call▁end｜>", syntax.deepseek),
}
_AROUND_CALLS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<|python_tag|>")
_OPENING = re.compile(f"({'|'.join(map(re.escape, _BLOCKS))})")
LLAMA = re.compile(r'\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]{1,200}",\s*"parameters":')

OPENERS = tuple(_BLOCKS)
MARKERS = (*_BLOCKS, *filter(None, (b.close for b in _BLOCKS.values())), *_AROUND_CALLS, *syntax.MARKERS)
_MARKERS = Markers(MARKERS)


def split_calls(text: str) -> tuple[str, Calls]:
    """The text without its calls, and the calls. A block that never closes is malformed."""
    if not any(_MARKERS.found_in(text)):
        return _bare_calls(text)
    for marker in _AROUND_CALLS:
        text = text.replace(marker, "")
    pieces = _OPENING.split(text)
    said, calls = _bare_calls(pieces[0])
    kept = [said]
    for opener, piece in zip(pieces[1::2], pieces[2::2], strict=True):
        close, parse = _BLOCKS[opener]
        if close is None:
            found, rest = _parsed(parse, piece)
        else:
            body, closed, rest = piece.partition(close)
            found, surplus = _parsed(parse, body)
            found = found if closed and not surplus.strip() else [None]
        calls += found
        kept.append(rest)
    return ("\n".join(filter(str.strip, kept)) if calls else said), calls


def parsed_calls(message: Message) -> tuple[str, Calls]:
    """The calls that a trainer or an API took out of a message: as Hermes text, and as calls."""
    given = message.get("tool_calls")
    entries = list(given) if isinstance(given, list | tuple) else []
    if message.get("function_call"):
        entries.append(message["function_call"])
    entries += blocks(message, "tool_use")
    if not entries:
        return "", []
    calls: Calls = [*map(_from_entry, entries)]
    texts = (_hermes(c._asdict() if c else _cut(entry)) for c, entry in zip(calls, entries, strict=True))
    return "\n".join(texts), calls


def named_call(name: str, arguments: str) -> str:
    """Hermes text for a call whose name and JSON came apart. It is malformed if they are."""
    call = _from_entry({"name": name, "arguments": arguments}) if arguments.strip() else None
    return _hermes(call._asdict()) if call else f"<tool_call>\nto={name} {arguments}\n</tool_call>"


def _bare_calls(text: str) -> tuple[str, Calls]:
    """Llama's call has no marker, so only a turn that starts with one is taken for it."""
    if not LLAMA.match(text):
        return text, []
    with suppress(*MALFORMED):
        if syntax.json_values(text)[0][0].keys() - {"type", "name", "parameters"}:
            return text, []  # an answer in JSON
    calls, rest = _parsed(syntax.json_calls, text)
    return rest, calls


def _parsed(parse: Callable[[str], syntax.Parsed], body: str) -> tuple[Calls, str]:
    with suppress(*MALFORMED):
        if len(body) <= MAX_CALL_CHARS:
            calls, rest = parse(body.lstrip())
            return [*calls] or [None], rest
    return [None], ""


def _from_entry(entry: Any) -> ToolCall | None:
    try:
        return syntax.from_object(entry)
    except MALFORMED:
        return None


def _cut(entry: Any, depth: int = syntax.MAX_DEPTH) -> Any:
    """Without what is nested too deep. A log or a request cuts further down, so its text is the same."""
    if isinstance(entry, Mapping):
        return {key: _cut(value, depth - 1) for key, value in entry.items()} if depth else "..."
    if isinstance(entry, list | tuple):
        return [_cut(value, depth - 1) for value in entry] if depth else "..."
    return entry


def _hermes(call: Any) -> str:
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        call = call["function"]
    try:
        body = json_line(call).decode().rstrip()
    except MALFORMED:
        body = "..."
    return f"<tool_call>\n{body}\n</tool_call>"
