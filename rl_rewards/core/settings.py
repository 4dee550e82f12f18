"""Settings are declared once, as typed fields, and checked alike from Python and from a config."""

import dataclasses
import functools
import inspect
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, TypeVar, cast, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from typing_extensions import dataclass_transform

from rl_rewards.errors import UsageError, suggest

T = TypeVar("T")

# This marks a setting that names a file to read. A config's own folder is searched for it first.
InputFile = Annotated[Path, "beside the config"]

_AS_REWARD = ". A function becomes one with as_reward; add style='trl' or 'verl' if it was written for those."
_RULES = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
def settings(cls: type[T]) -> type[T]:
    """Make a dataclass whose constructor validates its arguments against their annotations."""
    cls = dataclasses.dataclass(eq=False, repr=False)(cls)
    assign = cls.__init__
    signature = inspect.signature(assign)

    @functools.wraps(assign)
    def validate_and_assign(self: T, /, *args: Any, **kwargs: Any) -> None:
        valid = setting_types(cast(Any, cls))
        for key in kwargs:
            if key not in valid:
                raise TypeError(f"{cls.__name__} has no setting '{key}'. {suggest(key, valid)}")
        _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        assign(self, **{key: _validate(cls, key, value) for key, value in given})

    cls.__init__ = validate_and_assign  # type: ignore[assignment,method-assign]
    return cls


@functools.cache
def setting_types(cls: Any) -> dict[str, Any]:
    """Return each constructor argument of a `@settings` class, with its annotation."""
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


@functools.cache
def _adapter(cls: Any, key: str) -> TypeAdapter[Any]:
    # The type goes in a tuple, because pydantic refuses a config for a bare dataclass such as Reward.
    return TypeAdapter(cast(Any, GenericAlias(tuple, setting_types(cls)[key])), config=_RULES)


def _validate(cls: Any, key: str, value: Any) -> Any:
    try:
        return _adapter(cls, key).validate_python((value,))[0]
    except ValidationError as error:
        # The value is left out, and so is the chained error that shows it, because it may be a secret.
        raise UsageError(f"{cls.__name__}: bad '{key}'{_explain(error, value)}") from None


def _explain(error: ValidationError, value: Any) -> str:
    # Each member of a union complains. The deepest complaints come from the member that was meant.
    place = max((item["loc"] for item in error.errors()), key=len)
    deepest = (item["msg"] for item in error.errors() if len(item["loc"]) == len(place))
    problems = dict.fromkeys(message.removeprefix("Value error, ") for message in deepest)
    is_about_entry = isinstance(value, dict) and len(place) > 1 and place[-1] in value
    entry = f" for '{place[-1]}'" if is_about_entry else ""
    hint = _AS_REWARD if any("of Reward" in problem for problem in problems) else ""
    return f"{entry}: {'; or '.join(problems)}{hint}"
