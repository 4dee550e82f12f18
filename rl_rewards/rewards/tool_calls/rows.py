"""Reads the expected calls and the offered tools from a row, in the forms in which data sets store them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rl_rewards.chat.call_formats import parse_python_calls
from rl_rewards.chat.calls import MALFORMED, ToolCall, from_object
from rl_rewards.chat.clues import TOOL_COLUMNS
from rl_rewards.chat.rollout import Rollout
from rl_rewards.core.columns import values_of
from rl_rewards.core.sample import Sample
from rl_rewards.errors import excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.row_error import RowError
from rl_rewards.rewards.stored import unpacked, without_padding

MAX_CALLS = 256

CALL_COLUMNS = ("answers", "expected_answers", "expected_action", "reward_model.ground_truth")
# "args" is Gemini's and LangChain's, and "Action" with its input is ReAct's.
_NAME_KEYS = ("name", "Action", "action")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args", "Action_Input", "Action Input", "action_input")
COLUMNS = (*CALL_COLUMNS, *TOOL_COLUMNS)


class Allowed(NamedTuple):
    """The values that an argument may have. A value that is an object has an `Allowed` under each key."""

    values: list[Any]
    optional: bool = False


class ExpectedCall(NamedTuple):
    name: str
    arguments: dict[str, Allowed]


def expected_calls(sample: Sample) -> list[ExpectedCall] | None:
    """Return the calls in the reference, or else in a data set's own column. Return None if all are empty."""
    cells = (sample.reference, *values_of(sample.info, CALL_COLUMNS))
    filled = [cell for cell in cells if unpacked(cell) is not None]
    if not filled:
        return None
    for cell in filled:
        with suppress(*MALFORMED):
            calls = _read_calls(cell, sample, may_be_padded=True)
            if len(calls) <= MAX_CALLS:
                return calls
    raise RowError.of(
        sample,
        f"ToolCalls cannot read the expected calls {excerpt(filled[0], 160)}. Give a list of at most "
        f"{MAX_CALLS}, each with a 'name' and 'arguments', or [] where no call is wanted. "
        "Arguments with no names need the tools' schemas, as JSON text in a 'tools' column.",
    )


def tool_schemas(sample: Sample) -> dict[str, Mapping[str, Any]]:
    """Return the `parameters` of each tool that the row offers, by the tool's name."""
    tools = None
    for cell in values_of(sample.info, TOOL_COLUMNS):
        tools = unpacked(cell)
        if tools:
            break
    schemas: dict[str, Mapping[str, Any]] = {}
    for tool in map(unpacked, tools if isinstance(tools, list) else [tools]):
        if not isinstance(tool, Mapping):
            continue
        if isinstance(tool.get("function"), Mapping):  # OpenAI's wrapper
            tool = tool["function"]
        if isinstance(tool.get("name"), str):
            parameters = unpacked(tool.get("parameters"))
            schemas[tool["name"]] = without_padding(parameters) if isinstance(parameters, Mapping) else {}
    return schemas


def checked_schema(sample: Sample, tool: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `properties` and `required` of a tool's schema, or raise if they cannot be used."""
    properties, required = unpacked(schema.get("properties")), unpacked(schema.get("required"))
    if _lists_parameters(schema):
        return {"properties": {}, "required": []}
    if not isinstance(properties or {}, Mapping):
        fault = f"'properties' must be an object, not {excerpt(properties, 60)}"
    elif not isinstance(required or [], list | tuple) or not all(isinstance(n, str) for n in required or []):
        fault = f"'required' must be a list of names, not {excerpt(required, 60)}"
    else:
        by_name = {key: unpacked(value) for key, value in without_padding(properties or {}).items()}
        return {"properties": by_name, "required": list(required or []) if properties is not None else []}
    raise RowError.of(sample, f"in the schema of the tool {excerpt(tool, 60)}, {fault}.")


def _lists_parameters(schema: Mapping[str, Any]) -> bool:
    """Tell whether these are xLAM's parameters, with no schema around them. One may be named "required"."""
    return "properties" not in schema and all(isinstance(value, Mapping) for value in schema.values())


def _read_calls(stored: Any, sample: Sample, may_be_padded: bool) -> list[ExpectedCall]:
    """Return the calls in a cell, or raise one of `MALFORMED`.

    With `may_be_padded`, a null argument is optional, because a table of objects puts nulls under the keys
    that only other rows have. Nothing pads a value that is stored as text.
    """
    if isinstance(stored, str):
        may_be_padded = False
    stored = unpacked(stored)
    if isinstance(stored, str):
        return _expect_exactly(_calls_in_text(stored, sample), may_be_padded=False)
    if isinstance(stored, list | tuple):
        return [call for entry in stored for call in _read_calls(entry, sample, may_be_padded)]
    if not isinstance(stored, Mapping):
        raise TypeError
    entry = without_padding(stored)

    # NeMo Gym's batch: {"calls": [...]}
    if isinstance(entry.get("calls"), list):
        return _read_calls(entry["calls"], sample, may_be_padded)

    # A chat message
    if isinstance(entry.get("role"), str) or entry.get("type") == "message" or "tool_calls" in entry:
        if entry.get("role", "assistant") != "assistant":
            return []
        listed = entry.get("tool_calls")
        if isinstance(listed, list | str) and listed:
            calls = _read_calls(listed, sample, may_be_padded)
            if calls:
                return calls
        rollout = Rollout("", [{**entry, "role": "assistant"}], "")
        if rollout.malformed_calls:
            raise ValueError
        return _expect_exactly(rollout.tool_calls, may_be_padded)

    # One call, with or without OpenAI's wrapper: {"name": "f", "arguments": {"x": 1}}
    call = entry["function"] if isinstance(entry.get("function"), Mapping) else entry
    name = next((call[key] for key in _NAME_KEYS if isinstance(call.get(key), str)), None)
    if name is not None:
        arguments = _arguments_of(without_padding(call))
        parsed = from_object({"name": name, "arguments": arguments})
        return _expect_exactly([parsed], may_be_padded and not isinstance(arguments, str))

    # BFCL lists the allowed values of each argument: {"f": {"x": [1, 2]}}
    ((name, arguments),) = entry.items()
    if not isinstance(arguments, Mapping):
        raise TypeError
    if not all(isinstance(values, list) for values in without_padding(arguments).values()):
        raise TypeError
    return [ExpectedCall(name, _allow_listed(arguments, depth=0))]


def _calls_in_text(text: str, sample: Sample) -> list[ToolCall]:
    """Read a reply in any format that the policy may use, including ToolRL's, or calls written in Python."""
    rollout = Rollout("", text, "").with_tools()
    if rollout.malformed_calls:
        raise ValueError
    if rollout.tool_calls or "<response>" in text:  # ToolRL writes <response> where no call is wanted.
        return rollout.tool_calls
    calls = parse_python_calls(text.strip(), _parameter_names(sample))[0]
    if not calls:
        raise ValueError
    return calls


def _parameter_names(sample: Sample) -> dict[str, list[str]]:
    """Return each tool's parameters in order. Arrow's padding mixes all tools' names, in any order."""
    names = {}
    for tool, schema in tool_schemas(sample).items():
        # xLAM lists the parameters with no schema around them.
        properties = (
            schema if "type" not in schema and "properties" not in schema else schema.get("properties")
        )
        if isinstance(properties, Mapping) and None not in properties.values():
            names[tool] = list(properties)
    return names


def _arguments_of(call: Mapping[str, Any]) -> Any:
    for key in _ARGUMENT_KEYS:
        if key in call:
            return call[key]
    # An object under an unknown key may be the arguments, so the call cannot be taken to have none.
    if any(isinstance(unpacked(value), Mapping) for value in call.values()):
        raise TypeError
    return {}


def _expect_exactly(calls: list[ToolCall], may_be_padded: bool) -> list[ExpectedCall]:
    return [ExpectedCall(call.name, _allow_only(call.arguments, may_be_padded)) for call in calls]


def _allow_only(value: Any, may_be_padded: bool) -> Any:
    """Convert a plain value to the form with `Allowed`, in which each key allows just its one value."""
    value = from_array(value)
    if isinstance(value, Mapping):
        return {
            key: Allowed([_allow_only(item, may_be_padded)], optional=may_be_padded and item is None)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_allow_only(item, may_be_padded) for item in value]
    return value


def _allow_listed(value: Any, depth: int) -> Any:
    """Convert BFCL's lists of allowed values to `Allowed`. An empty string in a list makes its key optional.

    BFCL has such a list for each argument, and for each key of an argument that is an object, but no deeper.
    """
    value = from_array(value)
    if isinstance(value, list):
        return [_allow_listed(item, depth) for item in value]
    if not isinstance(value, Mapping):
        return value
    lists = without_padding(value)
    if depth > 1 or not all(isinstance(values, list) for values in lists.values()):
        return _allow_only(value, may_be_padded=False)
    return {
        key: Allowed([_allow_listed(item, depth + 1) for item in values], optional="" in values)
        for key, values in lists.items()
    }
