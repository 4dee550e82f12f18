"""Setting rewards up once, and closing them."""

import atexit
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from rl_rewards.core.base import BaseReward
from rl_rewards.core.children import children, traits_of
from rl_rewards.errors import FatalError, describe
from rl_rewards.runtime.process import PerProcess


def _drop_what_is_loaded(rewards: WeakValueDictionary[int, BaseReward]) -> list[Any]:
    """A forked child is left with the settings, like a pickle, and sets each reward up for itself."""
    return [
        vars(reward).pop(key)
        for reward in list(rewards.values())
        for key in vars(reward).keys() - BaseReward.__getstate__(reward).keys()
    ]


# By id, since a user's subclass need not be hashable.
_set_up: PerProcess[WeakValueDictionary[int, BaseReward]] = PerProcess(
    WeakValueDictionary, _drop_what_is_loaded
)
_locks: PerProcess[WeakValueDictionary[int, Any]] = PerProcess(WeakValueDictionary)
_finding_lock = PerProcess(threading.Lock)
_visited: ContextVar[tuple[int, ...]] = ContextVar("visited", default=())


def is_set_up(reward: BaseReward) -> bool:
    return id(reward) in _set_up.value


def set_up_once(reward: BaseReward) -> None:
    with _finding_lock.value:
        lock = _locks.value.setdefault(id(reward), threading.Lock())
    with lock, _visiting(reward):
        if is_set_up(reward):
            return
        try:
            reward.setup()
        except FatalError:
            raise
        except Exception as error:
            raise FatalError(f"'{reward.__name__}' could not start: {describe(error)}") from error
        _set_up.value[id(reward)] = reward


def start(reward: BaseReward) -> None:
    set_up_once(reward)  # first, since it may make its children or what they need
    with _visiting(reward):
        for child in _local_children(reward):
            child.start()


def close(reward: BaseReward) -> None:
    with _visiting(reward), ExitStack() as closing:  # one that raises does not leave the others open
        for child in _local_children(reward):
            closing.callback(child.close)
        if _set_up.value.pop(id(reward), None) is not None:
            reward.teardown()


@atexit.register
def close_all() -> None:
    with ExitStack() as closing:
        for reward in list(_set_up.value.values()):
            closing.callback(reward.close)


def _local_children(reward: BaseReward) -> Iterable[BaseReward]:
    traits = traits_of(reward)
    return () if traits.remote_children else children(reward, traits, _visited.get()).values()


@contextmanager
def _visiting(reward: BaseReward) -> Iterator[None]:
    """So that a child's link to its parent is not followed."""
    token = _visited.set((*_visited.get(), id(reward)))
    try:
        yield
    finally:
        _visited.reset(token)
