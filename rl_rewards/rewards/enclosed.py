"""Finds the part of a reply that holds a query, a JSON value or a box: its last tag or fenced block."""

import re
from collections.abc import Collection, Iterator

from rl_rewards.core.sample import Sample

_FENCE = "```"
_OPENING = re.compile(r"```+[ \t]*(?P<label>\w*)(?P<line_end>[ \t\r]*\n)?")
# A block closes at the start or the end of a line, so backticks inside a JSON string do not close it.
_BLOCK_CLOSING = re.compile(r"^[ \t]*```+|```(?=[ \t\r]*$|</)", re.MULTILINE)
_INLINE_CLOSING = re.compile(r"```(?!`)")


def enclosed_answer(sample: Sample, languages: Collection[str], tags: Collection[str] = ("answer",)) -> str:
    """Return `unwrap` of the final text. If the reply was cut off, its answer must have been closed."""
    return unwrap(sample.final_text, languages, tags, is_cut_off=bool(sample.truncated))


def unwrap(
    text: str, languages: Collection[str], tags: Collection[str] = ("answer",), is_cut_off: bool = False
) -> str:
    """Narrow a text to its last pair of tags, and then to its last fenced block, wherever it has them.

    A block that is labelled with one of `languages` comes before a block with no label.
    """
    for tag in tags:
        before, closing, _ = text.rpartition(f"</{tag}>")
        if closing:
            text, is_cut_off = before.rpartition(f"<{tag}>")[2], False
            break

    labelled = unlabelled = ""
    for label, content, is_closed in _fenced_blocks(text, languages):
        if label in languages and (is_closed or not is_cut_off):
            labelled = content or labelled
        elif not label and is_closed:
            unlabelled = content or unlabelled
    if labelled or unlabelled or is_cut_off:
        return labelled or unlabelled

    # The prompt may have opened a fence, or generation may have stopped at the closing tag.
    for tag in tags:
        text = text.rpartition(f"<{tag}>")[2]
    return text.partition(_FENCE)[0].strip() if text.count(_FENCE) == 1 else text.strip()


def _fenced_blocks(text: str, languages: Collection[str]) -> Iterator[tuple[str, str, bool]]:
    """Yield each block's label in lower case, its content, and whether it was closed."""
    opening = _OPENING.search(text)
    while opening:
        label, start = opening["label"].lower(), opening.end()
        if not opening["line_end"] and label not in languages:  # The first word of ```SELECT 1``` is content.
            label, start = "", opening.start("label")
        closing = (_BLOCK_CLOSING if opening["line_end"] else _INLINE_CLOSING).search(text, start)
        if closing is None:
            yield label, text[start:].strip(), False
            return
        # A fence with a label opens a new block, so the earlier fence was only mentioned or left open.
        opens_another = text[closing.end() : closing.end() + 1].isalpha()
        yield label, text[start : closing.start()].strip(), not opens_another
        opening = _OPENING.search(text, closing.start() if opens_another else closing.end())
