"""Preference rows, as RewardBench, JudgeBench, UltraFeedback, HH-RLHF, LLaMA-Factory and TRL store them."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_rewards.chat.layouts import is_conversation, read_conversation, read_text
from rl_rewards.chat.messages import (
    PROMPT_ROLES,
    Message,
    Text,
    as_messages,
    is_chat,
    reply_starts,
    without_repeat,
)
from rl_rewards.core.column_names import PAIR_COLUMNS
from rl_rewards.data.cells import find_column, number_as_text, parse_conversation, parse_list
from rl_rewards.errors import UsageError, excerpt

# JudgeBench's `label` says which of its two replies is the better.
_VERDICTS: dict[str, list[bool | None]] = {"A>B": [True, False], "B>A": [False, True], "A=B": [None, None]}
# These are UltraFeedback's ratings. Its binarized form chose by the first.
_RATING_KEYS = ("overall_score", "fine-grained_score")
_TRANSCRIPT_START = re.compile(r"\s*Human:")
_TURN_MARKERS = {"user": "\n\nHuman:", "assistant": "\n\nAssistant:"}
# In reversed text, this matches the last word and the space before it: "4 " in "4 si tI".
# The scripts from U+2E80 on have no spaces, so each of their characters counts as a whole word.
_LAST_WORD_REVERSED = re.compile(r"[^\s\u2e80-\U0010ffff]* ?")


class PromptedReply(NamedTuple):
    prompt: Text
    completion: Text


class Preference(NamedTuple):
    replies: list[PromptedReply]
    chosen: list[bool | None]  # Each reply has an entry, which is None where the row does not say.
    columns: dict[str, Any]  # These are the row's other columns.


def read_preference(row: Mapping[str, Any], from_table: bool = False) -> Preference | None:
    """Return a preference row's replies. Return None for any other row, such as one with a `completion`.

    The row has its prompt under `prompt`, if it has one.
    """
    if row.get("completion") is not None:
        return None
    if row.get("completions") is not None:
        return _read_ultrafeedback(row)
    for names in PAIR_COLUMNS:
        first, second = (find_column(row, name) for name in names)
        if first and second and (row[first] is not None or row[second] is not None):
            return _read_pair(row, first, second, from_table)
    return None


def _read_pair(row: Mapping[str, Any], first: str, second: str, from_table: bool) -> Preference:
    values = [row[first], row[second]]
    if from_table:
        values = _parse_cells(values)
    sides = _as_replies(first, values[0]), _as_replies(second, values[1])
    replies = [*sides[0], *sides[1]]
    prompt = _prompt_of(row)
    if prompt is None and "prompt" in row and all(map(_is_plain_text, replies)):
        raise UsageError("the prompt is null")

    used = [first, second]
    verdicts = _VERDICTS["A>B"]
    if "chosen" not in first.lower():
        verdicts = _read_verdict(row.get("label"), first, second)
        used.append("label")
    labels = [verdict for verdict, side in zip(verdicts, sides, strict=True) for _ in side]
    return Preference(_pair_with_prompts(prompt, replies), labels, _other_columns(row, *used))


def _read_verdict(label: Any, first: str, second: str) -> list[bool | None]:
    verdicts = _VERDICTS.get(str(label).replace(" ", "").replace(">>", ">").upper())
    if verdicts is None:
        raise UsageError(
            f"beside '{first}' and '{second}', 'label' must be one of {', '.join(_VERDICTS)}, "
            f"not {excerpt(label, 40)}. To score one of the two, name it with --completion-column."
        )
    return verdicts


def _read_ultrafeedback(row: Mapping[str, Any]) -> Preference | None:
    """Read UltraFeedback's own layout. The best rated replies are chosen, and all keep their order."""
    entries = row["completions"]
    prompt = _prompt_of(row)
    if prompt is None or not isinstance(entries, list):
        return None
    if not all(isinstance(entry, Mapping) and "response" in entry for entry in entries):
        return None

    for key in _RATING_KEYS:
        ratings = [_parse_rating(entry.get(key)) for entry in entries]
        distinct = {rating for rating in ratings if rating is not None}
        if distinct:
            break
    chosen: list[bool | None] = [None] * len(entries)
    if len(distinct) > 1:
        best = max(distinct)
        chosen = [None if rating is None else rating == best for rating in ratings]
    replies = [PromptedReply(prompt, number_as_text(entry["response"])) for entry in entries]
    return Preference(replies, chosen, _other_columns(row))


def _parse_rating(value: Any) -> float | None:
    try:
        rating = float(value)
    except (TypeError, ValueError, OverflowError):
        return None  # An unrated reply has null or "N/A".
    return None if math.isnan(rating) else rating


def _prompt_of(row: Mapping[str, Any]) -> Text | None:
    prompt = row.get("prompt")
    return None if prompt is None else read_text(number_as_text(prompt), "prompt")


def _other_columns(row: Mapping[str, Any], *reply_columns: str) -> dict[str, Any]:
    used = ("prompt", "completion", "completions", *reply_columns)
    return {key: value for key, value in row.items() if key not in used}


def _parse_cells(cells: list[Any]) -> list[Any]:
    """Parse the two sides' cells if both hold lists. One reply that looks like a list is just text."""
    conversations = [parse_conversation(cell, may_be_object=True) for cell in cells]
    if all(map(is_conversation, conversations)):
        return conversations
    parsed = [parse_list(cell) for cell in cells]
    if all(isinstance(value, list) and (_is_text(value) or all(map(_is_text, value))) for value in parsed):
        return parsed
    if any(map(is_conversation, parsed)):
        raise UsageError(
            "one of 'chosen' and 'rejected' is a list of messages, and the other cannot be read as one. "
            "Was its cell cut short? Excel keeps 32,767 characters."
        )
    return cells


def _as_replies(side: str, value: Any) -> list[Text]:
    """Return the replies on one side, which may hold one reply or a list of them."""
    is_one_reply = not isinstance(value, list) or bool(read_conversation(value))
    replies = [number_as_text(entry) for entry in ([value] if is_one_reply else value)]
    if not replies or not all(map(_is_text, replies)):
        raise UsageError(
            f"'{side}' must be a string, a list of messages that each have a 'role', or a list of either, "
            f"not {excerpt(value, 80)}"
        )
    return [read_text(reply, side) for reply in replies]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or read_conversation(value) is not None


def _is_plain_text(reply: Text) -> bool:
    """Tell whether a reply is neither messages nor an HH-RLHF transcript."""
    if not isinstance(reply, str):
        return False
    return not (_TRANSCRIPT_START.match(reply) and _TURN_MARKERS["assistant"] in reply)


def _is_whole_conversation(reply: Text) -> bool:
    return not isinstance(reply, str) and bool(reply) and reply[0]["role"] in PROMPT_ROLES


# Separating the prompt from the replies.


def _pair_with_prompts(prompt: Any, replies: list[Text]) -> list[PromptedReply]:
    """Give each reply its prompt. Where the replies contain the prompt, cut it out of them."""
    strings = [reply for reply in replies if isinstance(reply, str)]
    if len(strings) == len(replies):
        if not any(map(_is_plain_text, strings)):
            return _split_transcripts(strings)
        if prompt is None:
            return _split_at_common_prefix(strings)
    elif prompt is None or any(map(_is_whole_conversation, replies)):
        return _split_conversations([_as_conversation(prompt, reply) for reply in replies])
    return [PromptedReply(prompt, reply) for reply in replies]


def _as_conversation(prompt: Any, reply: Text) -> list[Message]:
    # Beside a whole conversation, a prompt that is a string only repeats one of its turns.
    if prompt is None or (_is_whole_conversation(reply) and not is_chat(prompt)):
        return as_messages(reply, "assistant")
    return [*as_messages(prompt, "user"), *as_messages(without_repeat(prompt, reply), "assistant")]


def _split_transcripts(transcripts: list[str]) -> list[PromptedReply]:
    pairs = []
    for prompt, completion in _split_conversations([_parse_transcript(text) for text in transcripts]):
        # The file held a string, so the completion stays one unless it spans several turns.
        if not isinstance(completion, str) and len(completion) == 1:
            completion = str(completion[0]["content"])
        pairs.append(PromptedReply(prompt, completion))
    return pairs


def _parse_transcript(transcript: str) -> list[Message]:
    """Turn HH-RLHF's text into messages. A speaker's marker inside that speaker's own turn stays text."""
    messages: list[Message] = []
    role, next_role = "user", "assistant"
    start = transcript.index(":") + 1  # The first turn follows "Human:".
    while True:
        marker = _TURN_MARKERS[next_role]
        end = transcript.find(marker, start)
        content = transcript[start:] if end < 0 else transcript[start:end]
        messages.append({"role": role, "content": content.removeprefix(" ")})
        if end < 0:
            return messages
        start = end + len(marker)
        role, next_role = next_role, role


def _split_conversations(conversations: list[list[Message]]) -> list[PromptedReply]:
    """Cut at the last reply before which all the conversations agree.

    If they differ before their first reply, each is cut at its own last reply.
    """
    starts = [reply_starts(conversation) for conversation in conversations]
    if not all(starts):
        raise UsageError(
            "'chosen' and 'rejected' each need a user's turn and then an assistant's. "
            "If the prompt is in another column, name it with --prompt-column."
        )
    shared_turns = 0
    for turns in zip(*conversations, strict=False):
        if turns.count(turns[0]) < len(turns):
            break
        shared_turns += 1
    shared_starts = {start for start in set.intersection(*starts) if start <= shared_turns}

    pairs = []
    for conversation, own_starts in zip(conversations, starts, strict=True):
        cut = max(shared_starts or own_starts)
        pairs.append(PromptedReply(conversation[:cut], conversation[cut:]))
    return pairs


def _split_at_common_prefix(texts: list[str]) -> list[PromptedReply]:
    """Take the common prefix as the prompt, as TRL does, but never cut inside a word.

    The replies in "It is 42" and "It is 41" must not become "2" and "1".
    """
    prefix = os.path.commonprefix(texts)  # noqa: RUF071  (These are not paths.)
    cut = len(prefix)
    if not all(text[cut : cut + 1].isspace() for text in texts):
        last_word = _LAST_WORD_REVERSED.match(prefix[::-1])
        assert last_word  # The pattern also matches an empty text.
        cut -= last_word.end()
    if cut == 0:
        raise UsageError(
            "no 'prompt' column, and 'chosen' and 'rejected' do not begin with one. "
            "Name yours with --prompt-column, or pass --prompt-column '' if there is none."
        )
    return [PromptedReply(prefix[:cut], text[cut:]) for text in texts]
