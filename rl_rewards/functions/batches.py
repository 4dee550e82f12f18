"""Scoring with a function of a whole batch, such that an answer which stalls or breaks it harms no other."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.core.trainer_logs import TrainerLogs
from rl_rewards.errors import RewardError, describe, excerpt
from rl_rewards.functions import trl_style
from rl_rewards.functions.runner import Overdue, Returned, Runner
from rl_rewards.functions.signatures import Parameters
from rl_rewards.functions.trl_style import Shape

_SUSPICION = 0.25  # of the timeout: then a batch's samples are also tried alone, to find one that stalls
_STALLED = "the function stalls on this batch, though on none of its samples alone"
_OF_WRONG_SHAPE = ("TypeError", "AttributeError", "KeyError")  # by name: they may be from another process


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
        self._shapes: dict[bool, Shape | None] = {}  # the one that has worked, for text and for messages

    async def score(self, samples: Sequence[Sample]) -> list[tuple[Returned, TrainerLogs, int]]:
        """For each sample its result, what the call that gave it logged, and its place in that call."""
        async with self._runner.slot():
            returned, culprits = await self._call_finding_culprits(samples)
        rest = iter(range(len(samples)))
        values, logs = returned.value or ([None] * len(samples), TrainerLogs())
        results = []
        for position in range(len(samples)):
            if position in culprits:
                results.append((culprits[position], TrainerLogs(), 0))
            else:
                place = next(rest)
                results.append((Returned(values[place], returned.error), logs, place))
        return results

    async def _call_finding_culprits(self, samples: Sequence[Sample]) -> tuple[Returned, dict[int, Returned]]:
        """The result for all that pass alone. They are scored together, since the function may compare."""
        if len(samples) == 1:
            return await self._call(samples, self._timeout), {}
        if self._runner.is_strict:  # nothing may run beside it
            return _blameless(await self._call(samples, self._timeout)), {}
        began = time.monotonic()
        whole = asyncio.ensure_future(self._call(samples, None))
        culprits: dict[int, Returned] = {}
        try:
            await asyncio.wait([whole], timeout=self._timeout and _SUSPICION * self._timeout)
            for position, sample in enumerate(samples):
                if whole.done() and not whole.cancelled() and not whole.result().error:
                    return whole.result(), {}
                if (alone := await self._call([sample], self._timeout, beside=True)).error:
                    culprits[position] = alone
                    whole.cancel()
            # Each of the rest has passed alone, so together they should take no longer than that did.
            limit = self._timeout and self._timeout + time.monotonic() - began
            if not culprits:
                await asyncio.wait([whole], timeout=limit)
                return whole.result() if whole.done() else Returned(error=RewardError(_STALLED)), {}
        finally:
            whole.cancel()
        rest = [sample for position, sample in enumerate(samples) if position not in culprits]
        return _blameless(await self._call(rest, limit, beside=True)) if rest else Returned(), culprits

    async def _call(self, samples: Sequence[Sample], timeout: float | None, beside: bool = False) -> Returned:
        has_text = isinstance(samples[0].completion, str)
        if self._given_shape or has_text in self._shapes:
            shapes = [self._given_shape or self._shapes[has_text]]
        else:
            shapes = trl_style.shapes_to_try(self._function, self._parameters, samples[0])
        failures = []
        for shape in shapes:
            given = trl_style.keywords(samples, self._parameters, shape, self._reference_column)
            returned = _checked(await self._runner.call(given, timeout, beside), len(samples))
            if not returned.error:
                self._shapes[has_text] = shape
            if not (returned.error and describe(returned.error).startswith(_OF_WRONG_SHAPE)):
                return returned
            failures.append(returned)
        return failures[0]


def _blameless(returned: Returned) -> Returned:
    """A batch's timeout cannot be laid at any one answer's door, so `on_timeout` must not apply."""
    return (
        Returned(error=RewardError(str(returned.error))) if isinstance(returned.error, Overdue) else returned
    )


def _checked(returned: Returned, count: int) -> Returned:
    if returned.error or (isinstance(values := returned.value[0], list | tuple) and len(values) == count):
        return returned
    return Returned(error=RewardError(f"the function returned {excerpt(values, 80)} for {count} samples"))
