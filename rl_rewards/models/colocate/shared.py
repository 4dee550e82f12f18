"""One tensor-parallel engine on the GPUs of several ranks.

The ranks of a machine form teams of `tensor_parallel_size`. The first of a team leads: it runs the
engine on the whole team's GPUs, for the whole team's inputs. Work goes in rounds of two exchanges,
requests and then replies. A rank with nothing more to ask keeps joining rounds until no rank has, so
one that has no samples, or has hit an error, stays in step.
"""

import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch

from rl_rewards.core.call import current_ranks
from rl_rewards.errors import FatalError, RewardError, UsageError, describe
from rl_rewards.models.colocate.gpu import Gpu
from rl_rewards.models.colocate.host import ColocatedHost
from rl_rewards.models.engines.devices import pick_device
from rl_rewards.models.host import Method

Reply = list[Any] | str  # the results, or why there are none


@dataclass(frozen=True)
class SharedJob:
    method: Method
    inputs: Sequence[Any]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Arrival:
    rank: int
    machine: str
    gpu: Gpu | None
    request: SharedJob | None


class SharedHost(ColocatedHost):
    engine: Any  # only the vLLM engine is tensor-parallel

    def load(self) -> None:
        if _trainer_size() == 1 and os.environ.get("WORLD_SIZE", "1") == "1":
            return super().load()
        from rl_rewards.models.engines.vllm import VllmEngine

        # The process has to wait for a call: only then have the other ranks made room on their GPUs.
        self.engine = VllmEngine(self.network(), self.options, start=False)

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        ranks = current_ranks()
        if ranks.size < _trainer_size():
            raise UsageError(
                "a colocated model with tensor_parallel_size runs on several ranks' GPUs, so score() on one "
                "rank cannot use it. Call reward(prompts=..., completions=...) on every rank"
            )
        failure = None
        async with super().awake():
            try:
                yield
            except FatalError:
                raise  # the other ranks hear of it at their next exchange
            except Exception as error:
                failure = error
            while await self._round(None) is not None:
                pass
        await ranks.all_gather(None)  # no rank goes on before the engine on its GPU is asleep
        if failure:
            raise failure

    async def call(self, method: Method, inputs: Sequence[Any], *arguments: Any) -> list[Any]:
        reply = await self._round(SharedJob(method, inputs, arguments)) if inputs else None
        if isinstance(reply, str):
            raise RewardError(reply)
        return reply or []

    async def _round(self, request: SharedJob | None) -> Reply | None:
        """This rank's reply, or None if no rank had a request."""
        ranks = current_ranks()
        gpu = await self.worker.run(lambda: Gpu.measure(pick_device(self.options.device)))
        arrivals = await ranks.all_gather(Arrival(ranks.rank, socket.gethostname(), gpu, request))
        if not any(arrival.request for arrival in arrivals):
            return None
        team = (
            arrivals if ranks.size == 1 else team_of(ranks.rank, arrivals, self.options.tensor_parallel_size)
        )
        leader = team[0].rank
        replies = await self.worker.run(self._serve, team) if ranks.rank == leader else {}
        return (await ranks.all_gather(replies))[leader].get(ranks.rank, [])

    def _serve(self, team: Sequence[Arrival]) -> dict[int, Reply]:
        if self.engine and len(team) > 1:  # a process on its own has all the GPUs itself
            self.engine.lend([member.gpu for member in team if member.gpu])
        replies: dict[int, Reply] = {}
        requests = [(member.rank, member.request) for member in team if member.request]
        for (method, arguments), alike in groupby(requests, lambda pair: (pair[1].method, pair[1].arguments)):
            inputs = {rank: request.inputs for rank, request in alike}
            try:
                results = iter(self._call(method, [x for part in inputs.values() for x in part], *arguments))
            except FatalError:
                raise
            except Exception as error:
                replies |= dict.fromkeys(inputs, describe(error))
            else:
                replies |= {rank: list(islice(results, len(part))) for rank, part in inputs.items()}
        return replies


def team_of(rank: int, arrivals: Sequence[Arrival], size: int) -> Sequence[Arrival]:
    """The ranks that share this rank's engine, leader first."""
    machine = arrivals[rank].machine
    neighbours = [arrival for arrival in arrivals if arrival.machine == machine]
    if len(neighbours) % size:
        raise UsageError(
            f"tensor_parallel_size is {size}, but it must divide the {len(neighbours)} ranks on {machine}"
        )
    first = [neighbour.rank for neighbour in neighbours].index(rank) // size * size
    team = neighbours[first : first + size]
    names = [member.gpu.name for member in team if member.gpu]
    if len(set(names)) < len(names):
        raise UsageError(
            f"ranks {team[0].rank} to {team[-1].rank} share an engine, so each needs a GPU of its own that "
            f"the others can reach, but they call theirs {', '.join(names)}. Leave device unset, and start "
            "one launcher on each machine with all of its GPUs visible"
        )
    return team


def _trainer_size() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
