"""Is a call the expected one? Each way to match returns the first difference, or None."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rl_rewards.chat.call_syntax import ToolCall, Untyped
from rl_rewards.errors import excerpt
from rl_rewards.rewards.stored import without_padding
from rl_rewards.rewards.tool_calls.rows import Allowed, Expected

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
_BFCL_SPELLING = str.maketrans("'", '"', " ,./-_*^")


class Made(NamedTuple):
    """One of the policy's calls, with each value that an argument may stand for."""

    name: str
    readings: dict[str, list[Any]]

    @classmethod
    def of(cls, call: ToolCall) -> "Made":
        return cls(call.name, {key: _readings(value) for key, value in call.arguments.items()})


def names(call: Made, expected: Expected, schema: Schema) -> str | None:
    return None


def exact(call: Made, expected: Expected, schema: Schema) -> str | None:
    return _difference(call, expected, lambda key, value: _is_allowed(value, expected.arguments[key]))


def bfcl(call: Made, expected: Expected, schema: Schema) -> str | None:
    for key in schema.get("required", ()) if isinstance(schema.get("properties"), Mapping) else ():
        if key not in call.readings:
            return f"lacks '{key}'"
    properties = without_padding(schema.get("properties") or {})

    def accepts(key: str, value: Any) -> bool:
        is_offered = key in properties or not properties
        return is_offered and _bfcl_accepts(value, expected.arguments[key].values, properties.get(key) or {})

    return _difference(call, expected, accepts)


MATCHES = {"exact": exact, "names": names, "bfcl": bfcl}


def example(value: Any, needed: Any = ()) -> Any:
    """A plain value that an expected one allows. Of the optional keys, it has only those `needed`."""
    if isinstance(value, dict):
        kept = ((key, allowed) for key, allowed in value.items() if key in needed or not allowed.optional)
        return {key: example(next(iter(_spelt_out(allowed)), None)) for key, allowed in kept}
    return list(map(example, value)) if isinstance(value, list) else value


def _readings(value: Any) -> list[Any]:
    if not isinstance(value, Untyped):
        return [value]
    typed = value.as_value()
    return [str(value)] if isinstance(typed, str) else [typed, str(value)]


def _difference(call: Made, expected: Expected, accepts: Callable[[str, Any], bool]) -> str | None:
    for key, allowed in expected.arguments.items():
        if key not in call.readings and not allowed.optional:
            return f"lacks '{key}'"
    for key, readings in call.readings.items():
        if key not in expected.arguments:
            return f"has the unwanted argument {excerpt(key, 60)}"
        if not any(accepts(key, value) for value in readings):
            return f"has a wrong value for '{key}'"
    return None


def _spelt_out(allowed: Allowed) -> list[Any]:
    """Without the "" by which BFCL marks an argument as optional."""
    return [value for value in allowed.values if value != "" or not allowed.optional] or allowed.values


def _is_allowed(value: Any, allowed: Allowed) -> bool:
    return any(_same_json(value, wanted) for wanted in _spelt_out(allowed))


def _same_json(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return _has_keys(value, wanted) and all(_is_allowed(value[key], wanted[key]) for key in value)
    if isinstance(wanted, list):
        is_as_long = isinstance(value, list | tuple) and len(value) == len(wanted)
        return is_as_long and all(map(_same_json, value, wanted))
    return isinstance(value, bool) == isinstance(wanted, bool) and bool(value == wanted)


def _has_keys(value: Any, wanted: dict[str, Allowed]) -> bool:
    return (
        isinstance(value, Mapping)
        and value.keys() <= wanted.keys()
        and all(key in value or allowed.optional for key, allowed in wanted.items())
    )


def _bfcl_accepts(value: Any, allowed: list[Any], schema: Schema) -> bool:
    answers_type = _type_among(allowed)
    kind = _declared_type(schema) or answers_type or type(value)
    found = float if kind is float and type(value) is int else type(value)
    if found is kind is list and not _items_fit(value, allowed, _declared_type(schema.get("items"))):
        return False
    if found is kind and answers_type in (kind, None):
        return any(_bfcl_same(value, [] if found is list and each == "" else each) for each in allowed)
    # An answer of another type than its schema's is the name of a variable, and is taken as it stands.
    return found in (kind, answers_type) and any(_same_json(value, each) for each in allowed)


def _items_fit(items: list[Any], allowed: list[Any], kind: type | None) -> bool:
    return kind is None or any(
        not isinstance(each, list) or set(map(type, items)) <= {kind, _type_among(each)} for each in allowed
    )


def _bfcl_same(value: Any, wanted: Any) -> bool:
    """Spelling is forgiven in a string, in a list's items, and in the values of an object that is either."""
    if isinstance(wanted, list):
        is_as_long = len(value) == len(wanted)
        return is_as_long and all(map(_bfcl_same_item, value, wanted))
    return _bfcl_same_item(value, wanted)


def _bfcl_same_item(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        return _bfcl_same_text(value, wanted)
    return _has_keys(value, wanted) and all(
        any(_bfcl_same_text(value[key], each) for each in wanted[key].values) for key in value
    )


def _bfcl_same_text(value: Any, wanted: Any) -> bool:
    if isinstance(value, str) and isinstance(wanted, str):
        return value.translate(_BFCL_SPELLING).lower() == wanted.translate(_BFCL_SPELLING).lower()
    return bool(value == wanted) or _same_json(value, wanted)  # this deep, BFCL takes 1 for true


def _declared_type(schema: Any) -> type | None:
    return _BFCL_TYPES.get(str(schema.get("type"))) if isinstance(schema, Mapping) else None


def _type_among(allowed: list[Any]) -> type | None:
    return next((type(each) for each in allowed if each != ""), None)
