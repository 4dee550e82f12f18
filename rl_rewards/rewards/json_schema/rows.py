"""Reads a row's schema and reference, in the forms in which data sets store them."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from rl_rewards.core.columns import values_of
from rl_rewards.core.sample import Sample
from rl_rewards.errors import excerpt
from rl_rewards.plain import plain
from rl_rewards.rewards.enclosed import unwrap
from rl_rewards.rewards.json_schema.schema import Schema, schema_from
from rl_rewards.rewards.json_schema.values import parse, without_nulls
from rl_rewards.rewards.row_error import RowError
from rl_rewards.rewards.stored import is_padding, unpacked

SCHEMA_COLUMNS = ("schema", "schema_str")
# The others are NeMo Gym's. With the `response_mode` "tool_call", the JSON is a call's arguments.
COLUMNS = (*SCHEMA_COLUMNS, "schema_type", "response_mode", "tool_name", "tool_payload_key")

_MAPS_OF_NAMES = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


class Reference(NamedTuple):
    value: Any
    may_be_padded: bool  # A table of objects puts nulls under the keys that only other rows have.


def parse_enclosed(text: str, is_cut_off: bool = False) -> Any:
    """Parse a text that is JSON, or else its last answer tag or fenced block. Raise `ValueError` if not."""
    # The whole text comes first, because one of its strings may hold a tag or a fence.
    if not is_cut_off:
        with suppress(json.JSONDecodeError):
            return parse(text)
    answer = unwrap(text, ("json",), is_cut_off=is_cut_off)
    if not answer:
        raise ValueError("it was cut off" if is_cut_off else "it is empty")
    return parse(answer)


def schema_text(stored: Any, may_be_padded: bool) -> str:
    """Return a stored schema as JSON text."""
    stored = _unprinted(stored)
    if isinstance(stored, str):
        return stored
    return json.dumps(_without_padding(plain(stored)) if may_be_padded else plain(stored))


def row_schema(sample: Sample) -> Schema | None:
    for cell in values_of(sample.info, SCHEMA_COLUMNS):
        if not _is_empty(cell):
            try:
                return schema_from(schema_text(cell, may_be_padded=True))
            except ValueError as error:
                raise RowError.of(
                    sample, f"Json cannot use the schema {excerpt(cell, 100)}: {error}."
                ) from None
    return None


def check_asks_for_json(sample: Sample) -> None:
    kind = sample.info.get("schema_type")
    if not _is_empty(kind) and str(kind).strip().lower() != "json":
        raise RowError.of(
            sample,
            f"schema_type asks for {excerpt(kind, 40)}, but Json reads only JSON. Drop such rows, or skip "
            'them with Route("schema_type", {"json": Json()}, default="skip").',
        )


def row_reference(sample: Sample, schema: Schema | None) -> Reference | None:
    """Return the row's reference. One that does not fit the schema is an error, as no reply could pass."""
    stored = _unprinted(sample.reference)
    if _is_empty(stored):
        return None
    try:
        value = parse_enclosed(stored if isinstance(stored, str) else json.dumps(plain(stored)))
    except ValueError as error:
        raise RowError.of(sample, f"the reference {excerpt(stored, 100)} is not JSON: {error}.") from None
    may_be_padded = not isinstance(stored, str) and without_nulls(value) != value
    violation = schema.violation(value) if schema and not may_be_padded else None
    if violation:
        raise RowError.of(sample, f"the reference {excerpt(stored, 100)} {violation}.")
    return Reference(value, may_be_padded)


def _unprinted(cell: Any) -> Any:
    """Decode an object as Python prints it, which is how pandas writes one into a table."""
    return unpacked(cell) if isinstance(cell, str) and cell.startswith(("{'", "['", "[{'")) else cell


def _is_empty(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else is_padding(cell)


def _without_padding(schema: Any) -> Any:
    """Drop the nulls that Arrow puts under the keywords and the properties that only other rows have."""
    if isinstance(schema, list):
        return list(map(_without_padding, schema))
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, setting in schema.items():
        if setting is None:
            continue
        if keyword in _MAPS_OF_NAMES and isinstance(setting, dict):
            kept[keyword] = {
                name: _without_padding(each) for name, each in setting.items() if each is not None
            }
        else:
            kept[keyword] = setting if keyword in ("const", "enum") else _without_padding(setting)
    # Null is a real setting only for `const`, and then the schema has no need to say anything else.
    if "const" in schema and kept.keys() <= {"title", "description"}:
        kept["const"] = None
    return kept
