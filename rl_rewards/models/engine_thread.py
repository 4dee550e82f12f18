"""Runs an engine on a dedicated thread.

torch keeps autocast, grad mode and the current GPU per thread, so the trainer and the engine do not
affect each other. The thread also serialises calls that come from several threads.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal

from rl_rewards.errors import RewardError
from rl_rewards.models.engines import engine_class
from rl_rewards.models.engines.base import Engine, EngineOptions
from rl_rewards.models.network import Network
from rl_rewards.runtime.loop import Worker, run_sync

EngineMethod = Literal["score", "logprobs", "generate"]


class EngineThread:
    """Owns an engine that stays on its device. The subclasses in `colocate` free the GPU between calls."""

    def __init__(self, engine_name: str, load_network: Callable[[], Network], options: EngineOptions) -> None:
        self.engine_name = engine_name
        self.load_network = load_network
        self.options = options
        self.engine: Engine | None = None
        self._worker = Worker()

    def start(self) -> None:
        """Load the engine, and block until it is ready."""
        run_sync(self._worker.run(self._load))

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """Keep the engine available for the calls of one batch. Enter it even if the batch is empty."""
        yield

    async def call(self, method: EngineMethod, inputs: Sequence[Any], *arguments: Any) -> list[Any]:
        """Run the named method of the engine, and return one result for each input."""
        if not inputs:
            return []
        return await self._worker.run(self._call, method, inputs, *arguments)

    def close(self) -> None:
        """Interrupt any running call, free the engine and end the thread."""
        engine = self.engine
        if engine:
            engine.interrupt()
        try:
            run_sync(self._worker.run(self._unload))
        finally:
            self._worker.stop()

    # The methods below run on the engine's thread.

    def _load(self) -> None:
        self.engine = engine_class(self.engine_name)(self.load_network(), self.options)

    def _call(self, method: EngineMethod, *arguments: Any) -> list[Any]:
        if self.engine is None:
            raise RewardError("the reward was closed during the call")
        return getattr(self.engine, method)(*arguments)

    def _unload(self) -> None:
        engine = self.engine
        self.engine = None
        if engine:
            engine.close()
