"""This process's connection to Ray, shared by its pools."""

import atexit
import logging
import os
from contextlib import ExitStack

from rl_rewards.core.tree import close_all
from rl_rewards.errors import FatalError, require
from rl_rewards.rewards.ray_pool.local_ray import local_ray
from rl_rewards.runtime.process import ProcessLock

_lock = ProcessLock()
_pools = 0
_ours = ExitStack()  # what we opened; a connection that the user made stays theirs


def connect(address: str | None) -> None:
    global _pools
    ray = require("ray", "ray")
    with _lock, ExitStack() as opening:
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS") or opening.enter_context(local_ray())
            try:
                ray.init(address=address, logging_level=logging.WARNING)
            except ConnectionError as error:
                raise FatalError(f"RayPool cannot reach a Ray cluster at {address}: {error}") from None
            opening.callback(ray.shutdown)
        _ours.push(opening.pop_all())
        _pools += 1
    # Exit handlers run newest first, and pools must leave before Ray's own handler disconnects.
    atexit.unregister(close_all)
    atexit.register(close_all)


def disconnect() -> None:
    global _pools
    with _lock:
        _pools -= 1
        if not _pools:
            _ours.close()
