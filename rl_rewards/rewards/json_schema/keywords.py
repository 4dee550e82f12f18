"""Bounds the work of `jsonschema`, by counting its steps and replacing the keywords that a reply could stall.

Its own keywords search patterns with `re`, compare all pairs of items, and keep every error of every branch.
Each function here has the signature that `jsonschema` gives a keyword, and yields the errors that it finds.
"""

import threading
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from jsonschema import ValidationError, validators
from referencing.jsonschema import DRAFT202012, lookup_recursive_ref

from rl_rewards.errors import excerpt
from rl_rewards.rewards.json_schema.values import canonical
from rl_rewards.rewards.pattern import Pattern

MAX_STEPS = 500_000  # A step is one keyword on one value.
MAX_CPU_SECONDS = 10.0  # This stops a reply whose steps are few but slow, as on a huge string.
REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")

_STEPS_PER_TIMING = 32

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Errors | None]


class _Work(threading.local):
    """The validation that this thread is doing."""

    steps: int
    deadline: float
    # This has the verdict of each `$ref` on each value. It is None if a target can depend on the path to it.
    verdicts: dict[tuple[int, int], bool] | None


_work = _Work()


def first_error(validator: Any, value: Any, has_dynamic_references: bool) -> ValidationError | None:
    """Validate a value, and raise `TimeoutError` if that takes too much work."""
    _work.steps = 0
    _work.deadline = time.thread_time() + MAX_CPU_SECONDS
    _work.verdicts = None if has_dynamic_references else {}
    return next(validator.iter_errors(value), None)


@cache
def bounded(dialect: Any) -> Any:
    """Return a validator class for the same draft, for use with `first_error`."""
    keywords = {name: _REPLACEMENTS.get(name, keyword) for name, keyword in dialect.VALIDATORS.items()}
    keywords["$ref"] = _remembered(keywords["$ref"])
    return validators.extend(dialect, {name: _counted(keyword) for name, keyword in keywords.items()})


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> Pattern:
    return Pattern(pattern, dotall=False)


def _take_step(is_slow: bool = False) -> None:
    _work.steps += 1
    must_time = is_slow or _work.steps % _STEPS_PER_TIMING == 0
    if _work.steps > MAX_STEPS or (must_time and time.thread_time() > _work.deadline):
        raise TimeoutError


def _counted(keyword: Keyword) -> Keyword:
    def counted(validator: Any, setting: Any, value: Any, schema: Any) -> Errors | None:
        _take_step()
        return keyword(validator, setting, value, schema)

    return counted


def _remembered(follow: Keyword) -> Keyword:
    """Follow each `$ref` once for a value. A recursive `anyOf` would otherwise take exponential time."""

    def remembered(validator: Any, target: Any, value: Any, schema: Any) -> Errors:
        verdicts = {} if _work.verdicts is None else _work.verdicts
        key = (id(schema), id(value))
        if key not in verdicts:
            error = next(follow(validator, target, value, schema) or iter(()), None)
            verdicts[key] = error is None
            if error:
                yield error
        elif not verdicts[key]:
            yield ValidationError(f"the value does not fit {target}")

    return remembered


def _fits(validator: Any, value: Any, schema: Any) -> bool:
    return next(validator.descend(value, schema), None) is None


def _matches(pattern: str, text: str) -> bool:
    _take_step(is_slow=not compiled(pattern).is_linear)
    return compiled(pattern).found_in(text)


def _any_of(validator: Any, branches: list[Any], value: Any, schema: Any) -> Errors:
    if not any(_fits(validator, value, branch) for branch in branches):
        yield ValidationError("the value fits no branch of anyOf")


def _one_of(validator: Any, branches: list[Any], value: Any, schema: Any) -> Errors:
    count = sum(_fits(validator, value, branch) for branch in branches)
    if count != 1:
        yield ValidationError(f"the value fits {count} branches of oneOf")


def _unique_items(validator: Any, is_required: bool, value: Any, schema: Any) -> Errors:
    if is_required and isinstance(value, list) and len(set(map(canonical, value))) < len(value):
        yield ValidationError("the array has an item twice")


def _multiple_of(validator: Any, divisor: float, value: Any, schema: Any) -> Errors:
    # The numbers are taken as they were written. In floats, 19.99 is no multiple of 0.01.
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError(f"{value} is not a multiple of {divisor}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{excerpt(value, 60)} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: dict[str, Any], value: Any, schema: Any) -> Errors:
    if isinstance(value, dict):
        for pattern, subschema in by_pattern.items():
            for key in value:
                if _matches(pattern, key):
                    yield from validator.descend(value[key], subschema, path=key)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    if isinstance(value, dict):
        yield from _check_others(validator, subschema, value, _undeclared(list(value), schema))


def _unevaluated_properties(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    if not isinstance(value, dict):
        return
    keys = list(value)
    for _, applied in _applied_schemas(validator, value, schema):
        if "additionalProperties" in applied or (
            applied is not schema and "unevaluatedProperties" in applied
        ):
            return
        keys = _undeclared(keys, applied)
    yield from _check_others(validator, subschema, value, keys)


def _unevaluated_items(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    if not isinstance(value, list):
        return
    indices = list(range(len(value)))
    for inner, applied in _applied_schemas(validator, value, schema):
        # Before draft 2020-12, a list under `items` did what `prefixItems` does.
        is_tuple = isinstance(applied.get("items"), list)
        covers_all = ("additionalItems" if is_tuple else "items") in applied
        if covers_all or (applied is not schema and "unevaluatedItems" in applied):
            return
        prefix = applied["items"] if is_tuple else applied.get("prefixItems", ())
        indices = [index for index in indices if index >= len(prefix)]
        if "contains" in applied:
            indices = [index for index in indices if not _fits(inner, value[index], applied["contains"])]
    yield from _check_others(validator, subschema, value, indices)


def _undeclared(keys: list[str], schema: Any) -> list[str]:
    names, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    return [key for key in keys if key not in names and not any(_matches(each, key) for each in patterns)]


def _check_others(validator: Any, subschema: Any, value: Any, keys: list[Any]) -> Errors:
    for key in keys:
        if subschema is False:
            yield ValidationError("the schema allows nothing here", path=[key])
        else:
            yield from validator.descend(value[key], subschema, path=key)


def _applied_schemas(validator: Any, value: Any, schema: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the schema and each one inside it that holds for this same value, with a validator for each."""
    if not isinstance(schema, dict):
        return
    _take_step(is_slow=True)
    yield validator, schema

    for keyword in REFERENCE_KEYWORDS:
        if keyword in schema and keyword in validator.VALIDATORS:
            # `jsonschema` gives a keyword no public way to follow a reference.
            resolver = validator._resolver
            target = (
                lookup_recursive_ref(resolver)
                if keyword == "$recursiveRef"
                else resolver.lookup(schema[keyword])
            )
            inner = validator.evolve(schema=target.contents, _resolver=target.resolver)
            yield from _applied_schemas(inner, value, target.contents)

    branches = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    holding = [*schema.get("allOf", ()), *(each for each in branches if _fits(validator, value, each))]
    if "if" in schema:
        is_met = _fits(validator, value, schema["if"])
        holding += [schema["if"], schema.get("then")] if is_met else [schema.get("else")]
    if isinstance(value, dict):
        holding += [each for key, each in schema.get("dependentSchemas", {}).items() if key in value]
    for subschema in holding:
        if isinstance(subschema, dict):
            resolver = validator._resolver.in_subresource(DRAFT202012.create_resource(subschema))
            yield from _applied_schemas(
                validator.evolve(schema=subschema, _resolver=resolver), value, subschema
            )


_REPLACEMENTS: dict[str, Keyword] = {
    "anyOf": _any_of,
    "oneOf": _one_of,
    "uniqueItems": _unique_items,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
}
