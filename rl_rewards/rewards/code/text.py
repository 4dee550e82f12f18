"""Code as text: Markdown's fenced blocks, indents, and the names that a block defines."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

# Matches the "```python" of "Here is `f`: ```python", and a line that starts with "~~~".
_FENCE = re.compile(r"(?P<fence>`{3,}|^[ \t]*~{3,})[ \t]*(?P<language>[\w+#-]*)")
_TRIPLE_QUOTE = re.compile("\"\"\"|'''")
# Matches "def f", "class F", "f = lambda" and "f = other.name". It does not match "f = g(1)", because usage
# examples contain such lines.
_DEFINED_NAME = re.compile(
    r"^[ \t]*(?:(?:async )?def|class)[ \t]+(\w+)|^(\w+)[ \t]*=[ \t]*(?:lambda\b|[\w.]+$)", re.MULTILINE
)


class Block(NamedTuple):
    language: str
    code: str


class _Opening(NamedTuple):
    indent: str  # A fence has one inside a Markdown list.
    fence: str
    language: str


def fenced_blocks(text: str) -> Iterator[Block]:
    """Yield the text's fenced blocks. A block that is never closed runs to the end of the text."""
    opening: _Opening | None = None
    lines: list[str] = []
    open_quote, end = "", -1
    last_quote = {quote: text.rfind(quote) for quote in ('"""', "'''")}
    for line in text.split("\n"):
        end += len(line) + 1
        if opening is None:
            opening, lines, open_quote = _find_opening(line), [], ""
            continue
        before, fence, after = line.partition(opening.fence)
        # A string that never ends is a mistake, which must not hide the fence.
        quote = _quote_after(before, open_quote) if fence else ""
        in_string = quote and last_quote[quote] >= end - len(after)
        starts_line = not before.strip() and len(before) < len(opening.indent) + 4
        ends_code = (
            before.strip() and "#" not in before and (not after.strip("`~ \t") or after.startswith("</"))
        )
        if fence and not in_string and (starts_line or ends_code):
            yield _make_block(opening, [*lines, before])
            # A fence that names a language opens a new block: the previous block was left open.
            opening, lines, open_quote = _find_opening(line) if after[:1].isalpha() else None, [], ""
        else:
            lines.append(line)
            open_quote = _quote_after(line, open_quote)
    if opening:
        yield _make_block(opening, lines)


def _find_opening(line: str) -> _Opening | None:
    match = _FENCE.search(line)
    if match is None or "`" in line[match.end() :]:
        return None
    indent = line[: len(line) - len(line.lstrip())]
    return _Opening(indent, match["fence"].lstrip(), match["language"].lower())


def _quote_after(line: str, open_quote: str) -> str:
    """Return the triple quote that is open at the end of a line, or ""."""
    for match in _TRIPLE_QUOTE.finditer(line):
        is_quoted = (
            line[match.start() - 1 : match.start()] == line[match.end() : match.end() + 1] in ("'", '"')
        )
        if not open_quote and not is_quoted:
            open_quote = match[0]
        elif open_quote == match[0]:
            open_quote = ""
    return open_quote


def _make_block(opening: _Opening, lines: list[str]) -> Block:
    first = next(filter(str.strip, lines), "")
    indent = opening.indent if first.startswith(opening.indent) else ""
    return Block(opening.language, "\n".join(line.removeprefix(indent) for line in lines))


def dedent(code: str) -> str:
    """Remove the indent that all lines share. Unlike `textwrap`'s, it leaves a string's blank lines alone."""
    lines = code.split("\n")
    indents = [line[: len(line) - len(line.lstrip())] for line in lines if line.strip()]
    shared = min(indents, key=len, default="")
    return "\n".join(line.removeprefix(shared) for line in lines)


def count_defined(code: str, names: Collection[str]) -> int:
    """Return how many of `names` the code defines."""
    defined = {definition or assignment for definition, assignment in _DEFINED_NAME.findall(code)}
    return len(defined.intersection(names))
