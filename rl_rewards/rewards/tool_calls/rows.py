"""From a row, as a data set stores it, to the calls that it expects and the tools that it offers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rl_rewards.chat import call_syntax as syntax
from rl_rewards.chat.rollout import Rollout
from rl_rewards.core.columns import values_of
from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.stored import unpacked, without_padding

MAX_CALLS = 256

CALL_COLUMNS = ("answers", "expected_answers", "expected_action", "reward_model.ground_truth")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")  # the last is Gemini's and LangChain's
_TOOL_COLUMNS = ("tools", "function", "functions", "responses_create_params.tools")
COLUMNS = (*CALL_COLUMNS, *_TOOL_COLUMNS)


class Allowed(NamedTuple):
    """What may stand under one key. An object among the values has an `Allowed` under each of its own."""

    values: list[Any]
    optional: bool = False


class Expected(NamedTuple):
    name: str
    arguments: dict[str, Allowed]


def expected_calls(sample: Sample) -> list[Expected] | None:
    """From the reference, and else from the data sets' own columns. None if the row has neither."""
    candidates = (sample.reference, *values_of(sample.info, CALL_COLUMNS))
    if not (given := [stored for stored in candidates if unpacked(stored) is not None]):
        return None
    for stored in given:
        with suppress(*syntax.MALFORMED):
            if len(calls := _read(stored, may_be_padded=True)) <= MAX_CALLS:
                return calls
    raise UsageError(
        f"ToolCalls cannot read the expected calls {excerpt(given[0], 160)}. Give a list of at most "
        f"{MAX_CALLS}, each with a 'name' and 'arguments', or [] where no call is wanted."
    )


def tool_schemas(sample: Sample) -> dict[str, Mapping[str, Any]]:
    """Each tool's `parameters`, by its name."""
    stored: Any = next(filter(None, map(unpacked, values_of(sample.info, _TOOL_COLUMNS))), [])
    schemas: dict[str, Mapping[str, Any]] = {}
    for tool in map(unpacked, stored if isinstance(stored, list) else [stored]):
        if isinstance(tool, Mapping):
            tool = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
            parameters = unpacked(tool.get("parameters"))
            if isinstance(tool.get("name"), str):
                schemas[tool["name"]] = without_padding(parameters) if isinstance(parameters, Mapping) else {}
    return schemas


def _read(stored: Any, may_be_padded: bool) -> list[Expected]:
    """Raises one of `syntax.MALFORMED` for what it cannot read. Nothing pads what is stored as text."""
    may_be_padded = may_be_padded and not isinstance(stored, str)
    stored = unpacked(stored)
    if isinstance(stored, str):
        return _from_calls(_in_text(stored), False)
    if isinstance(stored, list | tuple):
        return [call for entry in stored for call in _read(entry, may_be_padded)]
    if not isinstance(stored, Mapping):
        raise TypeError
    entry = without_padding(stored)
    if isinstance(entry.get("calls"), list):  # NeMo Gym's batch
        return _read(entry["calls"], may_be_padded)
    if isinstance(entry.get("role"), str) or entry.get("type") == "message" or "tool_calls" in entry:
        if entry.get("role", "assistant") != "assistant":
            return []
        if isinstance(entry.get("tool_calls"), list | str) and (
            calls := _read(entry["tool_calls"] or [], may_be_padded)
        ):
            return calls
        return _from_calls(_in_message(entry), may_be_padded)
    call = entry["function"] if isinstance(entry.get("function"), Mapping) else entry
    if isinstance(call.get("name"), str):
        arguments = _arguments_of(without_padding(call))
        named = syntax.from_object({"name": call["name"], "arguments": arguments})
        return _from_calls([named], may_be_padded and not isinstance(arguments, str))
    ((name, arguments),) = entry.items()  # BFCL's
    if not isinstance(arguments, Mapping):
        raise TypeError
    if not all(isinstance(values, list) for values in without_padding(arguments).values()):
        raise TypeError
    return [Expected(name, _choices(arguments, 0))]


def _arguments_of(call: Mapping[str, Any]) -> Any:
    """An object under a key that we do not know may be them, so that is no call without arguments."""
    for key in _ARGUMENT_KEYS:
        if key in call:
            return call[key]
    if any(isinstance(unpacked(value), Mapping) for value in call.values()):
        raise TypeError
    return {}


def _in_text(text: str) -> list[syntax.ToolCall]:
    """A reply in any format that the policy may use, ToolRL's among them, or calls in Python."""
    rollout = Rollout("", text, "")
    if rollout.malformed_calls:
        raise ValueError
    if rollout.tool_calls or "<response>" in text:  # ToolRL's reply with no call
        return rollout.tool_calls
    if not (calls := syntax.python(text.strip())[0]):
        raise ValueError
    return calls


def _in_message(message: Mapping[str, Any]) -> list[syntax.ToolCall]:
    rollout = Rollout("", [{**message, "role": "assistant"}], "")
    if rollout.malformed_calls:
        raise ValueError
    return rollout.tool_calls


def _from_calls(calls: list[syntax.ToolCall], may_be_padded: bool) -> list[Expected]:
    return [Expected(call.name, _literal(call.arguments, may_be_padded)) for call in calls]


def _literal(value: Any, may_be_padded: bool) -> Any:
    """In a table of objects, a null may only mean that another row has that key."""
    value = from_array(value)
    if isinstance(value, Mapping):
        return {
            key: Allowed([_literal(each, may_be_padded)], optional=may_be_padded and each is None)
            for key, each in value.items()
        }
    return [_literal(each, may_be_padded) for each in value] if isinstance(value, list | tuple) else value


def _choices(value: Any, depth: int) -> Any:
    """BFCL lists the values allowed for each argument, and for each key of an object that is one."""
    value = from_array(value)
    if isinstance(value, list):
        return [_choices(each, depth) for each in value]
    if not isinstance(value, Mapping):
        return value
    given = without_padding(value)
    if depth > 1 or not all(isinstance(values, list) for values in given.values()):
        return _literal(value, False)
    return {
        key: Allowed([_choices(each, depth + 1) for each in values], optional="" in values)
        for key, values in given.items()
    }
