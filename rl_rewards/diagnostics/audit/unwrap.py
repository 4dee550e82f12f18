"""The reward as an audit must see it: raw scores, every failure, and no trace in the user's log."""

import copy
from typing import Any

from rl_rewards.compose.base import Wrapper
from rl_rewards.compose.log import Log
from rl_rewards.compose.normalize import Normalize
from rl_rewards.compose.tolerate import Tolerate
from rl_rewards.config.python import PythonReward
from rl_rewards.core.reward import Reward


def unwrap(reward: Reward) -> Reward:
    """The tree without Normalize, Tolerate and Log. What has to change is copied, never altered."""
    if isinstance(reward, Normalize | Tolerate | Log | PythonReward):
        inner = unwrap(reward.reward)
        if isinstance(reward, PythonReward) and inner is reward.reward:
            return reward  # it pickles as a path, which a Ray worker can import
        # The name stays, since a sum finds its weight by it.
        return Wrapper(inner, name=reward.__name__, reference_column=reward.reference_column)
    # By attribute rather than by `_children`, which a user's own class does not declare.
    held = {key: _unwrap_within(value) for key, value in Reward.__getstate__(reward).items()}
    changed = {key: value for key, value in held.items() if value is not vars(reward)[key]}
    if changed:
        reward = copy.copy(reward)
        vars(reward).update(changed)
    return reward


def _unwrap_within(value: Any) -> Any:
    if isinstance(value, Reward):
        return unwrap(value)
    if isinstance(value, dict):
        by_key = {key: _unwrap_within(item) for key, item in value.items()}
        return value if all(by_key[key] is item for key, item in value.items()) else by_key
    if isinstance(value, list | tuple):
        items = [_unwrap_within(item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value
