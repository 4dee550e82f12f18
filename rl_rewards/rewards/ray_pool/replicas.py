"""A pool's actors, as one process finds, starts, calls and replaces them."""

import asyncio
import hashlib
import inspect
import io
import logging
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_rewards.core.call import Call
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import build
from rl_rewards.errors import FatalError, RewardError, UsageError, require
from rl_rewards.rewards.ray_pool.actor import LEASE_SECONDS, PoolActor
from rl_rewards.runtime.loop import in_thread, run_sync

logger = logging.getLogger(__name__)

NAMESPACE = "rl-rewards"
_SLOW_START_SECONDS = 60
_LEAVE_SECONDS = 10


class ReplicaLost(Exception):
    """A replica's process or its node has died."""


class ReplicaHung(ReplicaLost):
    """A replica gave no reply in time, and was killed."""


class PoolActors:
    """The actors are found by name, and whoever finds one missing creates it."""

    def __init__(self, reward: Reward, count: int, resources: Mapping[str, float]) -> None:
        self._ray = require("ray", "ray")
        self.count, self._resources = count, resources
        self._pickled = self._ray.cloudpickle.dumps(reward)
        self._name = f"{reward.__name__}-{fingerprint(reward, dict(resources))}"
        self._client = uuid.uuid4().hex
        self._actors: dict[int, Any] = {}
        self._up: set[int] = set()
        self._left = threading.Event()

    def join(self, timeout: float) -> None:
        """Wait until every replica has started its reward."""
        for kind, each in self._resources.items():
            total = self._ray.cluster_resources().get(kind, 0)
            if each * self.count > total + 1e-6:
                raise UsageError(
                    f"RayPool needs {self.count} x {each:g} {kind}s, but the Ray cluster has {total:g}. "
                    f"Lower replicas or {kind.lower()}s, or give the address of a larger cluster."
                )
        threading.Thread(target=self._renew_leases, name="rl-rewards-leases", daemon=True).start()
        run_sync(self._bring_all_up(timeout))

    def leave(self) -> None:
        """Give up this process's leases. An actor that nobody else holds ends."""
        self._left.set()
        if self._ray.is_initialized():
            replies = [(actor, actor.leave.remote(self._client)) for actor in self._actors.values()]
            for actor, was_last_user in replies:
                with suppress(self._ray.exceptions.RayError):
                    if self._ray.get(was_last_user, timeout=_LEAVE_SECONDS):
                        self._ray.kill(actor)

    def is_up(self, index: int) -> bool:
        return index in self._up

    async def bring_up(self, index: int) -> None:
        if index not in self._up:
            self._actors[index] = actor = await in_thread(self._find_or_create, index)
            await self._reply(index, actor.join.remote(self._client, self._pickled, sys.path))
            self._up.add(index)

    async def score(self, index: int, samples: Sequence[Sample], call: Call, timeout: float) -> list[Score]:
        actor = self._actors[index]
        try:
            scores, tracebacks = await asyncio.wait_for(
                self._reply(index, actor.score.remote(samples, call)), timeout
            )
        except asyncio.TimeoutError:
            await self._kill(index, actor)
            raise ReplicaHung(f"no reply within {timeout:g} s") from None
        for position, text in tracebacks.items():
            scores[position] = replace(scores[position], error=RewardError(f"in replica {index}:\n{text}"))
        return scores

    async def kill_unstarted(self) -> None:
        """A replica can also hang while it loads. The next call then starts a new one."""
        for index, actor in list(self._actors.items()):
            if index not in self._up:
                await self._kill(index, actor)

    async def _kill(self, index: int, actor: Any) -> None:
        await in_thread(self._ray.kill, actor)
        self._up.discard(index)

    async def _reply(self, index: int, call: Any) -> Any:
        try:
            return await call
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, FatalError):
                raise error.cause from None
            raise FatalError(f"replica {index} of the Ray pool could not run the reward: {error}") from None
        except self._ray.exceptions.RayError as error:
            self._up.discard(index)
            raise ReplicaLost(str(error).strip().splitlines()[-1]) from error

    async def _bring_all_up(self, timeout: float) -> None:
        async def bring_up_twice(index: int) -> None:
            try:
                await self.bring_up(index)
            except ReplicaLost:  # The actor's last user may have been ending it just then.
                await asyncio.sleep(1)
                await self.bring_up(index)

        waiting = "The Ray pool is still loading, or waiting for free resources (see `ray status`)"
        reminder = asyncio.get_running_loop().call_later(_SLOW_START_SECONDS, logger.warning, waiting)
        try:
            await asyncio.wait_for(asyncio.gather(*map(bring_up_twice, range(self.count))), timeout)
        except asyncio.TimeoutError:
            raise FatalError(f"{waiting} after {timeout:g} s. Free some, or raise `timeout`.") from None
        finally:
            reminder.cancel()

    def _find_or_create(self, index: int) -> Any:
        # The actor is detached, so that it outlives the rank that happened to create it. Its leases end it.
        options = {"name": f"{self._name}-{index}", "namespace": NAMESPACE, "lifetime": "detached"}
        resources = {"num_gpus": self._resources["GPU"], "num_cpus": self._resources["CPU"]}
        actor = self._ray.remote(PoolActor)
        return actor.options(
            get_if_exists=True, scheduling_strategy="SPREAD", **options, **resources
        ).remote()

    def _renew_leases(self) -> None:
        while not self._left.wait(LEASE_SECONDS / 6) and self._ray.is_initialized():
            for index in list(self._up):
                self._actors[index].renew.remote(self._client)


def fingerprint(reward: Reward, *extra: Any) -> str:
    """Return a name that every rank arrives at, and that no other reward has.

    It is a hash of the settings, of what the functions capture, and of the files that define the code.
    """
    sources: set[str] = set()

    def stable_form(value: Any) -> bytes | None:
        """Return a stand-in for a value that pickles differently from one process to the next."""
        if inspect.isclass(value) or inspect.isfunction(value):
            sources.add(getattr(sys.modules.get(value.__module__), "__file__", None) or "")
        if inspect.isclass(value):
            return f"{value.__module__}.{value.__qualname__}".encode()
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value))).encode()
        return ascii(value).encode() if isinstance(value, str) else None

    class Pickler(require("ray", "ray").cloudpickle.CloudPickler):  # type: ignore[misc]
        persistent_id = staticmethod(stable_form)

    data = io.BytesIO()
    Pickler(data).dump(([node.reward for node in build(reward).walk()], extra))
    code = sorted(
        Path(source).read_bytes() for source in sources if source.endswith(".py") and Path(source).is_file()
    )
    return hashlib.blake2b(b"".join([data.getvalue(), *code]), digest_size=8).hexdigest()
