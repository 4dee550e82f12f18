"""Engines that borrow the trainer's GPUs between generation and the backward pass."""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

import torch

from rl_rewards.core.call import current_ranks
from rl_rewards.errors import FatalError, RewardError, UsageError, describe
from rl_rewards.models.engine_thread import EngineMethod, EngineThread
from rl_rewards.models.engines.devices import Gpu, pick_device
from rl_rewards.runtime.process import PerProcess

logger = logging.getLogger(__name__)

# A colocated engine holds this lock while it is loading or awake. `wait_for_turn` orders the rewards
# within one call, and the lock orders calls that come from different threads.
_gpu_lock = PerProcess(threading.Lock)


class ColocatedEngineThread(EngineThread):
    """Keeps its engine on the GPU only while a batch is scored.

    The engine wakes when the first inputs arrive, so an empty batch costs nothing.
    """

    # Seconds spent in each stage since the engine woke. It is None while the engine is asleep.
    _stage_seconds: dict[str, float] | None = None
    # The same figures for the last finished batch.
    last_stage_seconds: Mapping[str, float] = {}

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        await current_ranks().wait_for_turn()
        # Poll for the lock, because a thread that is blocked on it could not be cancelled.
        while not _gpu_lock.value.acquire(blocking=False):
            await asyncio.sleep(0.005)
        try:
            yield
        finally:
            # A cancelled caller waits too, or the trainer would get back a GPU that is still in use.
            release = asyncio.ensure_future(self._release_gpu())
            try:
                await asyncio.shield(release)
            except asyncio.CancelledError:
                await asyncio.wait([release])
                raise

    async def _release_gpu(self) -> None:
        try:
            # The worker runs its jobs in order, so this also waits for unfinished calls.
            await self._worker.run(self._sleep)
        finally:
            _gpu_lock.value.release()

    def _load(self) -> None:
        with _gpu_lock.value:
            super()._load()

    def _call(self, method: EngineMethod, *arguments: Any) -> list[Any]:
        if self._stage_seconds is None and self.engine:
            self._stage_seconds = {"wake": 0.0, "score": 0.0, "sleep": 0.0}
            with self._timed("wake"):
                self.engine.wake()
        with self._timed("score"):
            return super()._call(method, *arguments)

    def _sleep(self) -> None:
        if self._stage_seconds is None or not self.engine:
            return
        try:
            with self._timed("sleep"):
                self.engine.sleep()
            timings = [f"{stage} {seconds:.2f} s" for stage, seconds in self._stage_seconds.items()]
            logger.info("Colocated %s engine: %s", self.engine_name, ", ".join(timings))
        finally:
            self.last_stage_seconds = self._stage_seconds
            self._stage_seconds = None

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            if self._stage_seconds is not None:
                self._stage_seconds[stage] += time.perf_counter() - started


@dataclass(frozen=True)
class EngineRequest:
    """A call that one rank asks its group's engine to run."""

    method: EngineMethod
    inputs: Sequence[Any]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class RankState:
    """What one rank tells the others at the start of a round."""

    rank: int
    machine: str
    gpu: Gpu | None
    request: EngineRequest | None


Reply = list[Any] | str  # A request's results, or an error message.


class SharedEngineThread(ColocatedEngineThread):
    """Shares one tensor-parallel engine between several ranks.

    The ranks of a machine form groups of `tensor_parallel_size`. The first rank of a group is its leader.
    The leader runs the engine on all of the group's GPUs, for all of the group's inputs.

    Work goes in rounds. Each round gathers the requests from all ranks, and then the replies. Every rank
    keeps joining rounds until no rank has a request, so a rank that has no samples, or has hit an error,
    stays in step with the others.
    """

    engine: Any  # Always a VllmEngine, since no other engine is tensor-parallel.

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        ranks = current_ranks()
        if ranks.size < _world_size():
            raise UsageError(
                "a colocated model with tensor_parallel_size runs on several ranks' GPUs, so score() on one "
                "rank cannot use it. Call reward(prompts=..., completions=...) on every rank"
            )
        failure = None
        async with super().awake():
            try:
                yield
            except FatalError:
                raise  # The other ranks receive this error at their next exchange.
            except Exception as error:
                failure = error
            while await self._run_round(None) is not None:
                pass  # Another rank still had a request.
        # No rank may continue until the engine on its GPU is asleep.
        await ranks.all_gather(None)
        if failure:
            raise failure

    async def call(self, method: EngineMethod, inputs: Sequence[Any], *arguments: Any) -> list[Any]:
        if not inputs:
            return []
        reply = await self._run_round(EngineRequest(method, inputs, arguments))
        if isinstance(reply, str):
            raise RewardError(reply)
        return reply or []

    async def _run_round(self, request: EngineRequest | None) -> Reply | None:
        """Return the reply to this rank's request, or None if no rank had a request."""
        ranks = current_ranks()
        gpu = await self._worker.run(lambda: Gpu.measure(pick_device(self.options.device)))
        states = await ranks.all_gather(RankState(ranks.rank, socket.gethostname(), gpu, request))
        if not any(state.request for state in states):
            return None

        group: Sequence[RankState] = states
        if ranks.size > 1:
            group = tensor_parallel_group(ranks.rank, states, self.options.tensor_parallel_size)
        leader = group[0].rank
        replies: dict[int, Reply] = {}
        if ranks.rank == leader:
            replies = await self._worker.run(self._run_requests, group)

        replies_by_leader = await ranks.all_gather(replies)
        return replies_by_leader[leader].get(ranks.rank, [])

    def _load(self) -> None:
        if _world_size() == 1 and os.environ.get("WORLD_SIZE", "1") == "1":
            super()._load()
            return
        from rl_rewards.models.engines.vllm.engine import VllmEngine

        # vLLM starts at the first call, because only then have the other ranks made room on their GPUs.
        self.engine = VllmEngine(self.load_network(), self.options, start=False)

    def _run_requests(self, group: Sequence[RankState]) -> dict[int, Reply]:
        """Run the group's requests on the leader's engine, and return the replies by rank."""
        # A single process sees all of its GPUs, so its engine finds them without help.
        if self.engine and len(group) > 1:
            self.engine.use_gpus([member.gpu for member in group if member.gpu])

        replies: dict[int, Reply] = {}
        requests = {member.rank: member.request for member in group if member.request}
        # Neighbouring ranks that ask for the same method with the same arguments share one call.
        calls = groupby(requests, key=lambda rank: (requests[rank].method, requests[rank].arguments))
        for (method, arguments), callers in calls:
            inputs_by_rank = {rank: requests[rank].inputs for rank in callers}
            all_inputs = list(chain.from_iterable(inputs_by_rank.values()))
            try:
                results = iter(self._call(method, all_inputs, *arguments))
            except FatalError:
                raise
            except Exception as error:
                for rank in inputs_by_rank:
                    replies[rank] = describe(error)
            else:
                for rank, inputs in inputs_by_rank.items():
                    replies[rank] = list(islice(results, len(inputs)))
        return replies


def tensor_parallel_group(rank: int, states: Sequence[RankState], size: int) -> Sequence[RankState]:
    """Return the ranks that share an engine with `rank`, leader first."""
    machine = states[rank].machine
    on_machine = [state for state in states if state.machine == machine]
    if len(on_machine) % size != 0:
        raise UsageError(
            f"tensor_parallel_size is {size}, but it must divide the {len(on_machine)} ranks on {machine}"
        )
    local_rank = [state.rank for state in on_machine].index(rank)
    first = local_rank - local_rank % size
    group = on_machine[first : first + size]

    gpu_names = [member.gpu.name for member in group if member.gpu]
    if len(set(gpu_names)) < len(gpu_names):
        raise UsageError(
            f"ranks {group[0].rank} to {group[-1].rank} share an engine, so each needs a GPU of its own that "
            f"the others can reach, but they call theirs {', '.join(gpu_names)}. Leave device unset, and "
            "start one launcher on each machine with all of its GPUs visible"
        )
    return group


def _world_size() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return 1
