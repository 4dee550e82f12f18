"""The reward as a measurement must see it: raw scores, every failure, and no trace in the user's log."""

import copy
from collections.abc import Mapping
from typing import Any

from rl_rewards.core.tree import Node, attributes, rewards_in
from rl_rewards.rewards.combine.base import Wrapper


def unwrap(tree: Node) -> Any:
    """The reward, with each that is `audited_as` another replaced. What changes is copied, never altered."""
    reward = tree.reward
    if inner := tree.descendants.get(id(tree.traits.audited_as)):
        # The name stays, since a sum finds its weight by it.
        shared = {"reference_column": reward.reference_column, "prefill": reward.prefill}
        return Wrapper(unwrap(inner), name=tree.name, **shared)
    new = {id(child.reward): plain for child in tree.children if (plain := unwrap(child)) is not child.reward}
    if not new:
        return reward
    return _with_attributes(reward, attributes(reward), new)


def _with_attributes(owner: Any, held: Mapping[str, Any], new: Mapping[int, Any]) -> Any:
    copied = copy.copy(owner)
    vars(copied).update({key: _swapped(value, new) for key, value in held.items() if _holds(value, new)})
    return copied


def _holds(value: Any, new: Mapping[int, Any]) -> bool:
    return any(id(child) in new for child in rewards_in(value).values())


def _swapped(value: Any, new: Mapping[int, Any]) -> Any:
    if id(value) in new or not _holds(value, new):
        return new.get(id(value), value)
    if isinstance(value, Mapping):
        return {key: _swapped(item, new) for key, item in value.items()}
    if not isinstance(value, list | tuple | set | frozenset):
        return _with_attributes(value, vars(value), new)
    items = [_swapped(item, new) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
