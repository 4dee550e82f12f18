"""Checks a JSON schema once, so that no reply can later meet a fault in it, and validates values with it."""

from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import regex
from jsonschema import (
    Draft3Validator,
    Draft4Validator,
    Draft7Validator,
    Draft202012Validator,
    SchemaError,
    validators,
)
from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from rl_rewards.errors import excerpt
from rl_rewards.rewards.json_schema.keywords import REFERENCE_KEYWORDS, bounded, compiled, first_error
from rl_rewards.rewards.json_schema.values import MAX_DEPTH, parse

# A schema that names no draft is read as the first of these in which it is valid.
_DIALECTS = (Draft202012Validator, Draft7Validator, Draft4Validator)
_MAX_MESSAGE_CHARACTERS = 200


class Schema:
    """A schema from its JSON text. Making one raises `ValueError` if it is broken."""

    def __init__(self, text: str) -> None:
        self.contents = parse(text, max_depth=2 * MAX_DEPTH)  # One level of a value takes two of a schema.
        try:
            dialect = _dialect_of(self.contents)
            subschemas = _check_references(self.contents, dialect)
        except SchemaError as error:
            raise ValueError(f"at {error.json_path}, {_shorten(error.message)}") from None
        except RecursionError:
            raise ValueError("it is nested too deep") from None

        for subschema in subschemas:
            subschema.pop("$schema", None)  # At this keyword, `jsonschema` goes back to its own classes.
            patterns = [subschema["pattern"]] if "pattern" in subschema else []
            for pattern in (*patterns, *subschema.get("patternProperties", ())):
                try:
                    compiled(pattern)
                except (regex.error, OverflowError, RecursionError) as error:
                    raise ValueError(f"the pattern {excerpt(pattern, 80)} is not valid: {error}") from None
        self._is_dynamic = any("$dynamicRef" in each or "$recursiveRef" in each for each in subschemas)
        self._validator = bounded(dialect)(self.contents, registry=Registry())  # This one fetches nothing.

    def violation(self, value: Any) -> str | None:
        """Say how a value fails the schema, or return None if it fits."""
        try:
            error = first_error(self._validator, value, self._is_dynamic)
        except (TimeoutError, RecursionError):
            return "takes too much work to check against the schema"
        if error is None:
            return None
        return f"does not fit the schema at {excerpt(error.json_path, 100)}: {_shorten(error.message)}"


schema_from = lru_cache(maxsize=1024)(Schema)


def _dialect_of(contents: Any) -> Any:
    if not isinstance(contents, dict | bool):
        raise ValueError(f"a schema is an object, not {excerpt(contents, 60)}")
    names_one = isinstance(contents, dict) and isinstance(contents.get("$schema"), str)
    named = validators.validator_for(contents, default=None) if names_one else None
    if named is Draft3Validator:
        raise ValueError("it is of draft 3, and only draft 4 and later are read")
    errors = []
    for dialect in [named] if named else _DIALECTS:
        try:
            dialect.check_schema(contents, format_checker=None)  # `compiled` knows more patterns than `re`.
        except SchemaError as error:
            errors.append(error)
        else:
            return dialect
    raise errors[0]


def _check_references(contents: Any, dialect: Any) -> list[dict[str, Any]]:
    """Raise if a reference leads nowhere, or round in a circle. Return every subschema that is an object."""
    specification = specification_with(dialect.ID_OF(dialect.META_SCHEMA))
    root = Registry().resolver_with_root(specification.create_resource(contents))
    pending = list(_walk(contents, root, specification))
    found = {id(subschema): subschema for subschema, _ in pending}
    same_value: dict[int, list[int]] = {}  # This maps each subschema to those that check the very same value.
    while pending:
        subschema, resolver = pending.pop()
        applied = _applied_in_place(subschema)
        for keyword in REFERENCE_KEYWORDS:
            if keyword not in subschema or keyword not in dialect.VALIDATORS:
                continue
            try:
                target = resolver.lookup(subschema[keyword])
            except (Unresolvable, ValueError, TypeError, AttributeError):
                raise ValueError(
                    f"the {keyword} {excerpt(subschema[keyword], 100)} is not inside the schema. Nothing is "
                    "fetched, so copy its target under $defs"
                ) from None
            applied.append(target.contents)
            if (
                id(target.contents) not in found
            ):  # It is under an unknown key, such as OpenAPI's `components`.
                dialect.check_schema(target.contents, format_checker=None)
                more = list(_walk(target.contents, target.resolver, specification))
                found.update((id(each), each) for each, _ in more)
                pending += more
        same_value[id(subschema)] = [id(each) for each in applied if isinstance(each, dict)]
    try:
        TopologicalSorter(same_value).prepare()
    except CycleError:
        raise ValueError("a $ref leads back to itself without going into the value") from None
    return list(found.values())


def _walk(schema: Any, resolver: Any, specification: Specification[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield a schema and each object schema inside it, with the resolver for its references."""
    if not isinstance(schema, dict):
        return
    yield schema, resolver
    # `referencing` leaves out all of `dependencies` if the first is a list of names.
    children = [*specification.subresources_of(schema), *_members(schema.get("dependencies"))]
    for child in {id(child): child for child in children if isinstance(child, dict)}.values():
        yield from _walk(child, resolver.in_subresource(specification.create_resource(child)), specification)


def _applied_in_place(schema: dict[str, Any]) -> list[Any]:
    applied = [schema.get(keyword) for keyword in ("not", "if", "then", "else")]
    for keyword in ("allOf", "anyOf", "oneOf", "dependentSchemas", "dependencies"):
        applied += _members(schema.get(keyword))
    return applied


def _members(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(container.values())
    return container if isinstance(container, list) else []


def _shorten(message: str) -> str:
    """Cut the middle of a message, which may quote a whole value."""
    half = _MAX_MESSAGE_CHARACTERS // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"
