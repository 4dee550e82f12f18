"""Scoring with a function of a whole batch, such that an answer which stalls or breaks it harms no other."""

import asyncio
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.core.trainer_logs import TrainerLogs
from rl_rewards.errors import RewardError, describe, excerpt
from rl_rewards.rewards.functions import trl_style
from rl_rewards.rewards.functions.runner import Overdue, Returned, Runner
from rl_rewards.rewards.functions.shapes import Shape, is_wrong_shape, shapes_to_try
from rl_rewards.rewards.functions.signatures import Parameters

SUSPECT_AFTER = 0.25  # of the timeout: then a batch's samples are also tried alone, to find one that stalls
_STALLED = "the function stalls on this batch, though on none of its samples alone"


class SampleResult(NamedTuple):
    returned: Returned
    logs: TrainerLogs  # of the call that gave it
    place: int  # the sample's position in that call


class Batches:
    def __init__(
        self,
        function: Callable[..., Any],
        runner: Runner,
        timeout: float | None,
        shape: Shape | None,
        reference_column: str | None,
    ) -> None:
        self._function, self._runner, self._timeout = function, runner, timeout
        self._parameters, self._reference_column = Parameters(function), reference_column
        self._given_shape = shape
        self._proven: dict[tuple[Shape | None, ...], Shape | None] = {}  # the one of these that has worked

    async def score(self, samples: Sequence[Sample]) -> list[SampleResult]:
        async with self._runner.slot():
            returned, culprits = await self._call_finding_culprits(samples)
        values, logs = returned.value or ([None] * len(samples), TrainerLogs())
        results = {position: SampleResult(alone, TrainerLogs(), 0) for position, alone in culprits.items()}
        for place, position in enumerate(p for p in range(len(samples)) if p not in culprits):
            results[position] = SampleResult(Returned(values[place], returned.error), logs, place)
        return [results[position] for position in range(len(samples))]

    async def _call_finding_culprits(self, samples: Sequence[Sample]) -> tuple[Returned, dict[int, Returned]]:
        """The result for all but the culprits, which raise or stall alone; and theirs, by position.

        The others are scored together, since the function may compare them.
        """
        if len(samples) == 1:
            return await self._call(samples, self._timeout), {}
        if self._runner.is_strict:  # nothing may run beside it
            return _blameless(await self._call(samples, self._timeout)), {}
        began = time.monotonic()
        whole = asyncio.ensure_future(self._call(samples, None))
        culprits: dict[int, Returned] = {}
        try:
            await asyncio.wait([whole], timeout=self._timeout and SUSPECT_AFTER * self._timeout)
            is_slow = not whole.done()
            for position, sample in enumerate(samples):
                if whole.done() and not whole.result().error:
                    break
                if (alone := await self._call([sample], self._timeout, beside=is_slow)).error:
                    culprits[position] = alone
            # The samples together should take no longer than they just did one by one.
            limit = self._timeout and self._timeout + time.monotonic() - began
            if not any(isinstance(alone.error, Overdue) for alone in culprits.values()):
                await asyncio.wait([whole], timeout=limit)
            together = whole.result() if whole.done() else Returned(error=RewardError(_STALLED))
        finally:
            whole.cancel()
        if not (together.error and culprits):  # a function that compares may raise for any sample alone
            return together, {}
        rest = [sample for position, sample in enumerate(samples) if position not in culprits]
        return _blameless(await self._call(rest, limit, beside=is_slow)) if rest else Returned(), culprits

    async def _call(self, samples: Sequence[Sample], timeout: float | None, beside: bool = False) -> Returned:
        async def call_with(shape: Shape | None) -> Returned:
            given = trl_style.keywords(samples, self._parameters, shape, self._reference_column)
            return _checked(await self._runner.call(given, timeout, beside), len(samples))

        if self._given_shape:
            return await call_with(self._given_shape)
        shapes = shapes_to_try(self._function, self._parameters, samples[0])
        if shapes in self._proven:
            return await call_with(self._proven[shapes])
        first = await call_with(shapes[0])
        if not first.error:
            self._proven[shapes] = shapes[0]
        elif len(shapes) > 1 and is_wrong_shape(first.error, shapes[1]):
            if (second := await call_with(shapes[1])).error:
                return first
            self._proven[shapes] = shapes[1]
            warnings.warn(
                f"'{self._runner.name}' is given its completions as {shapes[1]} from now on, since it raised "
                f"{describe(first.error)}. Set shape='text' or shape='messages' to say which it reads.",
                stacklevel=1,
            )
            return second
        return first


def _blameless(returned: Returned) -> Returned:
    """A batch's timeout is not any one answer's doing, so `on_timeout` must not apply."""
    return (
        Returned(error=RewardError(str(returned.error))) if isinstance(returned.error, Overdue) else returned
    )


def _checked(returned: Returned, count: int) -> Returned:
    if returned.error or (isinstance(values := returned.value[0], list | tuple) and len(values) == count):
        return returned
    return Returned(error=RewardError(f"the function returned {excerpt(values, 80)} for {count} samples"))
