"""`@as_reward`: a reward from a function of one sample."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any, overload

from pydantic import PositiveFloat, PositiveInt

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import RewardError
from rl_rewards.runtime.loop import as_ordinary, cancels_this_task
from rl_rewards.runtime.threads import ThreadLimit

Function = Callable[[Sample], Any]

_ASYNC_CONCURRENCY = 256


@settings
class FunctionReward(Reward):
    scope = "sample"

    function: Function
    timeout: PositiveFloat | None = 600
    concurrency: PositiveInt | None = None
    needs_reference: bool = False
    parts: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.name = self.name or getattr(getattr(self.function, "func", self.function), "__name__", None)
        self.__doc__ = self.function.__doc__

    @property
    def traits(self) -> Traits:
        return Traits(needs_reference=self.needs_reference or None, parts=self.parts, per_caller=True)

    @property
    def _is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    @cached_property
    def _limits(self) -> dict[asyncio.AbstractEventLoop, tuple[asyncio.Semaphore, ThreadLimit]]:
        return {}  # shared by calls that overlap

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        is_async = self._is_async
        # A plain function gets one sample at a time by default: it may not be thread-safe.
        concurrency = self.concurrency or (_ASYNC_CONCURRENCY if is_async else 1)
        slots, threads = self._limits.setdefault(
            asyncio.get_running_loop(),
            (asyncio.Semaphore(concurrency), ThreadLimit(concurrency, strict=self.concurrency is not None)),
        )
        waiting = enumerate(samples)
        scores: dict[int, Score] = {}

        async def work() -> None:
            for position, sample in waiting:
                try:
                    async with slots:
                        thread = None if is_async else await threads.start(self.function, sample)
                        scores[position] = await asyncio.wait_for(self._call(sample, thread), self.timeout)
                except asyncio.TimeoutError:
                    scores[position] = Score.failed(f"no result within {self.timeout:g} s; see `timeout`")
                except RewardError as stuck:
                    scores[position] = Score.failed(stuck)

        await asyncio.gather(*(work() for _ in range(min(concurrency, len(samples)))))
        return [scores[position] for position in range(len(samples))]

    async def _call(self, sample: Sample, thread: Awaitable[Any] | None) -> Score:
        try:
            result = self.function(sample) if thread is None else await thread
            return Score.of(await result if inspect.isawaitable(result) else result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if cancels_this_task(error):
                raise
            return Score.failed(as_ordinary(error))

    def __getstate__(self) -> dict[str, Any]:
        # Pickle finds a function by its name, and the decorator has bound that name to a reward.
        module = sys.modules.get(getattr(self.function, "__module__", ""))
        bound = getattr(module, getattr(self.function, "__qualname__", ""), None)
        if isinstance(bound, FunctionReward) and bound.function is self.function:
            self.function.__qualname__ += ".function"
        return super().__getstate__()


@overload
def as_reward(function: Function, /, **options: Any) -> Reward: ...
@overload
def as_reward(**options: Any) -> Callable[[Function], Reward]: ...
def as_reward(function: Function | None = None, /, **options: Any) -> Reward | Callable[[Function], Reward]:
    """Make a reward of a plain or async function from a `Sample` to a number, a `Score` or None (skip).

    Options: `name`, `reference_column`, `prefill`, `needs_reference`, `parts` (the names of its scores'),
    `timeout` (seconds a sample) and `concurrency`.
    """
    if function is None:
        return lambda function: FunctionReward(function, **options)
    return FunctionReward(function, **options)
