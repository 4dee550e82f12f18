"""Keeps an engine on one thread of its own.

The trainer's autocast, grad mode and current GPU belong to its thread, so neither side sees the
other's, and calls from many threads reach the engine one at a time.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal

from rl_rewards.errors import RewardError
from rl_rewards.models.engines import engine_class
from rl_rewards.models.engines.base import Engine, EngineOptions
from rl_rewards.models.network import Network
from rl_rewards.runtime.loop import Worker, run_sync

Method = Literal["score", "logprobs", "generate"]


class Host:
    """An engine that stays where it was loaded. Colocation subclasses it."""

    def __init__(self, engine_name: str, network: Callable[[], Network], options: EngineOptions) -> None:
        self.engine_name = engine_name
        self.network = network
        self.options = options
        self.engine: Engine | None = None
        self.worker = Worker()

    def start(self) -> None:
        run_sync(self.worker.run(self.load))

    def load(self) -> None:
        """Runs on the engine's thread."""
        self.engine = engine_class(self.engine_name)(self.network(), self.options)

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """Goes around all the `call`s for one batch, even a batch of no samples."""
        yield

    async def call(self, method: Method, inputs: Sequence[Any], *arguments: Any) -> list[Any]:
        """Call the engine's method of that name."""
        return await self.worker.run(self._call, method, inputs, *arguments) if inputs else []

    def close(self) -> None:
        if engine := self.engine:
            engine.interrupt()
        try:
            run_sync(self.worker.run(self._unload))
        finally:
            self.worker.stop()

    def _call(self, method: Method, *arguments: Any) -> list[Any]:
        if self.engine is None:
            raise RewardError("the reward was closed during the call")
        return getattr(self.engine, method)(*arguments)

    def _unload(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            engine.close()
