"""A limit on threads that counts those whose caller has given up, since Python cannot stop them."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from rl_rewards.errors import RewardError
from rl_rewards.runtime.loop import in_thread

GRACE_SECONDS = 5.0  # an abandoned thread that runs on for longer is taken to be stuck


class ThreadLimit:
    """Use it from one event loop.

    When every thread is stuck, a `strict` limit raises. Any other stops counting them, and lets calls in.
    """

    def __init__(self, most: int, strict: bool) -> None:
        self._most, self._strict = most, strict
        self._stuck_from: dict[asyncio.Task[Any], float] = {}  # when each call will count as stuck

    async def start(self, function: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        """Wait for room, and start the call. Cancelling the result abandons it."""
        while len(self._stuck_from) >= self._most:
            if time.monotonic() < max(self._stuck_from.values()):
                await asyncio.wait(
                    self._stuck_from, timeout=GRACE_SECONDS / 10, return_when=asyncio.FIRST_COMPLETED
                )
            elif self._strict:
                raise RewardError(
                    f"an earlier call is stuck, and concurrency={self._most} lets no other run beside it"
                )
            else:
                self._stuck_from.clear()
        call = asyncio.create_task(in_thread(function, *args))
        self._stuck_from[call] = math.inf
        call.add_done_callback(self._forget)
        result = asyncio.shield(call)
        result.add_done_callback(lambda _: self._abandon(call))
        return result

    def _abandon(self, call: asyncio.Task[Any]) -> None:
        if call in self._stuck_from:
            self._stuck_from[call] = time.monotonic() + GRACE_SECONDS

    def _forget(self, call: asyncio.Task[Any]) -> None:
        self._stuck_from.pop(call, None)
        if not call.cancelled():
            call.exception()  # or asyncio would print an error that came too late
