"""Finding the rewards that a reward holds."""

from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from types import MappingProxyType, SimpleNamespace
from typing import Any

from rl_rewards.core.base import BaseReward
from rl_rewards.core.traits import Traits

MAX_NESTING = 3  # of containers
_FIRST_ENTRIES = 16  # a container with no reward among these is taken for data, and not searched
_PLAIN = {str, int, float, bool, type(None)}

_UNDECLARED = Traits(needs_reference=None)


def traits_of(reward: BaseReward) -> Traits:
    declares = "traits" in vars(reward) or hasattr(type(reward), "traits")
    return traits if declares and isinstance(traits := reward.traits, Traits) else _UNDECLARED


def is_declared(traits: Traits) -> bool:
    return traits is not _UNDECLARED


def attributes(reward: BaseReward) -> dict[str, Any]:
    """The instance's, and those that its own classes give it."""
    return _class_attributes(type(reward)) | vars(reward)


@lru_cache(maxsize=1024)
def _class_attributes(cls: type) -> dict[str, Any]:
    own = [base for base in reversed(cls.__mro__) if base not in BaseReward.__mro__]
    found = {key: value for base in own for key, value in vars(base).items() if key[:2] != "__"}
    return {key: value for key, value in found.items() if not hasattr(type(value), "__get__")}  # no methods


def children(reward: BaseReward, traits: Traits, lineage: Container[int]) -> dict[str, BaseReward]:
    """The rewards that it holds, each once, by a path such as "parts[0]".

    `lineage` has the ids of the reward and of those above it.
    """
    found: dict[int, tuple[str, BaseReward]] = {}
    for name, value in (("", traits.parts), *attributes(reward).items()):
        held = None if type(value) in _PLAIN else held_in(value)
        # A link to a parent leads to no child, and nor does a list of all instances.
        if held and not any(id(child) in lineage for child in held.values()):
            for way, child in held.items():
                found.setdefault(id(child), (name + way, child))
    return dict(found.values())


def held_in(value: Any, depth: int = MAX_NESTING) -> dict[str, BaseReward]:
    """The rewards in a value and in the containers inside it, by a path such as "[0]"."""
    if BaseReward in type(value).__mro__:  # quicker than asking an abstract class
        return {"": value}

    def among(entries: Iterable[tuple[Any, Any]]) -> dict[str, BaseReward]:
        # Listed first: the reward may be adding to the container on another thread.
        return {
            f"[{key if type(key) in _PLAIN else number}]{way}": child
            for number, (key, entry) in enumerate(list(entries))
            if type(entry) not in _PLAIN
            for way, child in held_in(entry, depth - 1).items()
        }

    first = list(islice(entries_of(value), _FIRST_ENTRIES)) if depth else []
    found = among(first) if first else {}
    return among(entries_of(value)) if found and len(first) == _FIRST_ENTRIES else found


def entries_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """A container's keys and values. Other kinds of mapping may read a disk, and are left alone."""
    if isinstance(value, dict | MappingProxyType):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return enumerate(value)
    is_record = isinstance(value, SimpleNamespace) or hasattr(type(value), "__dataclass_fields__")
    fields: Mapping[str, Any] = getattr(value, "__dict__", {}) if is_record else {}
    return fields.items()
