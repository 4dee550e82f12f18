"""Turning each known layout of a conversation into chat messages. Every `Sample` passes through here.

The layouts are OpenAI's chat messages and Responses items, Anthropic's blocks, ShareGPT's turns and
LLaMA-Factory's blocks. What is chat messages already is returned as it is.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rl_rewards.chat.messages import IMAGE_BLOCKS, THINKING_BLOCKS, Message, Text, content
from rl_rewards.errors import UsageError, excerpt

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
}
_USUAL_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ITEM_TYPES = ("reasoning", "function_call", "function_call_output")  # These Responses items have no role.

_TEXT_BLOCKS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_TEXT_KEYS = ("text", "value", "content", "refusal")
_CALL_BLOCK = "tool_call"
# These blocks are kept as they are. None of them holds words of the reply.
_OTHER_BLOCKS = (
    *("tool_use", "tool_result", "redacted_thinking"),
    *("audio", "audio_url", "input_audio", "video", "video_url", "file", "input_file", "document"),
)


def read_text(value: Any, name: str) -> Text:
    """Return a prompt or a completion as a string or as chat messages. `name` says which, for an error."""
    if isinstance(value, str) or _is_plain_chat(value):
        return value
    if name == "prompt" and _is_list_of_turns(value):  # BFCL has a list of messages for each turn.
        value = [message for turn in value for message in turn]
    messages = read_conversation(value)
    if messages is None:
        raise UsageError(
            f"the {name} must be a string or a list of messages that each have a 'role', "
            f"not {excerpt(value, 80)}"
        )
    return messages


def read_conversation(value: Any) -> Sequence[Message] | None:
    """Return the chat messages that a value holds, or None if it is no conversation."""
    entries = _entries_of(value)
    if entries is None or not all(map(_is_entry, entries)):
        return None
    is_request_or_response = isinstance(value, Mapping) and not _is_entry(value)
    if is_request_or_response or any(map(_is_item, entries)):
        return _join_items(entries)
    messages = [_read_message(entry) for entry in entries]
    is_unchanged = all(message is entry for message, entry in zip(messages, entries, strict=True))
    return entries if is_unchanged else messages


def is_conversation(value: Any) -> bool:
    """Tell whether a value has the shape of a conversation with at least one turn."""
    entries = [entry for turn in value for entry in turn] if _is_list_of_turns(value) else _entries_of(value)
    return bool(entries) and all(map(_is_entry, entries or ()))


def why_incomplete(response: Any) -> Any:
    """Return the reason for which a response of the Responses API stopped early, or None."""
    details = response.get("incomplete_details") if isinstance(response, Mapping) else None
    return details.get("reason") if isinstance(details, Mapping) else None


def _is_plain_chat(value: Any) -> bool:
    """Recognise the commonest layout quickly, since a trainer passes thousands in each step."""
    if type(value) is not list:
        return False
    for message in value:
        if type(message) is not dict or type(message.get("content")) is not str:
            return False
        role = message.get("role")
        if type(role) is not str or role not in _USUAL_ROLES:
            return False
    return True


def _is_list_of_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, list) for turn in value)


def _entries_of(value: Any) -> Sequence[Any] | None:
    """Return the entries of a list, of one message, or of the Responses API's request or response."""
    if isinstance(value, list | tuple):
        return value
    if not isinstance(value, Mapping):
        return None
    if _is_entry(value):
        return [value]
    if isinstance(value.get("output"), list):
        return list(value["output"])
    asked = value.get("input")
    if not isinstance(asked, str | list):
        return None
    system = [{"role": "system", "content": value["instructions"]}] if value.get("instructions") else []
    return [*system, *([{"role": "user", "content": asked}] if isinstance(asked, str) else asked)]


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, Mapping) and (
        "role" in entry or entry.keys() >= {"from", "value"} or _is_item(entry)
    )


def _is_item(entry: Message) -> bool:
    return entry.get("type") in _ITEM_TYPES and entry.get("role") is None


def _first_of(entry: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return the first value that is not null. Arrow fills the keys of other rows with nulls."""
    return next((entry[key] for key in keys if entry.get(key) is not None), None)


# Messages and their blocks.


def _read_message(entry: Message) -> Message:
    speaker = _first_of(entry, ("role", "from"))
    role = speaker if speaker == "developer" else _ROLES.get(str(speaker).strip().lower())
    if role is None and not isinstance(entry.get("role"), str):
        raise UsageError(f"a turn is from {excerpt(speaker, 40)}, which is none of {', '.join(_ROLES)}")
    role = role or speaker  # A chat template may have roles of its own, such as "ipython".

    given = _first_of(entry, _CONTENT_KEYS)
    body, calls = given, []
    if speaker == "function_call":
        body, calls = "", _read_calls(given)
    elif isinstance(given, list | tuple):
        body, calls = _read_blocks(given, is_from_tool=role not in _USUAL_ROLES or role == "tool")
    if role == entry.get("role") and body is entry.get("content"):
        return entry

    message = {key: value for key, value in entry.items() if key not in ("from", *_CONTENT_KEYS)}
    message |= {"role": role, "content": body}
    if calls:
        message["tool_calls"] = [*(entry.get("tool_calls") or ()), *calls]
    return message


def _read_blocks(given: Sequence[Any], is_from_tool: bool) -> tuple[Sequence[Any], list[Any]]:
    """Return a message's blocks with their text under the usual keys, and the calls among them."""
    blocks, calls = [], []
    for block in given:
        if isinstance(block, Mapping) and block.get("type") == _CALL_BLOCK and not is_from_tool:
            calls += _read_calls(_first_of(block, _TEXT_KEYS) or block)
        elif (known := _read_block(block)) is not None:
            blocks.append(known)
        elif is_from_tool:
            blocks.append(block)  # A tool may return any list, and the policy chooses what it is asked.
        else:
            raise UsageError(
                f"a message has the block {excerpt(block, 80)}, which is not text, thinking, a call or an "
                "attachment in any known form. Write it as {'type': 'text', 'text': ...}, or remove it."
            )
    is_unchanged = not calls and all(block is old for block, old in zip(blocks, given, strict=True))
    return (given if is_unchanged else blocks), calls


def _read_block(block: Any) -> Any:
    """Return a block in its usual form, or None if it is not understood."""
    if not isinstance(block, Mapping):
        return "" if block is None else block
    kind, value = block.get("type"), block.get("value")
    if kind in _TEXT_BLOCKS:
        text = _first_of(block, _TEXT_KEYS)
        if text is None:
            is_empty = all(entry is None for key, entry in block.items() if key != "type")
            return block if is_empty else None
        return block if text is block.get("text") else {"type": "text", "text": text}
    if kind in THINKING_BLOCKS:
        return block if value is None else {"type": "thinking", "thinking": value}
    if kind in IMAGE_BLOCKS:
        return block if value is None else {"type": "image", "image": value}
    return block if kind in _OTHER_BLOCKS else None


def _read_calls(stored: Any) -> list[Any]:
    """Return one call or several as entries of `tool_calls`. What is not JSON stays, as a malformed call."""
    try:
        calls = json.loads(stored) if isinstance(stored, str) else stored
    except (ValueError, RecursionError):
        return [stored]
    return [
        {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
    ]


# The items of the Responses API.


def _join_items(items: Sequence[Message]) -> list[Message]:
    """Return the conversation. The reasoning, the words and the calls of one turn become one message."""
    messages: list[Any] = []

    def assistant_turn(starts_anew: bool = False) -> Any:
        if starts_anew or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if not _is_item(item):
            message = _read_message(item)
            if message["role"] == "assistant":
                assistant_turn()["content"] += content(message)
                for call in message.get("tool_calls") or ():
                    assistant_turn().setdefault("tool_calls", []).append(call)
            else:
                messages.append({"role": message["role"], "content": message.get("content") or ""})
        elif item["type"] == "reasoning":
            turn = assistant_turn()
            turn = assistant_turn(starts_anew=bool(turn["content"] or turn.get("tool_calls")))
            thought = content({"content": item.get("content") or item.get("summary")})
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
        elif item["type"] == "function_call":
            call = {"name": item.get("name"), "arguments": item.get("arguments")}
            assistant_turn().setdefault("tool_calls", []).append({"type": "function", "function": call})
        else:
            messages.append({"role": "tool", "content": item.get("output") or ""})
    return messages
