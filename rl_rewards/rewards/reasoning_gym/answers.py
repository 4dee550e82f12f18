"""Finds the answer in a reply, in linear time."""

import re

_OPEN, _CLOSE, _BOX = "<answer>", "</answer>", "\\boxed{"
_BRACE = re.compile(r"[{}]")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


def find_answer(text: str) -> str | None:
    """Return what the last answer tag holds, or else the last box, or else the whole text if it has any."""
    before, closed, _ = text.rpartition(_CLOSE)
    if closed:
        answer = before.rpartition(_OPEN)[2].strip()  # The prompt may have opened the tag.
        # A box that fills the tag is only formatting.
        content, rest = _last_box(answer)
        if content is not None and not rest.strip("$\\()[] \n"):
            answer = content
    else:
        content, _ = _last_box(text)
        answer = text.strip() if content is None else content
        if not answer:
            return None
    fenced = _FENCED.fullmatch(answer)
    return without_trailing_spaces(fenced[1] if fenced else answer)


def without_trailing_spaces(text: str) -> str:
    """Strip the end of each line, where Markdown wants two spaces and some of the golds have padding."""
    return "\n".join(line.rstrip() for line in text.strip().split("\n"))


def _last_box(text: str) -> tuple[str | None, str]:
    """Return what the last box holds, or None if it never closes, and the text outside the box."""
    before, opened, after = text.rpartition(_BOX)
    depth = 1
    for brace in _BRACE.finditer(after if opened else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return _TEXT_COMMAND.sub(r"\1", after[: brace.start()]).strip(), before + after[brace.end() :]
    return None, text
