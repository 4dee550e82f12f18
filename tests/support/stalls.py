"""Replies with which a policy could stall a run."""


def deep_call(depth):
    """A completion whose one tool call has arguments nested so deep."""
    arguments = 0
    for _ in range(depth):
        arguments = {"a": arguments}
    call = {"type": "function", "function": {"name": "search", "arguments": arguments}}
    return [{"role": "assistant", "content": "Looking.", "tool_calls": [call]}]
