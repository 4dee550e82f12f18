"""The `tags` setting: a policy's own markup, where no known format has it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rl_rewards.chat.thinking import BARE_HARMONY, ThinkingFormat
from rl_rewards.errors import UsageError, excerpt, suggest

MAX_TAG_CHARS = 200

TagsSetting = Mapping[str, str | Sequence[str]]

_TAG_NAME = re.compile(r"[^\s<>/\[\]]+")


class TagPair(NamedTuple):
    open: str
    close: str


class Tags(NamedTuple):
    """The texts that enclose a policy's thinking, its calls and their results, beside the known formats."""

    thinking: TagPair | None = None
    call: TagPair | None = None
    result: TagPair | None = None

    @property
    def thinking_format(self) -> ThinkingFormat | None:
        if self.thinking is None:
            return None
        return BARE_HARMONY if self.thinking == BARE_HARMONY[:2] else ThinkingFormat(*self.thinking)

    def as_setting(self) -> dict[str, TagPair]:
        return {key: pair for key, pair in self._asdict().items() if pair}

    def filled_from(self, other: "Tags") -> "Tags":
        """Return these tags, with those of `other` where these have none."""
        if other is NO_TAGS:
            return self
        return Tags(*(mine or theirs for mine, theirs in zip(self, other, strict=True)))


NO_TAGS = Tags()


def read_tags(setting: Any) -> Tags:
    """Check a `tags` setting, and return it with each name spelt out as a pair of texts."""
    if setting is None:
        return NO_TAGS
    if not isinstance(setting, Mapping):
        raise UsageError(f"tags is a mapping, such as {{'call': 'search'}}, not {excerpt(setting, 60)}")
    for key in setting:
        if key not in Tags._fields:
            raise UsageError(f"tags has no key {excerpt(key, 40)}. {suggest(str(key), Tags._fields)}")
    pairs = {key: _read_pair(key, value) for key, value in setting.items()}
    texts = [text for pair in pairs.values() for text in pair]
    if len(set(texts)) < len(texts):
        raise UsageError(f"tags has one text twice, so a reply could be read in two ways: {excerpt(texts)}")
    return Tags(**pairs)


def _read_pair(key: str, value: Any) -> TagPair:
    if isinstance(value, str) and _TAG_NAME.fullmatch(value):
        value = (f"<{value}>", f"</{value}>")
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if is_pair and all(isinstance(text, str) and 0 < len(text.strip()) <= MAX_TAG_CHARS for text in value):
        return TagPair(*value)
    raise UsageError(
        f"tags['{key}'] is a tag's name, such as 'search', or its opening and closing texts, such as "
        f"['<search>', '</search>'], of up to {MAX_TAG_CHARS} characters. It is {excerpt(value, 60)}."
    )
