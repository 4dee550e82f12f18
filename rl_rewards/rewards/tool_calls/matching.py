"""Compares one call with an expected call, and pairs a reply's calls with the expected ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rl_rewards.chat.calls import ToolCall, Untyped
from rl_rewards.errors import excerpt
from rl_rewards.rewards.tool_calls.rows import Allowed, ExpectedCall

Schema = Mapping[str, Any]

_BFCL_TYPES: dict[str, type] = {
    "string": str,
    "any": str,
    "integer": int,
    "float": float,
    "number": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
    "object": dict,
}
# BFCL ignores spaces and this punctuation in a string, and takes ' for ".
_BFCL_SPELLING = str.maketrans("'", '"', " ,./-_*^")


class ActualCall(NamedTuple):
    """One of the policy's calls. In a format without types, an argument "5" has two readings: 5 and "5"."""

    name: str
    readings: dict[str, list[Any]]

    @classmethod
    def of(cls, call: ToolCall) -> "ActualCall":
        readings = {}
        for key, value in call.arguments.items():
            typed, as_text = _read_untyped(value, Untyped.as_value), _read_untyped(value, str)
            readings[key] = [as_text] if isinstance(typed, str) or typed == as_text else [typed, as_text]
        return cls(call.name, readings)


def _read_untyped(value: Any, read: Callable[[Untyped], Any]) -> Any:
    """Return a value in which each text that has no type has been read in one way."""
    if isinstance(value, Untyped):
        return read(value)
    if isinstance(value, dict):
        return {key: _read_untyped(member, read) for key, member in value.items()}
    return [_read_untyped(member, read) for member in value] if isinstance(value, list) else value


def difference(call: ActualCall, expected: ExpectedCall, match: str, schema: Schema) -> str | None:
    """Describe the first difference in the arguments, or return None. `match` is the reward's setting."""
    if match == "names":
        return None
    properties = {}
    if match == "bfcl":
        for key in schema["required"]:
            if key not in call.readings:
                return f"lacks '{key}'"
        properties = schema["properties"]

    def accepts(key: str, value: Any) -> bool:
        allowed = expected.arguments[key]
        if match == "exact":
            return _is_allowed(value, allowed)
        if properties and key not in properties:
            return False
        return _bfcl_accepts(value, allowed.values, properties.get(key))

    for key, allowed in expected.arguments.items():
        if key not in call.readings and not allowed.optional:
            return f"lacks '{key}'"
    for key, readings in call.readings.items():
        if key not in expected.arguments:
            return f"has the unwanted argument {excerpt(key, 60)}"
        if not any(accepts(key, value) for value in readings):
            return f"has a wrong value for '{key}'"
    return None


def example_value(expected: Any, required: Any = ()) -> Any:
    """Return a plain value that matches an expected one. It has an optional key only if that is required."""
    if isinstance(expected, list):
        return [example_value(item) for item in expected]
    if not isinstance(expected, dict):
        return expected
    example = {}
    for key, allowed in expected.items():
        if key in required or not allowed.optional:
            values = _real_values(allowed)
            example[key] = example_value(values[0]) if values else None
    return example


# Exact matching


def _is_allowed(value: Any, allowed: Allowed) -> bool:
    return any(_same_json(value, wanted) for wanted in _real_values(allowed))


def _real_values(allowed: Allowed) -> list[Any]:
    """Return the allowed values without the "" that marks an optional argument, unless it is the only one."""
    if not allowed.optional:
        return allowed.values
    return [value for value in allowed.values if value != ""] or allowed.values


def _same_json(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return _has_right_keys(value, wanted) and all(_is_allowed(value[key], wanted[key]) for key in value)
    if isinstance(wanted, list):
        has_right_length = isinstance(value, list | tuple) and len(value) == len(wanted)
        return has_right_length and all(map(_same_json, value, wanted))
    # Python takes True for 1, but JSON does not.
    return isinstance(value, bool) == isinstance(wanted, bool) and bool(value == wanted)


def _has_right_keys(value: Any, wanted: dict[str, Allowed]) -> bool:
    return (
        isinstance(value, Mapping)
        and value.keys() <= wanted.keys()
        and all(key in value or allowed.optional for key, allowed in wanted.items())
    )


# BFCL's rules for Python. Unlike BFCL's checker, the reward finds the best pairing of calls, penalises a
# malformed call where none is wanted, and never takes the name a_b for a.b.


def _bfcl_accepts(value: Any, allowed: list[Any], schema: Any) -> bool:
    """Check one argument's type and value as BFCL's checker does."""
    allowed_type = _type_of_first(allowed)
    wanted_type = _declared_type(schema) or allowed_type or type(value)
    actual_type = type(value)
    if wanted_type is float and actual_type is int:
        actual_type = float

    if actual_type is list and wanted_type is list:
        item_type = _declared_type(schema.get("items")) if isinstance(schema, Mapping) else None
        if item_type and not any(_item_types_fit(value, wanted, item_type) for wanted in allowed):
            return False
    if actual_type is wanted_type and allowed_type in (wanted_type, None):
        if actual_type is list:  # An optional list may be empty.
            allowed = [[] if wanted == "" else wanted for wanted in allowed]
        return any(_bfcl_same(value, wanted) for wanted in allowed)
    # An allowed value of another type than its schema's is the name of a variable, and must match exactly.
    return actual_type in (wanted_type, allowed_type) and any(_same_json(value, wanted) for wanted in allowed)


def _item_types_fit(items: list[Any], wanted: Any, item_type: type) -> bool:
    if not isinstance(wanted, list):
        return True
    return {type(item) for item in items} <= {item_type, _type_of_first(wanted)}


def _bfcl_same(value: Any, wanted: Any) -> bool:
    """Compare values, forgiving the spelling of a string that is in at most one list and then one object."""
    if isinstance(wanted, list):
        has_right_length = isinstance(value, list) and len(value) == len(wanted)
        return has_right_length and all(map(_bfcl_same_item, value, wanted))
    return _bfcl_same_item(value, wanted)


def _bfcl_same_item(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        return _bfcl_same_leaf(value, wanted)
    if not _has_right_keys(value, wanted):
        return False
    return all(any(_bfcl_same_leaf(value[key], leaf) for leaf in wanted[key].values) for key in value)


def _bfcl_same_leaf(value: Any, wanted: Any) -> bool:
    if isinstance(value, str) and isinstance(wanted, str):
        return value.translate(_BFCL_SPELLING).lower() == wanted.translate(_BFCL_SPELLING).lower()
    return bool(value == wanted) or _same_json(value, wanted)  # At this depth, BFCL takes 1 for true.


def _declared_type(schema: Any) -> type | None:
    return _BFCL_TYPES.get(str(schema.get("type"))) if isinstance(schema, Mapping) else None


def _type_of_first(values: list[Any]) -> type | None:
    """Return the type of the first value other than "", which only marks an argument as optional."""
    return next((type(value) for value in values if value != ""), None)


# Pairing. Calls are given by their indices: `matches[i]` lists the actual calls that match expected call i,
# and the result maps each paired actual call to its expected call.


def pair_in_any_order(matches: Sequence[Sequence[int]]) -> dict[int, int]:
    """Return a maximum bipartite matching, found by augmenting paths."""
    pairs: dict[int, int] = {}

    def augment(expected: int, tried: set[int]) -> bool:
        free_calls_first = sorted(matches[expected], key=lambda call: call in pairs)
        for call in free_calls_first:
            if call not in tried:
                tried.add(call)
                if call not in pairs or augment(pairs[call], tried):
                    pairs[call] = expected
                    return True
        return False

    for expected in range(len(matches)):
        augment(expected, set())
    return pairs


def pair_in_order(matches: Sequence[Sequence[int]]) -> dict[int, int]:
    """Return a largest pairing in which both sides keep their order: a longest common subsequence."""
    best: list[dict[int, int]] = [{}]  # `best[n]` is the pairing of n calls whose last call is earliest.
    for expected, calls in enumerate(matches):
        for size in reversed(range(len(best))):
            last_call = next(reversed(best[size]), -1)
            call = next((call for call in calls if call > last_call), None)
            if call is None:
                continue
            if size + 1 == len(best):
                best.append(best[size] | {call: expected})
            elif call < next(reversed(best[size + 1])):
                best[size + 1] = best[size] | {call: expected}
    return best[-1]
