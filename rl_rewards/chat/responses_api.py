"""From the items of OpenAI's Responses API to chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_rewards.errors import UsageError, excerpt


def messages_from_items(items: Sequence[Any]) -> list[dict[str, Any]]:
    """Return the conversation. The reasoning, the words and the calls of one turn become one message."""
    messages: list[dict[str, Any]] = []

    def assistant_turn(starts_anew: bool = False) -> dict[str, Any]:
        if starts_anew or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kind = item.get("type", "message") if isinstance(item, Mapping) else None
        if kind == "message" and item.get("role") == "assistant":
            turn = assistant_turn()
            turn["content"] += _text_of(item.get("content"))
        elif kind == "message" and isinstance(item.get("role"), str):
            messages.append({"role": item["role"], "content": item.get("content") or ""})
        elif kind == "reasoning":
            turn = assistant_turn()
            turn = assistant_turn(starts_anew=bool(turn["content"] or turn.get("tool_calls")))
            thought = _text_of(item.get("content") or item.get("summary"))
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
        elif kind == "function_call":
            call = {"name": item.get("name"), "arguments": item.get("arguments")}
            assistant_turn().setdefault("tool_calls", []).append({"type": "function", "function": call})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "content": item.get("output") or ""})
        else:
            raise UsageError(
                f"the item {excerpt(item, 80)} is not a message, reasoning, a function_call or its output"
            )
    return messages


def _text_of(content: Any) -> str:
    if not isinstance(content, list):
        return str(content or "")
    parts = [
        part.get("text") or part.get("refusal") if isinstance(part, Mapping) else part for part in content
    ]
    return "".join(str(part or "") for part in parts)
