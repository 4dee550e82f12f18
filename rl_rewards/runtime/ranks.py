"""Talking to the trainer's other ranks, in the same order on each.

Every exchange is an all-gather on a private gloo group, and every call ends with one. A rank that
hits an error sends that in place of its next message. The others meet it at whichever exchange they
have reached, so all stop together and none is left waiting.
"""

import asyncio
import contextvars
import os
import pickle
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from rl_rewards.errors import FatalError, UsageError, describe
from rl_rewards.runtime.loop import Worker

T = TypeVar("T")

TIMEOUT_VARIABLE = "RL_REWARDS_RANK_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 1800


_Ending = asyncio.Future[Exception | None]


class _Turn(NamedTuple):
    place: str  # of the reward in its tree
    ahead: tuple[_Ending, ...]
    inside: list[_Ending]  # the turns of the rewards that it has called


class Ranks:
    """The processes that share this call. Outside a trainer's call, that is this one alone."""

    rank = 0
    size = 1

    async def all_gather(self, message: T) -> list[T]:
        """Every rank's message, in rank order. Only a reward that `takes_turns` may call it."""
        return [message]

    async def finish(self, message: T) -> list[T]:
        """The call's last `all_gather`."""
        return [message]


class _TrainerRanks(Ranks):
    def __init__(self, distributed: Any) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        # Weakly, so that `destroy_process_group` ends gloo's threads. Left running, they can abort the exit.
        self.world = weakref.ref(distributed.group.WORLD)
        self._group: Callable[[], Any] = lambda: None
        self.stopped = False
        self._distributed = distributed
        self._timeout = _timeout()
        self._worker = Worker()

    async def all_gather(self, message: T) -> list[T]:
        await wait_for_turn()
        return await self._worker.run(self._exchange, f"step {_turn.get().place}", message)

    async def finish(self, message: T) -> list[T]:
        return await self._worker.run(self._exchange, "finish", message)

    async def announce(self, error: Exception) -> None:
        with suppress(FatalError):
            await self._worker.run(self._exchange, "error", describe(error))

    def _exchange(self, kind: str, message: Any) -> list[Any]:
        if self.stopped:
            raise FatalError("another rank has stopped")
        try:
            pickled = pickle.dumps(message)  # first, so that the others can still be told of a failure
        except Exception as error:
            raise UsageError(f"a split group cannot be sent to another rank: {describe(error)}") from error
        self.stopped = True  # until this exchange proves otherwise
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
        self.stopped = False
        return [pickle.loads(reply) for _, reply in replies]


_ALONE = Ranks()
_trainer_ranks: _TrainerRanks | None = None
_current = contextvars.ContextVar("ranks", default=_ALONE)
_turn: contextvars.ContextVar[_Turn] = contextvars.ContextVar("turn")


def current_ranks() -> Ranks:
    return _current.get()


@asynccontextmanager
async def with_ranks(join: bool) -> AsyncIterator[Ranks]:
    """Run a block alone, or with the trainer's ranks, which then hear of any error in it.

    A block that joins must end with `finish`, to hear of theirs.
    """
    trainer = _find_trainer_ranks() if join else None
    token, turn = _current.set(trainer or _ALONE), _turn.set(_Turn("", (), []))
    try:
        yield _current.get()
    except Exception as error:
        if trainer:
            await trainer.announce(error)
        raise
    finally:
        _current.reset(token)
        _turn.reset(turn)


@contextmanager
def take_turn(place: str) -> Iterator[None]:
    """Queue a block behind those that began before it. It runs on until it calls `wait_for_turn`."""
    outer = _turn.get()
    ending: _Ending = asyncio.get_running_loop().create_future()
    token = _turn.set(_Turn(place, (*outer.ahead, *outer.inside), []))
    outer.inside.append(ending)
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
        raise
    finally:
        ending.set_result(failure)
        _turn.reset(token)


async def wait_for_turn() -> None:
    for ending in _turn.get().ahead:
        if error := await asyncio.shield(ending):
            raise error  # the other ranks are still at that reward, and must hear of it there


def process_rank() -> int:
    """This process's rank in its job, or 0."""
    if distributed := _distributed():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _distributed() -> Any:
    distributed = sys.modules.get("torch.distributed")  # a trainer has imported it; we must not
    return (
        distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def _find_trainer_ranks() -> _TrainerRanks | None:
    global _trainer_ranks
    distributed = _distributed()
    if not distributed or distributed.get_world_size() == 1:
        return None
    if _trainer_ranks is None or _trainer_ranks.world() is not distributed.group.WORLD:
        _trainer_ranks = _TrainerRanks(distributed)
    _trainer_ranks.stopped = False
    return _trainer_ranks


def _timeout() -> timedelta:
    seconds = os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT_SECONDS
    with suppress(ValueError, OverflowError):
        if float(seconds) > 0:
            return timedelta(seconds=float(seconds))
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {seconds!r}")
