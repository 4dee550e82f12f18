"""Finding where a prompt ends in the text that was decoded from its tokens and the completion's.

That text may be padded, may have lost the start of a long prompt, and may be spelt a little
differently. The search works from the start, so a copy of the prompt in the completion does not mislead it.
"""

import re
import unicodedata
from collections.abc import Sequence

from rl_rewards.chat.templates import Template
from rl_rewards.errors import UsageError, excerpt

_MIN_OVERLAP = 4  # characters; fewer could match by chance


def completion_after(prompt: str, query: str, template: Template) -> str:
    if query.startswith(prompt):
        return query[len(prompt) :]
    # A cut in the middle of a character decodes as U+FFFD.
    prompt, query = template.without_opening(prompt), template.without_opening(query).lstrip("\ufffd")
    if query.startswith(prompt):
        return query[len(prompt) :]
    seen = _squeeze(query)
    for spelling in dict.fromkeys((prompt, *(unicodedata.normalize(f, prompt) for f in ("NFC", "NFKC")))):
        if length := _overlap(_squeeze(spelling), seen):
            return _skip(query, length).removeprefix(prompt[len(prompt.rstrip()) :])
    if (completion := _after_matching_header(prompt, query, template)) is not None:
        return completion
    if prompt in query:  # behind padding that we do not know
        return query.partition(prompt)[2]
    raise UsageError(
        f"the prompt {excerpt(prompt, 120)} cannot be found in its query {excerpt(query, 120)}, so the "
        "completion cannot be told from it. Send each prompt as it stands in its query. If the trainer cuts "
        "long prompts short, raise its limit; if decoding changes special tokens, see --tokenizer."
    )


def shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    """How far two sequences agree, from their start."""
    shortest = min(len(first), len(second))
    return next((position for position in range(shortest) if first[position] != second[position]), shortest)


def _squeeze(text: str) -> str:
    return "".join(text.split())


def _skip(text: str, length: int) -> str:
    """What follows the first `length` characters that are not white space."""
    for word in re.finditer(r"\S+", text):
        length -= len(word[0])
        if length <= 0:
            return text[word.end() + length :]
    return ""


def _overlap(prompt: str, query: str) -> int:
    """The length of the longest end of the prompt that the query starts with."""
    tail = prompt[-_MIN_OVERLAP:]
    stop = len(prompt)
    while tail and (found := query.rfind(tail, 0, stop)) >= 0:
        length = found + len(tail)
        if prompt.endswith(query[:length]):
            return length
        stop = length - 1
    return 0


def _after_matching_header(prompt: str, query: str, template: Template) -> str | None:
    """For a prompt that decoding has changed: the assistant header whose lead-in is most like its last."""
    headers = template.assistant_headers(prompt, most=len(prompt))
    candidates = template.assistant_headers(query, most=len(headers))
    if not candidates:
        return None
    lead_in, prefill = prompt[: headers[-1].start()][::-1], prompt[headers[-1].end() :]
    best = max(candidates, key=lambda header: shared_length(lead_in, query[: header.start()][::-1]))
    return query[best.end() :].removeprefix(prefill)
