"""A reward spread over Ray actors."""

import logging
from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rl_rewards.core.call import current_call
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import build
from rl_rewards.errors import UsageError
from rl_rewards.rewards.combine.base import Wrapper, combination_traits
from rl_rewards.rewards.ray_pool.connection import connect, disconnect
from rl_rewards.rewards.ray_pool.dispatch import Dispatch
from rl_rewards.rewards.ray_pool.replicas import PoolActors

logger = logging.getLogger(__name__)


@settings
class RayPool(Wrapper):
    """Runs copies of a reward as Ray actors, and shares each batch among them. It needs the `ray` extra.

    All ranks that ask for the same pool share its copies. One that dies or hangs is replaced, and its
    samples are scored again. Put `Normalize`, `Tolerate` and `Log` around the pool, not inside it.

    Args:
        reward: The reward to copy.
        replicas: The number of copies.
        gpus: The GPUs reserved for each copy: a whole number, or a fraction of one.
        address: The Ray cluster, unless this process is already connected to one. "auto" is the one on this
            host. By default it is `RAY_ADDRESS`, or else a local one, which is started if need be with
            Ray's default network settings.
        cpus: The cores reserved for each copy. A copy gets as many OpenMP threads, and at least one.
        timeout: Seconds to wait for the copies to start, and then for each reply.

    Example:
        >>> from rl_rewards import RayPool, Verifier
        >>> pool = RayPool(Verifier(), replicas=4, address="auto")
        >>> pool(prompts=["2 + 2?"], completions=["4"], answer=["4"])  # doctest: +SKIP
        [1.0]
    """

    replicas: PositiveInt
    gpus: NonNegativeFloat = 0
    address: str | None = None
    _: KW_ONLY
    cpus: NonNegativeFloat = 0
    timeout: PositiveFloat = 1200

    def __post_init__(self) -> None:
        if any(node.traits.borrows_gpu for node in build(self).walk()):
            raise UsageError(
                "a pool's replicas have GPUs of their own, so remove colocate from the reward inside"
            )
        for node in build(self).walk():
            if node.traits.gauges:
                raise UsageError(
                    f"the metrics of {node.kind} would stay in the replicas. Put it outside the pool."
                )
        if self.gpus > 1 and self.gpus % 1:
            raise UsageError(f"RayPool: gpus is a fraction of one GPU or a whole number, not {self.gpus:g}")

    @property
    def traits(self) -> Traits:
        return combination_traits(parts={"": self.reward}, divides="groups", remote_children=True)

    @cached_property
    def _replicas(self) -> PoolActors:
        return PoolActors(self.reward, self.replicas, {"GPU": self.gpus, "CPU": self.cpus})

    def setup(self) -> None:
        undivided = [node.name for node in build(self.reward).walk() if node.scope == "call"]
        if self.replicas > 1 and undivided:
            logger.warning(
                "RayPool gives each call whole to one replica, since '%s' has the scope 'call'. If its "
                'scores do not depend on each other, set scope = "sample" on its class.',
                undivided[0],
            )
        connect(self.address)
        try:
            self._replicas.join(self.timeout)
        except BaseException:
            self.teardown()
            raise

    def teardown(self) -> None:
        try:
            if replicas := vars(self).pop("_replicas", None):
                replicas.leave()
        finally:
            disconnect()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        call = current_call.get()
        whole = call.node is not None and call.node.widest_scope == "call"
        return await Dispatch(self._replicas, samples, call.portable(), whole, self.timeout).run()
