"""What a prompt and its row show of the formats that could also be ordinary text."""

import re
from collections.abc import Mapping
from typing import Any

from rl_rewards.chat.messages import Text, as_messages, content
from rl_rewards.chat.tags import NO_TAGS, TagPair, Tags
from rl_rewards.chat.thinking import BARE_HARMONY, GRANITE

TOOL_COLUMNS = ("tools", "function", "functions", "responses_create_params.tools")

# A prompt lists its tools' schemas, or shows the form of a call.
_SCHEMA_KEYS = [re.compile(rf"""["']{key}["']\s*:""") for key in ("name", "description", "parameters")]
_SHOWS_CALL = re.compile(
    r"""\[\w{1,80}\(\w{1,80}=|functools\[|<function name=|"name": ["<]?(?:function|tool)[ _-]name"""
)


class Clues:
    """Answers questions about one sample. Few replies raise any, so nothing is worked out before that.

    Args:
        has_tools: The caller knows that the sample is about tools, whatever its prompt and columns say.
    """

    def __init__(self, prompt: Text, columns: Mapping[str, Any], has_tools: bool = False) -> None:
        self._prompt, self._columns = prompt, columns
        self._has_tools: bool | None = has_tools or None
        self._prompt_text: str | None = None

    @property
    def prompt_text(self) -> str:
        if self._prompt_text is None:
            self._prompt_text = "\n".join(map(content, as_messages(self._prompt, "user")))
        return self._prompt_text

    @property
    def offers_tools(self) -> bool:
        if self._has_tools is None:
            self._has_tools = row_has_tools(self._columns) or self._prompt_has_tools()
        return self._has_tools

    def _prompt_has_tools(self) -> bool:
        for message in as_messages(self._prompt, "user"):
            if message["role"] in ("tool", "ipython") or any(
                message.get(key) for key in ("tools", "tool_calls")
            ):
                return True
        text = self.prompt_text
        return all(key.search(text) for key in _SCHEMA_KEYS) or bool(_SHOWS_CALL.search(text))


def row_has_tools(columns: Mapping[str, Any]) -> bool:
    """Tell whether a row lists any tool, as a list or as JSON."""
    for name in TOOL_COLUMNS:
        outer, _, inner = name.partition(".")
        tools = columns.get(outer)
        if inner:
            tools = tools.get(inner) if isinstance(tools, Mapping) else None
        if isinstance(tools, str):
            if "{" in tools and "name" in tools:
                return True
        elif hasattr(tools, "__len__") and len(tools):  # type: ignore[arg-type]
            return True
    return False


def tags_shown_by(prompt: str) -> Tags:
    """Return the thinking in ordinary words that a prompt, as its template renders it, asks for."""
    if GRANITE.open in prompt:
        return Tags(thinking=TagPair(GRANITE.open, GRANITE.close))
    if "Valid channels: analysis" in prompt:
        return Tags(thinking=TagPair(BARE_HARMONY.open, BARE_HARMONY.close))
    return NO_TAGS
