"""Taking out the wrappers that spoil a measurement.

`Normalize` hides the raw scores, `Tolerate` hides failures, and `Log` would write to the user's log.
"""

import copy
from collections.abc import Mapping
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import Node, attributes, build, rewards_in
from rl_rewards.rewards.combine.base import Wrapper

Replacements = Mapping[int, Reward]  # The keys are the ids of the rewards to replace.


def unwrap(root: Node) -> Node:
    """Return the tree in which each reward with an `audited_as` trait is replaced by the child it names.

    The user's rewards are never changed. A parent that needs other children is copied.
    """
    return build(_unwrapped_reward(root))


def _unwrapped_reward(node: Node) -> Reward:
    reward = node.reward
    inner = node.descendants.get(id(node.traits.audited_as))
    if inner is not None:
        # The replacement keeps the name, because a `Sum` finds a part's weight by its name.
        shared: dict[str, Any] = {
            name: getattr(reward, name) for name in ("reference_column", "prefill", "tags")
        }
        return Wrapper(_unwrapped_reward(inner), name=node.name, **shared)

    replacements = {}
    for child in node.children:
        unwrapped = _unwrapped_reward(child)
        if unwrapped is not child.reward:
            replacements[id(child.reward)] = unwrapped
    if not replacements:
        return reward
    return _copy_object(reward, attributes(reward), replacements)


def _copy_object(original: Any, values_by_name: Mapping[str, Any], replacements: Replacements) -> Any:
    """Return a shallow copy of a reward or a dataclass, with the rewards in its attributes replaced."""
    copied = copy.copy(original)
    for name, value in values_by_name.items():
        replaced = _replace_rewards(value, replacements)
        if replaced is not value:
            vars(copied)[name] = replaced
    return copied


def _replace_rewards(value: Any, replacements: Replacements) -> Any:
    """Return a copy of a value with the rewards in it replaced, or the value itself if it holds none."""
    if id(value) in replacements:
        return replacements[id(value)]
    if not any(id(reward) in replacements for reward in rewards_in(value).values()):
        return value
    if isinstance(value, Mapping):
        return {key: _replace_rewards(item, replacements) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_replace_rewards(item, replacements) for item in value]
        if hasattr(value, "_make"):  # A named tuple's constructor takes no list.
            return value._make(items)
        return type(value)(items)
    return _copy_object(value, vars(value), replacements)
