"""Finding everything in a message that could be markup, in any format. turns.py decides what is."""

import re
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from rl_rewards.chat import call_formats, channels, results, thinking
from rl_rewards.chat.tags import Tags
from rl_rewards.chat.thinking import BARE_HARMONY, GRANITE, ThinkingFormat

# These tags enclose a reply or a list of calls, and say nothing more.
WRAPPERS = (
    *("<|begin_of_solution|>", "<|end_of_solution|>"),
    *("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    *("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    *("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<ifm|tool_calls>", "</ifm|tool_calls>"),
)

Kind = Literal["open", "close", "call", "wrapper", "result", "header", "end"]


class Marker(NamedTuple):
    """A piece of text that could be markup.

    Its `meaning` is a `ThinkingFormat` for "open" and "close", a `CallFormat` for "call", the pattern that
    ends a "result", and a `Header` for "header". An "end" closes the message under a header.
    """

    start: int
    end: int
    kind: Kind
    meaning: Any = None


def find_markers(text: str, tags: Tags, opened: ThinkingFormat | None) -> list[Marker]:
    """Return the text's markers in order. Some may overlap."""
    markers = [Marker(*match.span(), "result", end) for match, end in results.find_results(text, tags.result)]

    has_channels = bool(opened and opened.has_channels)
    # A prefill keeps its special tokens even if the rest of the turn has lost them.
    is_bare_harmony = tags.thinking_format == BARE_HARMONY or opened == thinking.HARMONY
    for match, header in channels.find_headers(text, is_bare_harmony):
        markers.append(Marker(*match.span(), "header", header))
        has_channels = True
    if has_channels:
        markers += [Marker(*match.span(), "end") for match in channels.MESSAGE_END.finditer(text)]

    pattern, meanings = _fixed_tags(tags)
    markers += [Marker(*match.span(), *meanings[match[0]]) for match in pattern.finditer(text)]
    return sorted(markers, key=attrgetter("start"))


@lru_cache(maxsize=32)
def _fixed_tags(tags: Tags) -> tuple[re.Pattern[str], dict[str, tuple[Kind, Any]]]:
    """Return a pattern for the markers that are fixed texts, and the kind and the meaning of each."""
    meanings: dict[str, tuple[Kind, Any]] = dict.fromkeys(WRAPPERS, ("wrapper", None))
    meanings.update({tag: ("call", form) for tag, form in call_formats.FORMATS.items()})
    for form in (*thinking.FORMATS, tags.thinking_format):
        if form and not form.has_channels:
            meanings.update({form.open: ("open", form), form.close: ("close", form)})
    if tags.thinking_format == GRANITE:
        for tag in (GRANITE.open, GRANITE.close):
            meanings[tag.replace("Here is", "Here's")] = meanings[tag]
    if tags.call:
        meanings[tags.call.open] = ("call", call_formats.own_format(tags.call))
    return re.compile("|".join(map(re.escape, sorted(meanings, key=len, reverse=True)))), meanings


def tags_in_replies(tags: Tags) -> list[str]:
    """Return every tag that a policy may write, and that is therefore lost if it is a special token."""
    closing_tags = [form.closing_tag for form in call_formats.FORMATS.values() if form.closing_tag]
    own = [text for pair in tags if pair for text in pair]
    known = (*thinking.TAGS, *call_formats.FORMATS, *call_formats.INNER_TAGS, *channels.TOKENS)
    return [*known, *closing_tags, *WRAPPERS, *own]
