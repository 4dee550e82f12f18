"""Reads the JSON of a row that wants it as the arguments of a tool call, as NeMo Gym's newer rows do."""

import json
from contextlib import suppress
from typing import Any

from rl_rewards.chat.calls import Untyped
from rl_rewards.core.sample import Sample, read
from rl_rewards.errors import excerpt
from rl_rewards.rewards.json_schema.schema import Schema
from rl_rewards.rewards.json_schema.values import RepeatedKey, parse


def wants_call(sample: Sample) -> bool:
    mode = sample.info.get("response_mode")
    return isinstance(mode, str) and mode == "tool_call"


def payload_of(sample: Sample, schema: Schema | None) -> Any:
    """Return the value in the reply's one call, or raise `ValueError`."""
    rollout = read(sample).with_tools()
    if rollout.malformed_calls or len(rollout.tool_calls) != 1:
        raise ValueError("the row wants one well-formed tool call, and no other")
    ((name, arguments),) = rollout.tool_calls
    wanted_name, key = _text_in(sample, "tool_name"), _text_in(sample, "tool_payload_key")
    if wanted_name and name != wanted_name:
        raise ValueError(f"it calls {excerpt(name, 60)}, not {wanted_name!r}")
    if key and key not in arguments:
        raise ValueError(f"the call lacks the argument {key!r}")

    # The reader of tool calls lets a key be repeated, so the call is parsed again as it was written.
    written = [piece.text for turn in rollout.turns for piece in turn.pieces if piece.kind == "call"]
    for message in [] if isinstance(sample.completion, str) else sample.completion:
        for call in message.get("tool_calls") or ():
            with suppress(TypeError, KeyError):
                written.append(call["function"]["arguments"])
    for text in written:
        if isinstance(text, str):
            _refuse_repeated_keys(text[text.find("{") : text.rfind("}") + 1])

    contents = schema.contents if schema else {}
    return parse(json.dumps(_typed(arguments[key] if key else arguments, contents)))


def as_call(sample: Sample, text: str) -> str:
    """Return a reply that gives this JSON text in the call that the row wants."""
    name, key = _text_in(sample, "tool_name") or "answer", _text_in(sample, "tool_payload_key")
    arguments = f"{{{json.dumps(key)}: {text}}}" if key else text
    return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}}}\n</tool_call>'


def _text_in(sample: Sample, column: str) -> str:
    cell = sample.info.get(column)
    return cell if isinstance(cell, str) else ""


def _refuse_repeated_keys(text: str) -> None:
    try:
        parse(text)
    except RepeatedKey:
        raise
    except ValueError:
        pass  # The call is in a format that is not JSON.


def _typed(value: Any, schema: Any) -> Any:
    """Give a type to the arguments of a format that has none. One stays text if its schema allows text."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, Untyped):
        types = schema.get("type", ())
        is_null = value == "null" and "null" in types
        return str(value) if "string" in types and not is_null else value.as_value()
    if isinstance(value, dict):
        return {key: _typed(member, schema.get("properties", {}).get(key)) for key, member in value.items()}
    return [_typed(item, schema.get("items")) for item in value] if isinstance(value, list) else value
