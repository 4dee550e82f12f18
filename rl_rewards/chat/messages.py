"""Reading chat messages, in the shapes that trainers, data sets and APIs give them."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
Text = str | Sequence[Message]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LIST, _MAPPING = (list, tuple), (dict, Mapping)  # for `isinstance`, which is quicker for a dict
_THINKING_BLOCKS = ("thinking", "reasoning")
_IMAGE_BLOCKS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64", "source")


def is_chat(value: object) -> bool:
    return isinstance(value, _LIST) and all(isinstance(m, _MAPPING) and "role" in m for m in value)


def as_messages(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else list(text)


def blocks(message: Message, *types: str) -> list[Mapping[str, Any]]:
    value = message.get("content")
    if not isinstance(value, _LIST):
        return []
    return [block for block in value if isinstance(block, Mapping) and block.get("type") in types]


def content(message: Message) -> str:
    """A message's text. Thinking, images and other blocks are left out."""
    return _text(message.get("content"))


def reasoning(message: Message) -> str | None:
    """The thinking that a parser moved out of the text. It is empty if the parser found none."""
    thoughts = [_text(message[key]) for key in REASONING_KEYS if message.get(key) is not None]
    if found := blocks(message, *_THINKING_BLOCKS):
        parts = (block.get("thinking") or block.get("reasoning") or block.get("text") for block in found)
        thoughts.append("".join(map(_text, parts)))
    return next(filter(None, thoughts), "") if thoughts else None


def question(prompt: Text) -> str:
    """What was asked: the last user message, or the whole of a plain prompt."""
    if isinstance(prompt, str):
        return prompt
    return next((content(message) for message in reversed(prompt) if message["role"] == "user"), "")


def without_repeat(prompt: Text, completion: Text) -> Text:
    """Preference sets often store a completion as the whole conversation."""
    if isinstance(completion, str) or not completion or completion[0]["role"] not in ("system", "user"):
        return completion
    asked, said = _dialogue(as_messages(prompt, "user")), _dialogue(completion)
    for count in range(min(len(asked), len(said)), 0, -1):
        if [*asked.values()][-count:] == [*said.values()][:count]:
            return completion[[*said][count - 1] + 1 :]
    return completion


def images(prompt: Text, columns: Mapping[str, Any]) -> list[Any]:
    """Those in the prompt's blocks or, where it has none or only placeholders, those in the columns."""
    messages = () if isinstance(prompt, str) else prompt
    inline = [_image(block) for message in messages for block in blocks(message, *_IMAGE_BLOCKS)]
    for source in (inline or None, columns.get("images"), columns.get("image")):
        if source is None:
            continue
        several = isinstance(source, _LIST) or getattr(source, "ndim", 0) in (1, 4)
        if found := [image for image in (source if several else [source]) if _is_image(image)]:
            return found
    return []


def _text(value: Any) -> str:
    if isinstance(value, _LIST):
        return "".join(map(_block_text, value))
    return "" if value is None else str(value)


def _block_text(block: Any) -> str:
    if not isinstance(block, Mapping):
        return str(block)
    return "" if block.get("type") in _THINKING_BLOCKS else str(block.get("text") or "")


def _dialogue(messages: Sequence[Message]) -> dict[int, tuple[str, str]]:
    """By position. One copy of a conversation may lack the system message."""
    return {i: (m["role"], content(m).strip()) for i, m in enumerate(messages) if m["role"] != "system"}


def _image(block: Mapping[str, Any]) -> Any:
    image = next((block[key] for key in _IMAGE_KEYS if block.get(key) is not None), None)
    return image.get("url", image) if isinstance(image, Mapping) else image


def _is_image(value: Any) -> bool:
    """A table's empty cell is None, NaN or the empty string."""
    return bool(value) if isinstance(value, str) else not (value is None or isinstance(value, float))
