"""The reward as an audit must see it: raw scores, every failure, and no trace in the user's log."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rl_rewards.compose.base import Wrapper
from rl_rewards.core.children import attributes, held_in
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import Tree


def unwrap(tree: Tree) -> Any:
    """The reward, with each that is `audited_as` another replaced. What changes is copied, never altered."""
    reward = tree.reward
    if inner := tree.find(tree.traits.audited_as):
        # The name stays, since a sum finds its weight by it.
        shared = {"reference_column": reward.reference_column, "prefill": reward.prefill}
        return Wrapper(unwrap(inner), name=tree.name, **shared)
    new = {id(child.reward): plain for child in tree.children if (plain := unwrap(child)) is not child.reward}
    if not new:
        return reward
    changed = {key: _swapped(value, new) for key, value in attributes(reward).items() if _holds(value, new)}
    if isinstance(traits := attributes(reward).get("traits"), Traits):
        changed["traits"] = replace(traits, parts=_swapped(traits.parts, new))
    copied = copy.copy(reward)
    vars(copied).update(changed)
    return copied


def _holds(value: Any, new: Mapping[int, Any]) -> bool:
    return any(id(child) in new for child in held_in(value))


def _swapped(value: Any, new: Mapping[int, Any]) -> Any:
    if id(value) in new or not _holds(value, new):
        return new.get(id(value), value)
    if isinstance(value, Mapping):
        return {key: _swapped(item, new) for key, item in value.items()}
    items = [_swapped(item, new) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
