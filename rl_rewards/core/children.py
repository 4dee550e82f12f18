"""Finding the rewards that a reward holds."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import MappingProxyType
from typing import Any

from rl_rewards.core.base import BaseReward
from rl_rewards.core.traits import Traits

MAX_NESTING = 3  # of lists, tuples, sets and dicts
_PATIENCE = 16  # a container with no reward among this many first entries holds data, however long it is
_CONTAINERS = (list, tuple, set, frozenset, dict, MappingProxyType)  # another mapping may read a disk

_UNDECLARED = Traits(needs_reference=None)


def traits_of(reward: BaseReward) -> Traits:
    return traits if isinstance(traits := reward.traits, Traits) else _UNDECLARED


def is_declared(traits: Traits) -> bool:
    return traits is not _UNDECLARED


def attributes(reward: BaseReward) -> dict[str, Any]:
    """The instance's, and those that its own classes give it."""
    found: dict[str, Any] = {}
    for cls in reversed(type(reward).__mro__):
        if not issubclass(BaseReward, cls):
            found |= {key: value for key, value in vars(cls).items() if key[:2] != "__"}
    return found | vars(reward)


def children(reward: BaseReward, traits: Traits) -> list[BaseReward]:
    """Each once: first those that it declares as parts, then the rest in the order of its attributes."""
    declared = traits.parts.values() if isinstance(traits.parts, Mapping) else ()
    held = (child for value in (*declared, *attributes(reward).values()) for child in held_in(value))
    return list({id(child): child for child in held if child is not reward}.values())


def held_in(value: Any, depth: int = MAX_NESTING) -> Iterator[BaseReward]:
    if BaseReward in type(value).__mro__:  # quicker than asking an abstract class
        yield value
    elif depth and isinstance(value, _CONTAINERS):
        entries: Iterable[Any] = value.values() if isinstance(value, Mapping) else value
        first = list(islice(entries, _PATIENCE))  # a copy: the reward may be adding to it on another thread
        if found := [child for entry in first for child in held_in(entry, depth - 1)]:
            yield from found
            yield from (child for entry in list(entries)[_PATIENCE:] for child in held_in(entry, depth - 1))
