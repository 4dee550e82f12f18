"""Reading chat messages, in the shapes that trainers, data sets and APIs give them."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
Text = str | Sequence[Message]

PROMPT_ROLES = ("system", "developer", "user")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THINKING_BLOCKS = ("thinking", "reasoning")
IMAGE_BLOCKS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64", "source")

_LIST_TYPES = (list, tuple)
_MAPPING_TYPES = (dict, Mapping)  # `isinstance` answers far faster for `dict` than for `Mapping`.


def is_chat(value: object) -> bool:
    """Tell whether a value is a list of messages that each have a role."""
    if not isinstance(value, _LIST_TYPES):
        return False
    return all(isinstance(message, _MAPPING_TYPES) and "role" in message for message in value)


def as_messages(text: Text, role: str) -> list[Message]:
    """Return a new list of the messages. A string becomes one message with this role."""
    return [{"role": role, "content": text}] if isinstance(text, str) else list(text)


def blocks(message: Message, *types: str) -> list[Mapping[str, Any]]:
    """Return the message's content blocks that have one of these types."""
    value = message.get("content")
    if not isinstance(value, _LIST_TYPES):
        return []
    return [block for block in value if isinstance(block, Mapping) and block.get("type") in types]


def content(message: Message) -> str:
    """Return a message's text, without thinking, images and other blocks."""
    return _as_text(message.get("content"))


def reasoning(message: Message) -> str | None:
    """Return the thinking that a parser moved out of a message's text.

    The result is "" if the parser found no thinking, and None if the message has no field for any.
    """
    thoughts = [_as_text(message[key]) for key in REASONING_KEYS if message.get(key) is not None]
    thinking_blocks = blocks(message, *THINKING_BLOCKS)
    if thinking_blocks:
        parts = [
            block.get("thinking") or block.get("reasoning") or block.get("text") for block in thinking_blocks
        ]
        thoughts.append("".join(map(_as_text, parts)))
    if not thoughts:
        return None
    return next((thought for thought in thoughts if thought), "")


def _as_text(value: Any) -> str:
    """Return the text of a field that holds a string, a list of blocks or None."""
    if not isinstance(value, _LIST_TYPES):
        return "" if value is None else str(value)
    parts = []
    for block in value:
        if not isinstance(block, Mapping):
            parts.append(str(block))
        elif block.get("type") not in THINKING_BLOCKS:
            parts.append(str(block.get("text") or ""))
    return "".join(parts)


def question(prompt: Text) -> str:
    """Return the last user message, or the whole of a plain prompt."""
    if isinstance(prompt, str):
        return prompt
    for message in reversed(prompt):
        if message["role"] == "user":
            return content(message)
    return ""


def has_other_speakers(completion: Text) -> bool:
    """Tell whether a completion has messages that the policy did not write, such as a tool's results."""
    return not isinstance(completion, str) and any(message["role"] != "assistant" for message in completion)


def reply_starts(conversation: Sequence[Message]) -> set[int]:
    """Return the indexes at which a reply starts. A turn after a tool's result continues the same reply."""
    roles = [message["role"] for message in conversation]
    return {n for n in range(1, len(roles)) if roles[n] == "assistant" and roles[n - 1] in PROMPT_ROLES}


def without_repeat(prompt: Text, completion: Text) -> Text:
    """Return the completion without any messages at its start that repeat the end of the prompt.

    Preference sets often store a completion as the whole conversation.
    """
    if isinstance(completion, str) or not completion or completion[0]["role"] not in ("system", "user"):
        return completion
    prompt_turns = list(_turns_by_position(as_messages(prompt, "user")).values())
    by_position = _turns_by_position(completion)
    positions, completion_turns = list(by_position), list(by_position.values())
    for count in range(min(len(prompt_turns), len(completion_turns)), 0, -1):
        if prompt_turns[-count:] == completion_turns[:count]:
            return completion[positions[count - 1] + 1 :]
    return completion


def _turns_by_position(messages: Sequence[Message]) -> dict[int, tuple[str, str]]:
    """Return each message's role and text. System messages are left out, since one copy may lack them."""
    return {
        position: (message["role"], content(message).strip())
        for position, message in enumerate(messages)
        if message["role"] != "system"
    }


def images(prompt: Text, columns: Mapping[str, Any]) -> list[Any]:
    """Return the images in the prompt. If it has none or only placeholders, return those in the columns."""
    in_prompt: list[Any] = []
    if not isinstance(prompt, str):
        for message in prompt:
            in_prompt += map(_image_of_block, blocks(message, *IMAGE_BLOCKS))

    for source in (in_prompt or None, columns.get("images"), columns.get("image")):
        if source is None:
            continue
        # An array of two or three dimensions is the pixels of one image.
        holds_several = isinstance(source, _LIST_TYPES) or getattr(source, "ndim", 0) in (1, 4)
        candidates = source if holds_several else [source]
        found = [image for image in candidates if not _is_empty_cell(image)]
        if found:
            return found
    return []


def tool_images(completion: Text) -> list[Any]:
    """Return the images that tools, or the user, sent during a rollout."""
    if isinstance(completion, str):
        return []
    found: list[Any] = []
    for message in completion:
        if message["role"] != "assistant":
            found += images_in(message)
    return found


def images_in(message: Message) -> list[Any]:
    """Return a message's images, with those inside its `tool_result` blocks."""
    parts = (*blocks(message, "tool_result"), message)
    found = [_image_of_block(block) for part in parts for block in blocks(part, *IMAGE_BLOCKS)]
    return [image for image in found if not _is_empty_cell(image)]


def _image_of_block(block: Mapping[str, Any]) -> Any:
    image = next((block[key] for key in _IMAGE_KEYS if block.get(key) is not None), None)
    return image.get("url", image) if isinstance(image, Mapping) else image


def _is_empty_cell(value: Any) -> bool:
    """Tell whether a value is None, NaN or "", which is how tables store a missing image."""
    if isinstance(value, str):
        return not value
    return value is None or isinstance(value, float)
