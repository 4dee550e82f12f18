"""Reads a row's constraints in the forms in which data sets store them, and validates their arguments."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter, ValidationError

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.instructions.checks import Violation
from rl_rewards.rewards.stored import unpacked, without_padding

Table = Mapping[str, Callable[..., Any]]  # each constraint's function, by its name

_ID_KEYS = ("instruction_id_list", "instruction_id", "func_name")
_NESTED = "verifier_metadata"  # Nemotron's
CONSTRAINT_COLUMNS = (*_ID_KEYS, _NESTED)
COLUMNS = (*CONSTRAINT_COLUMNS, "kwargs")


class Constraint(NamedTuple):
    """A constraint's function, with the arguments that one row gives it."""

    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]

    def check(self, text: str) -> Violation:
        result = self.function(text, **self.arguments)
        if result is None or isinstance(result, str):
            return result or None
        return None if result else "not met"  # A user's function may return True or False.


def constraints_of(sample: Sample, table: Table) -> list[Constraint]:
    """Return the constraints in the reference, or else those in a data set's own columns."""
    reference = unpacked(sample.reference)
    entries = _read_entries(reference)
    if entries is None:
        entries = _read_entries(sample.info)
    if entries is not None:
        return [_bind(name, arguments, table) for name, arguments in entries]
    if reference in (None, []):
        return []
    raise UsageError(
        f"Instructions cannot read the reference {excerpt(sample.reference, 120)}. "
        "It needs 'instruction_id_list' and 'kwargs', there or as columns, or a 'func_name'."
    )


def _read_entries(stored: Any) -> list[tuple[Any, Any]] | None:
    """Return each constraint's name and stored arguments, or None if the value is in no known form."""
    if isinstance(stored, list | tuple):  # open-instruct wraps its object in a list.
        nested = [_read_entries(unpacked(item)) for item in stored]
        entries = []
        for item_entries in nested:
            if item_entries is None:
                return None
            entries += item_entries
        return entries if stored else None
    if not isinstance(stored, Mapping):
        return None

    id_key = next((key for key in _ID_KEYS if unpacked(stored.get(key)) is not None), None)
    if id_key is None:
        inner = _read_entries(unpacked(stored.get(_NESTED)))
        if inner is None and any(key in stored for key in _ID_KEYS):
            return []  # The column exists, and this row's cell is empty.
        return inner
    if id_key == "func_name":  # RLVR-IFeval stores the arguments beside the name.
        arguments = {key: value for key, value in stored.items() if key != id_key}
        return [(stored[id_key], arguments)]

    names = unpacked(stored[id_key])
    kwargs = unpacked(stored.get("kwargs"))
    if not isinstance(names, list | tuple):
        return [(names, kwargs)]
    if kwargs is None:
        kwargs = [None] * len(names)
    if not isinstance(kwargs, list | tuple) or len(kwargs) != len(names):
        raise UsageError(
            f"Instructions: 'kwargs' needs an entry for each of {excerpt(names)}, not {excerpt(kwargs, 120)}"
        )
    return list(zip(names, kwargs, strict=True))


def _bind(name: Any, stored: Any, table: Table) -> Constraint:
    """Look a constraint up, and validate the row's arguments against the signature of its function."""
    if not isinstance(name, str) or name not in table:
        nearest = difflib.get_close_matches(str(name), table, n=1, cutoff=0.8)
        suggestion = f"Did you mean '{nearest[0]}'? " if nearest else ""
        raise UsageError(
            f"Instructions has no constraint {excerpt(name, 80)}. {suggestion}"
            "Add your own with 'constraints'. IFBench's are left out, because they are a held-out test."
        )
    given = unpacked(stored) or {}
    if not isinstance(given, Mapping):
        raise UsageError(
            f"Instructions: the arguments of '{name}' must be an object, not {excerpt(given, 80)}"
        )
    given = without_padding(given)
    parameters = _parameters(table[name])
    for key in given.keys() - parameters.keys():
        if given[key] not in ("", []):  # An empty value is padding too.
            takes = ", ".join(parameters) or "none"
            raise UsageError(f"Instructions: '{name}' has no argument '{key}'. It takes: {takes}.")

    arguments = {}
    for key, (adapter, is_required) in parameters.items():
        if key in given:
            try:
                arguments[key] = adapter.validate_python(given[key])
            except ValidationError as error:
                problem = error.errors()[0]["msg"]
                raise UsageError(
                    f"Instructions: bad '{key}' of '{name}', {excerpt(given[key], 80)}: {problem}"
                ) from None
        elif is_required:
            raise UsageError(f"Instructions: '{name}' lacks its argument '{key}'. Mend or drop the row.")
    return Constraint(name, table[name], arguments)


@lru_cache(maxsize=1024)
def _parameters(function: Callable[..., Any]) -> dict[str, tuple[TypeAdapter[Any], bool]]:
    """Return a validator for each parameter after the text, and whether a row must give that parameter."""
    hints = get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
    _text, *others = inspect.signature(function).parameters.values()
    parameters = {}
    for parameter in others:
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            adapter = TypeAdapter(hints.get(parameter.name, Any))
            parameters[parameter.name] = (adapter, parameter.default is parameter.empty)
    return parameters
