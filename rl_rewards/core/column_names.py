"""The names under which data sets keep a row's prompt, replies and reference, and reading a row by them.

Another name counts only in a row that lacks `prompt` or `completion` itself.
"""

from collections.abc import Collection, Mapping
from typing import Any

from rl_rewards.chat.layouts import is_conversation, read_text, why_incomplete
from rl_rewards.chat.messages import Message, as_messages, reply_starts
from rl_rewards.errors import UsageError

QUESTION_COLUMNS = ("prompt", "query", "question", "problem", "input", "instruction", "content")
# Each of these holds all that the policy saw, so it comes before a bare question. It may end in the reply.
CONVERSATION_COLUMNS = ("responses_create_params", "messages", "conversations", "conversation")
PROMPT_COLUMNS = (*QUESTION_COLUMNS, *CONVERSATION_COLUMNS)
# The value is "completion" for one reply, and "completions" for a list of them.
REPLY_COLUMNS = {"response": "completion", "output": "completion", "responses": "completions"}
# Each pair of columns holds two replies to choose between. In the first two, the first reply is the better.
PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("response_a", "response_b"),
)

REFERENCE_COLUMNS = ("reference", "solution", "answer", "label", "ground_truth")
# These are verl's data, NeMo Gym's, and verl's dumps. They count in a row with none of the names above.
TRAINERS_REFERENCE_COLUMNS = ("reward_model.ground_truth", "expected_answer", "gts")


def with_prompt(row: dict[str, Any], taken: Collection[str] = ()) -> dict[str, Any]:
    """Return the row with its prompt under `prompt`, if it has one. `taken` columns have another use."""
    if row.get("prompt") is not None:
        return row
    found = _filled(row, PROMPT_COLUMNS, taken)
    conversations = [name for name in CONVERSATION_COLUMNS if is_conversation(found.get(name))]
    questions = [name for name in QUESTION_COLUMNS if name in found]
    names = conversations or [name for name in questions if found[name] != ""] or questions[:1]
    if not names:  # Natural Questions' own files have only this column.
        question = _filled(row, ["question_text"], taken).get("question_text")
        return row if question is None else {**row, "prompt": question}
    if names == ["input", "instruction"]:  # Alpaca splits the prompt into these two.
        return {**row, "prompt": f"{found['instruction']}\n{found['input']}"}
    if any(found[name] != found[names[0]] for name in names):
        raise UsageError(
            f"several columns could be the prompt: {', '.join(names)}. Choose with --prompt-column."
        )
    prompt = found[names[0]]
    if isinstance(prompt, Mapping) and prompt.keys() == {"text", "tokens"}:  # Natural Questions on the Hub
        prompt = prompt["text"]
    return {**row, "prompt": prompt}


def with_reply(row: dict[str, Any], taken: Collection[str] = ()) -> dict[str, Any]:
    """Return the row with its reply under `completion` or `completions`, if it has one.

    Call it after `with_prompt`. A reply leaves its own column, so that no other sample of the row carries it.
    """
    if row.get("completion") is not None or row.get("completions") is not None:
        return row
    replies = _filled(row, REPLY_COLUMNS, taken)
    if len(replies) > 1:
        raise UsageError(
            f"several columns could be the completion: {', '.join(replies)}. Choose with --completion-column."
        )
    if replies:
        [(name, reply)] = replies.items()
        row = _without(row, name) | {REPLY_COLUMNS[name]: reply}
        if reason := why_incomplete(reply):
            row["finish_reason"] = reason
        return row

    for name, conversation in _filled(row, CONVERSATION_COLUMNS, taken).items():
        if conversation is row.get("prompt") and isinstance(conversation, list):
            prompt, reply = _split_off_reply(as_messages(read_text(conversation, "prompt"), "user"))
            if reply:
                return _without(row, name) | {"prompt": prompt, "completion": reply}
    return row


def _filled(row: Mapping[str, Any], names: Collection[str], taken: Collection[str]) -> dict[str, Any]:
    """Return those of the named columns that are free and not null. The row may spell them in any case."""
    columns = {key.strip().lower(): value for key, value in row.items() if key not in taken}
    return {name: columns[name] for name in names if columns.get(name) is not None}


def _without(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key.strip().lower() != name}


def _split_off_reply(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Cut a conversation where its last reply starts. One that ends with another speaker has no reply."""
    starts = reply_starts(messages)
    cut = max(starts) if starts and messages[-1]["role"] == "assistant" else len(messages)
    return messages[:cut], messages[cut:]
