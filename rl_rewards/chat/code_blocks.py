"""Finding the closed code fences and code spans of a text. A tag inside one is content, and not markup."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

_DELIMITER = re.compile(r"`+|~~~+")
_FENCE_LENGTHS = range(3, 7)  # A longer fence counts as the longest of these.
_MAX_INDENT = 40
_LINE_END = re.compile(r"[^\S\n]*(?:\n|\Z)")
_LANGUAGE = re.compile(r"[\w+#.-]{1,40}[^\S\n]*\n")  # This is the "python" of "```python".
_LANGUAGE_AND_MORE = re.compile(r" ?\w[^\n`]{0,200}\n")


class Block(NamedTuple):
    start: int
    end: int
    # A delimiter is left over further on, so this block's first one may be the one that never closed.
    is_doubtful: bool


@dataclass(slots=True)
class _Delimiter:
    start: int
    end: int
    closer: int | None = None  # This is the index of the delimiter that closes what this one opens.
    is_fence: bool = False
    # These tell what is left over if the pairing starts at this delimiter.
    leaves_fence: bool = False
    leaves_backtick_on_line: bool = False


class CodeBlocks:
    """The blocks of one text. Which delimiters pair up depends on where the reading starts."""

    def __init__(self, text: str) -> None:
        self._delimiters = _pair_delimiters(text) if "`" in text or "~" in text else []
        self._starts = [delimiter.start for delimiter in self._delimiters]

    def around(self, start: int, position: int) -> Block | None:
        """Return the block around `position`, if there is one, when the reading starts at `start`."""
        index = bisect_left(self._starts, start)
        while index < len(self._starts) and self._starts[index] < position:
            opener = self._delimiters[index]
            if opener.closer is None:
                index += 1
                continue
            closer = self._delimiters[opener.closer]
            if closer.start >= position:
                is_doubtful = opener.leaves_fence if opener.is_fence else opener.leaves_backtick_on_line
                return Block(opener.start, closer.end, is_doubtful)
            index = opener.closer + 1
        return None


def _pair_delimiters(text: str) -> list[_Delimiter]:
    """Find each delimiter's closer. The text is read backwards, so that all that follows one is known."""
    delimiters = [_Delimiter(*match.span()) for match in _DELIMITER.finditer(text)]
    delimiters.append(_Delimiter(len(text), len(text)))  # Nothing is left over after the last one.
    fence_closers: dict[tuple[str, int], int | None] = {}  # The keys are a fence's character and length.
    span_closers: dict[int, int] = {}  # The keys are the lengths of the runs later on the current line.
    last_on_line = len(delimiters) - 2

    for index in reversed(range(len(delimiters) - 1)):
        delimiter = delimiters[index]
        if text.find("\n", delimiter.end, delimiters[index + 1].start) >= 0:
            span_closers, last_on_line = {}, index
        character, length = text[delimiter.start], delimiter.end - delimiter.start
        role = _fence_role(text, delimiter) if length >= _FENCE_LENGTHS[0] else _NO_FENCE

        delimiter.is_fence = role.opens
        if role.opens:
            delimiter.closer = fence_closers.get((character, min(length, _FENCE_LENGTHS[-1])))
        elif character == "`":
            delimiter.closer = span_closers.get(length)

        if delimiter.closer is None:
            delimiter.leaves_fence = role.closes or delimiters[index + 1].leaves_fence
            delimiter.leaves_backtick_on_line = True
        else:
            following = delimiters[delimiter.closer + 1]
            delimiter.leaves_fence = following.leaves_fence
            is_on_line = delimiter.closer < last_on_line
            delimiter.leaves_backtick_on_line = is_on_line and following.leaves_backtick_on_line

        if character == "`":
            span_closers[length] = index
        if role.closes or role.starts_anew:
            for shorter in _FENCE_LENGTHS[: length - 2]:
                fence_closers[character, shorter] = index if role.closes else None
    return delimiters[:-1]


class _FenceRole(NamedTuple):
    opens: bool
    closes: bool
    starts_anew: bool  # It names a language, which shows that a fence still open before it never closed.


_NO_FENCE = _FenceRole(opens=False, closes=False, starts_anew=False)


def _fence_role(text: str, run: _Delimiter) -> _FenceRole:
    """Tell what a run of three or more can do. Models also put a fence beside a tag, as in "</think>```"."""
    before = text[max(run.start - _MAX_INDENT, 0) : run.start].rstrip(" \t")
    starts_line = not before or before.endswith(("\n", ">"))
    if _LINE_END.match(text, run.end):
        return _FenceRole(opens=starts_line or before.endswith(":"), closes=True, starts_anew=False)
    if (_LANGUAGE_AND_MORE if starts_line else _LANGUAGE).match(text, run.end):
        return _FenceRole(opens=True, closes=False, starts_anew=starts_line)
    return _FenceRole(opens=False, closes=text[run.end] == "<", starts_anew=False)


def without_code(text: str) -> str:
    """Return the text with each block shrunk to one backtick, so that a search for tags skips the blocks."""
    delimiters = _pair_delimiters(text)
    kept, position = [], 0
    for delimiter in delimiters:
        if delimiter.start >= position and delimiter.closer is not None:
            kept.append(text[position : delimiter.start])
            position = delimiters[delimiter.closer].end
    return "`".join([*kept, text[position:]])
