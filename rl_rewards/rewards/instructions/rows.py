"""From a row, as a data set stores it, to its constraints with their arguments checked."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter, ValidationError

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.instructions.terms import Miss
from rl_rewards.rewards.stored import unpacked, without_padding

Table = Mapping[str, Callable[..., Any]]

_ID_KEYS = ("instruction_id_list", "instruction_id", "func_name")
_NESTED = "verifier_metadata"  # Nemotron's
CONSTRAINT_COLUMNS = (*_ID_KEYS, _NESTED)
COLUMNS = (*CONSTRAINT_COLUMNS, "kwargs")


class Constraint(NamedTuple):
    name: str
    check: Callable[..., Any]
    arguments: dict[str, Any]

    def miss(self, text: str) -> Miss:
        """A user's function may also return True or False."""
        result = self.check(text, **self.arguments)
        if result is None or isinstance(result, str):
            return result or None
        return None if result else "not met"


def constraints_of(sample: Sample, table: Table) -> list[Constraint]:
    """From the reference, and else from the data sets' own columns."""
    reference = unpacked(sample.reference)
    named = _named(reference)
    if named is None:
        named = _named(sample.info)
    if named is None and reference not in (None, []):
        raise UsageError(
            f"Instructions cannot read the reference {excerpt(sample.reference, 120)}. "
            "It needs 'instruction_id_list' and 'kwargs', there or as columns, or a 'func_name'."
        )
    return [_bind(name, arguments, table) for name, arguments in named or ()]


def _named(stored: Any) -> list[tuple[Any, Any]] | None:
    """Each constraint's name and arguments, or None if this is no form of ours."""
    if isinstance(stored, list | tuple):
        found = [_named(unpacked(entry)) for entry in stored]
        return None if not found or None in found else [pair for pairs in found for pair in pairs or ()]
    if not isinstance(stored, Mapping):
        return None
    key = next((key for key in _ID_KEYS if unpacked(stored.get(key)) is not None), None)
    if key is None:
        nested = _named(unpacked(stored.get(_NESTED)))
        return [] if nested is None and not stored.keys().isdisjoint(_ID_KEYS) else nested
    if key == "func_name":
        return [(stored[key], {name: value for name, value in stored.items() if name != key})]
    names, arguments = unpacked(stored[key]), unpacked(stored.get("kwargs"))
    if not isinstance(names, list | tuple):
        return [(names, arguments)]
    arguments = [None] * len(names) if arguments is None else arguments
    if not isinstance(arguments, list | tuple) or len(arguments) != len(names):
        raise UsageError(
            f"Instructions: 'kwargs' needs an entry for each of {excerpt(names)}, "
            f"not {excerpt(arguments, 120)}"
        )
    return list(zip(names, arguments, strict=True))


def _bind(name: Any, stored: Any, table: Table) -> Constraint:
    if not isinstance(name, str) or name not in table:
        nearest = difflib.get_close_matches(str(name), table, n=1, cutoff=0.8)
        raise UsageError(
            f"Instructions has no constraint {excerpt(name, 80)}. "
            + "".join(f"Did you mean '{near}'? " for near in nearest)
            + "Add your own with 'constraints'. IFBench's are left out, because they are a held-out test."
        )
    given = unpacked(stored) or {}
    if not isinstance(given, Mapping):
        raise UsageError(
            f"Instructions: the arguments of '{name}' must be an object, not {excerpt(given, 80)}"
        )
    given, parameters = without_padding(given), _parameters(table[name])
    for key in given.keys() - parameters.keys():
        if given[key] not in ("", []):
            takes = ", ".join(parameters) or "none"
            raise UsageError(f"Instructions: '{name}' has no argument '{key}'. It takes: {takes}.")
    arguments = {}
    for key, (adapter, is_required) in parameters.items():
        if key in given:
            arguments[key] = _validated(adapter, given[key], f"'{key}' of '{name}'")
        elif is_required:
            raise UsageError(f"Instructions: '{name}' lacks its argument '{key}'. Mend or drop the row.")
    return Constraint(name, table[name], arguments)


def _validated(adapter: TypeAdapter[Any], value: Any, what: str) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise UsageError(
            f"Instructions: bad {what}, {excerpt(value, 80)}: {error.errors()[0]['msg']}"
        ) from None


@lru_cache(maxsize=1024)
def _parameters(check: Callable[..., Any]) -> dict[str, tuple[TypeAdapter[Any], bool]]:
    """Those after the text, each with its type and whether a row must give it."""
    hints = get_type_hints(check, include_extras=True) if inspect.isroutine(check) else {}
    _, *parameters = inspect.signature(check).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return {p.name: (TypeAdapter(hints.get(p.name, Any)), p.default is p.empty) for p in named}
