"""Talking to the trainer's other ranks, in the same order on each.

Every exchange is an all-gather on a private gloo group, and every call ends with one. A rank that
hits an error sends the error in place of its next message. The others meet it at whichever exchange
they have reached, so all stop together and none is left waiting.
"""

import asyncio
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

from rl_rewards.errors import FatalError, UsageError, describe
from rl_rewards.runtime.loop import Worker

T = TypeVar("T")

TIMEOUT_VARIABLE = "RL_REWARDS_RANK_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 1800

_TurnEnd = asyncio.Future[Exception | None]


@dataclass(frozen=True)
class Ranks:
    """The processes that share a call, as one reward sees them. By default this process is alone.

    The parts of a `Sum` run concurrently, and may finish in another order on each rank. So the rewards
    that exchange messages or borrow the GPU take turns, in the order in which they were called.
    """

    rank: int = 0
    size: int = 1
    _group: "_GlooGroup | None" = None
    _path: str = ""  # This is the place in the tree of the reward whose turn it is.
    _earlier_turns: tuple[_TurnEnd, ...] = ()
    _childrens_turns: list[_TurnEnd] = field(default_factory=list)

    @contextmanager
    def take_turn(self, path: str) -> Iterator["Ranks"]:
        """Queue a child behind the rewards called before it. The child runs until it waits for its turn."""
        earlier = (*self._earlier_turns, *self._childrens_turns)
        end: _TurnEnd = asyncio.get_running_loop().create_future()
        self._childrens_turns.append(end)
        failure = None
        try:
            yield replace(self, _path=path, _earlier_turns=earlier, _childrens_turns=[])
        except Exception as error:
            failure = error
            raise
        finally:
            end.set_result(failure)

    async def wait_for_turn(self) -> None:
        for end in self._earlier_turns:
            error = await asyncio.shield(end)
            if error:
                raise error  # The other ranks are still at that reward, and must hear of the error there.

    async def all_gather(self, message: T) -> list[T]:
        """Return every rank's message, in rank order."""
        if self._group is None:
            return [message]
        await self.wait_for_turn()
        return await self._group.exchange(f"step {self._path}", message)

    async def finish(self, message: T) -> list[T]:
        """Do the call's last `all_gather`."""
        return await self._group.exchange("finish", message) if self._group else [message]

    async def announce(self, error: Exception) -> None:
        """Tell the other ranks that this one has stopped."""
        if self._group:
            with suppress(FatalError):
                await self._group.exchange("error", describe(error))


class _GlooGroup:
    """A process group of our own, so that our exchanges never mix with the trainer's collectives."""

    def __init__(self, distributed: Any) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.has_stopped = False
        # Weak references let `destroy_process_group` end gloo's threads, which could abort the exit.
        self.world = weakref.ref(distributed.group.WORLD)
        self._group: Callable[[], Any] = lambda: None
        self._distributed = distributed
        self._timeout = _timeout()
        self._thread = Worker()

    async def exchange(self, kind: str, message: Any) -> list[Any]:
        return await self._thread.run(self._exchange, kind, message)

    def _exchange(self, kind: str, message: Any) -> list[Any]:
        if self.has_stopped:
            raise FatalError("another rank has stopped")
        try:
            pickled = pickle.dumps(message)  # This comes first, so that the others can be told if it fails.
        except Exception as error:
            raise UsageError(f"a split group cannot be sent to another rank: {describe(error)}") from error

        self.has_stopped = True  # Only a successful exchange clears it.
        replies: list[Any] = [None] * self.size
        try:
            if self._group() is None:
                self._group = weakref.ref(self._distributed.new_group(backend="gloo", timeout=self._timeout))
            self._distributed.all_gather_object(replies, (kind, pickled), group=self._group())
        except RuntimeError as error:
            raise FatalError(
                f"rank {self.rank} lost the other ranks: one has died, did not call the reward, or took over "
                f"{self._timeout.total_seconds():g} s longer (set {TIMEOUT_VARIABLE} to wait longer). "
                f"To score on one rank alone, use reward.score(samples). {error}"
            ) from error
        for rank, (their_kind, cause) in enumerate(replies):
            if their_kind == "error":
                raise FatalError(f"rank {rank} stopped: {pickle.loads(cause)}")
        if any(their_kind != kind for their_kind, _ in replies):
            raise FatalError(
                "the ranks are out of step. Each must call the same rewards in the same order, even with no "
                "samples for them, and a combination must not raise before it calls one that needs groups."
            )
        self.has_stopped = False
        return [pickle.loads(reply) for _, reply in replies]


_gloo_group: _GlooGroup | None = None


def trainer_ranks() -> Ranks:
    """Return the ranks for a new call of the trainer's. The call must end with `finish` or `announce`."""
    global _gloo_group
    distributed = _distributed()
    if not distributed or distributed.get_world_size() == 1:
        return Ranks()
    if _gloo_group is None or _gloo_group.world() is not distributed.group.WORLD:
        _gloo_group = _GlooGroup(distributed)
    _gloo_group.has_stopped = False
    return Ranks(_gloo_group.rank, _gloo_group.size, _gloo_group)


def process_rank() -> int:
    """Return this process's rank in its job, or 0."""
    distributed = _distributed()
    if distributed:
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def process_count() -> int:
    """Return the number of ranks in this process's job, or 1."""
    distributed = _distributed()
    return int(distributed.get_world_size()) if distributed else 1


def _distributed() -> Any:
    # A trainer has imported torch already, and the base install has none.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def _timeout() -> timedelta:
    seconds = os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT_SECONDS
    with suppress(ValueError, OverflowError):
        if float(seconds) > 0:
            return timedelta(seconds=float(seconds))
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {seconds!r}")
