"""Preference rows, as RewardBench, UltraFeedback, HH-RLHF and TRL store them."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rl_rewards.chat.messages import Message, Text, as_messages, is_chat, without_repeat
from rl_rewards.data.cells import heading, number_as_text, spelt_list
from rl_rewards.errors import UsageError, excerpt

SIDES = ("chosen", "rejected")

_PROMPTS = ("prompt", "instruction", "question")
_RATINGS = ("overall_score", "fine-grained_score")  # UltraFeedback's; its binarized form goes by the first
_ASKERS = ("system", "developer", "user")
_TRANSCRIPT = re.compile(r"\s*Human:")
_NEXT_TURN = {"user": ("\n\nAssistant:", "assistant"), "assistant": ("\n\nHuman:", "user")}
_WORD_BACKWARDS = re.compile(r"[^\s\u2e80-\U0010ffff]* ?")  # from U+2E80 on, scripts have no spaces


class PromptedReply(NamedTuple):
    prompt: Text
    completion: Text


class Preference(NamedTuple):
    replies: list[PromptedReply]
    chosen: list[bool | None]  # for each reply; None where the row does not say
    columns: dict[str, Any]  # the row's others


def read_preference(row: Mapping[str, Any], from_table: bool = False) -> Preference | None:
    """None for a row of another kind. One that has completions of its own is of another kind."""
    if row.get("completion") is not None:
        return None
    if row.get("completions") is not None:
        return _rated(row)
    names = [name for side in SIDES if (name := heading(row, side))]
    sides = [row[name] for name in names]
    if len(sides) < 2 or all(side is None for side in sides):
        return None
    if from_table:
        sides = _from_cells(sides)
    chosen, rejected = map(_texts, SIDES, sides)
    labels: list[bool | None] = [True] * len(chosen)
    labels += [False] * len(rejected)
    prompt, replies = _prompt(row), chosen + rejected
    if prompt is None and "prompt" in row and all(_is_plain(reply) for reply in replies):
        raise UsageError("the prompt is null")
    return Preference(_with_prompts(prompt, replies), labels, _without(row, *names))


def _rated(row: Mapping[str, Any]) -> Preference | None:
    """UltraFeedback's own layout. The best rated replies are the chosen ones, and all keep their order."""
    entries, prompt = row["completions"], _prompt(row)
    if prompt is None or not isinstance(entries, list):
        return None
    if not all(isinstance(entry, Mapping) and "response" in entry for entry in entries):
        return None
    scales = ([_rating(entry.get(key)) for entry in entries] for key in _RATINGS)
    ratings = next((scale for scale in scales if set(scale) - {None}), [None] * len(entries))
    given = {rating for rating in ratings if rating is not None}
    chosen = [None if rating is None or len(given) < 2 else rating == max(given) for rating in ratings]
    return Preference(
        [PromptedReply(prompt, number_as_text(e["response"])) for e in entries], chosen, _without(row)
    )


def _rating(value: Any) -> float | None:
    try:
        rating = float(value)
    except (TypeError, ValueError, OverflowError):  # such as "N/A"
        return None
    return rating if rating == rating else None


def _prompt(row: Mapping[str, Any]) -> Any:
    values = (row[key] for name in _PROMPTS if (key := heading(row, name)))
    return number_as_text(next((value for value in values if value is not None), None))


def _without(row: Mapping[str, Any], *names: str) -> dict[str, Any]:
    taken = ("prompt", "completion", "completions", *names)
    return {key: value for key, value in row.items() if key not in taken}


def _from_cells(cells: list[Any]) -> list[Any]:
    """Only if both hold lists of texts or messages: one reply that looks like a list is just text."""
    lists = [spelt_list(cell) for cell in cells]
    if all(isinstance(value, list) and (is_chat(value) or all(map(_is_text, value))) for value in lists):
        return lists
    if any(value and is_chat(value) for value in lists):
        raise UsageError(
            "one of 'chosen' and 'rejected' is a list of messages, and the other cannot be read as one. "
            "Was its cell cut short? Excel keeps 32,767 characters."
        )
    return cells


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or is_chat(value)


def _texts(side: str, value: Any) -> list[Text]:
    if is_chat([value]):  # one message by itself
        value = [value]
    is_several = isinstance(value, list) and not (value and is_chat(value))
    replies = [number_as_text(reply) for reply in (value if is_several else [value])]
    if not replies or not all(map(_is_text, replies)):
        raise UsageError(
            f"'{side}' must be a string, a list of messages that each have a 'role', or a list of either, "
            f"not {excerpt(value, 80)}"
        )
    return replies


def _with_prompts(prompt: Any, replies: list[Text]) -> list[PromptedReply]:
    texts = [reply for reply in replies if isinstance(reply, str)]
    if len(texts) == len(replies):
        if not any(map(_is_plain, texts)):
            split = _split_conversations([_turns(text) for text in texts])
            return [PromptedReply(asked, _lone_reply(said)) for asked, said in split]
        if prompt is None:
            return _split_texts(texts)
    elif prompt is None or any(map(_opens_conversation, replies)):
        return _split_conversations([_conversation(prompt, reply) for reply in replies])
    return [PromptedReply(prompt, reply) for reply in replies]


def _is_plain(reply: Text) -> bool:
    """Neither messages nor a transcript of them."""
    return isinstance(reply, str) and not (_TRANSCRIPT.match(reply) and "\n\nAssistant:" in reply)


def _opens_conversation(reply: Text) -> bool:
    return not isinstance(reply, str) and bool(reply) and reply[0]["role"] in _ASKERS


def _conversation(prompt: Any, reply: Text) -> list[Message]:
    """Beside a whole conversation, a prompt that is a string only repeats one of its turns."""
    if prompt is None or (_opens_conversation(reply) and not is_chat(prompt)):
        return as_messages(reply, "assistant")
    if not _is_text(prompt):
        raise UsageError(f"the prompt must be a string or a list of messages, not {excerpt(prompt, 80)}")
    return [*as_messages(prompt, "user"), *as_messages(without_repeat(prompt, reply), "assistant")]


def _turns(transcript: str) -> list[Message]:
    """HH-RLHF's text as messages. A speaker's marker inside that speaker's own turn stays text."""
    turns: list[Message] = []
    role, start = "user", transcript.index(":") + 1
    while True:
        marker, next_role = _NEXT_TURN[role]
        end = transcript.find(marker, start)
        turns.append(
            {"role": role, "content": transcript[start : None if end < 0 else end].removeprefix(" ")}
        )
        if end < 0:
            return turns
        role, start = next_role, end + len(marker)


def _lone_reply(said: Text) -> Text:
    """What was a string in the file stays one, unless it spans several turns."""
    return said if isinstance(said, str) or len(said) != 1 else str(said[0]["content"])


def _split_conversations(conversations: list[list[Message]]) -> list[PromptedReply]:
    """The prompt is the turns that all share, up to a reply. With none, each keeps a prompt of its own."""
    starts = [_reply_starts(conversation) for conversation in conversations]
    if not all(starts):
        raise UsageError(
            "'chosen' and 'rejected' each need a user's turn and then an assistant's. "
            "If the prompt is in another column, name it with --prompt-column."
        )
    alike = (turns.count(turns[0]) == len(turns) for turns in zip(*conversations, strict=False))
    shared = next((n for n, same in enumerate(alike) if not same), min(map(len, conversations)))
    common = max((start for start in set.intersection(*starts) if start <= shared), default=None)
    cuts = [common or max(own) for own in starts]
    return [PromptedReply(whole[:cut], whole[cut:]) for whole, cut in zip(conversations, cuts, strict=True)]


def _reply_starts(conversation: Sequence[Message]) -> set[int]:
    """Where the assistant answers. After a tool's result it only goes on with the same reply."""
    roles = [message["role"] for message in conversation]
    return {n for n in range(1, len(roles)) if roles[n] == "assistant" and roles[n - 1] in _ASKERS}


def _split_texts(texts: list[str]) -> list[PromptedReply]:
    """As TRL does, but never inside a word: 'It is 42' and 'It is 41' must not become '2' and '1'."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071  (these are not paths)
    ends_a_word = all(text[len(shared) : len(shared) + 1].isspace() for text in texts)
    partial = None if ends_a_word else _WORD_BACKWARDS.match(shared[::-1])
    if not (cut := len(shared) - (partial.end() if partial else 0)):
        raise UsageError(
            "no 'prompt' column, and 'chosen' and 'rejected' do not begin with one. "
            "Name yours with --prompt-column, or pass --prompt-column '' if there is none."
        )
    return [PromptedReply(shared[:cut], text[cut:]) for text in texts]
