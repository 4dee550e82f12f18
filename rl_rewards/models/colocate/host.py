"""An engine that is on the GPU only during a call."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from rl_rewards.core.call import current_ranks
from rl_rewards.models.host import Host, Method
from rl_rewards.runtime.process import PerProcess

logger = logging.getLogger(__package__)

# Held by the one colocated engine of this process that is loading or awake. The tree orders the rewards
# of one call; this orders calls from different threads.
_gpu = PerProcess(threading.Lock)


class ColocatedHost(Host):
    """Wakes its engine for the first inputs of a batch, so a batch with none costs nothing."""

    _seconds: dict[str, float] | None = None  # while the engine is awake, what it has spent on what
    last_seconds: Mapping[str, float] = {}  # the same, for the last time that it was

    def load(self) -> None:
        with _gpu.value:
            super().load()

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        await current_ranks().wait_for_turn()
        while not _gpu.value.acquire(blocking=False):  # a blocked thread could not be cancelled
            await asyncio.sleep(0.005)
        try:
            yield
        finally:
            # A cancelled caller waits too, or the trainer would get back a GPU that is still in use.
            ending = asyncio.ensure_future(self._end_turn())
            try:
                await asyncio.shield(ending)
            except asyncio.CancelledError:
                await asyncio.wait([ending])
                raise

    async def _end_turn(self) -> None:
        try:
            await self.worker.run(self._sleep)  # the thread's jobs run in order, so this drains them
        finally:
            _gpu.value.release()

    def _call(self, method: Method, *arguments: Any) -> list[Any]:
        if self._seconds is None and self.engine:
            self._seconds = {"wake": 0.0, "score": 0.0, "sleep": 0.0}
            self._timed("wake", self.engine.wake)
        return self._timed("score", super()._call, method, *arguments)

    def _sleep(self) -> None:
        if self._seconds is None or not self.engine:
            return
        try:
            self._timed("sleep", self.engine.sleep)
            spent = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in self._seconds.items())
            logger.info("Colocated %s engine: %s", self.engine_name, spent)
        finally:
            self.last_seconds, self._seconds = self._seconds, None

    def _timed(self, stage: str, function: Any, *arguments: Any) -> Any:
        started = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            if self._seconds:
                self._seconds[stage] += time.perf_counter() - started
