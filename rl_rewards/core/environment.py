"""A rollout's environment, and what stands in for it where the live object cannot go."""

import json
import pickle
from collections.abc import Mapping
from typing import Any

from rl_rewards.errors import UsageError, describe, excerpt

DECLARATION = "state_attributes"


class RecordedEnvironment:
    """Has the attributes that an environment's `state_attributes` named, as they were at a rollout's end."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, **{DECLARATION: tuple(state)})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the environment's '{name}' is not here. Only the attributes that its class lists in "
            f"{DECLARATION} reach a log, a server, or a process to which it cannot be pickled."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordedEnvironment, (state_of(self),)

    def __repr__(self) -> str:
        return f"RecordedEnvironment({state_of(self)!r})"


def state_of(environment: Any) -> dict[str, Any]:
    """Return the attributes that the environment declares. Others may hold secrets, so none is taken."""
    kind = type(environment).__name__
    names = getattr(environment, DECLARATION, ())
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{kind}.{DECLARATION} is a list of names, not {excerpt(names, 80)}")
    state = {}
    for name in names:
        try:
            # A set or an object would come back from the log as something else, and score differently.
            state[name] = json.loads(json.dumps(getattr(environment, name)))
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise UsageError(
                f"{kind} lists '{name}' in {DECLARATION}, but it cannot be stored as JSON: {describe(error)}"
            ) from None
    return state


def read_environment(state: Any) -> RecordedEnvironment | None:
    """Return the stand-in for a state from a log or a request."""
    if state is None:
        return None
    if not isinstance(state, dict):
        raise UsageError(f"'environment' is an object of attributes, not {excerpt(state, 80)}")
    return RecordedEnvironment(state)


class InTransit:
    """Unpickles as a copy of the environment or, if that cannot be pickled, as its recorded state."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # Unlike pickle, it can send a class that a script or a notebook defines.

        try:
            return pickle.loads, (cloudpickle.dumps(self._environment),)
        except Exception:  # It may hold a socket, a lock or a subprocess.
            return RecordedEnvironment, (state_of(self._environment),)
