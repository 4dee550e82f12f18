"""`as_reward`: a reward from a user's function."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from functools import cached_property, partial
from itertools import chain
from typing import Any, overload

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.trainer_logs import TrainerLogs, current_logs
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import Scope
from rl_rewards.errors import UsageError
from rl_rewards.rewards.functions import trl_style, verl_style
from rl_rewards.rewards.functions.batches import Batches, SampleResult
from rl_rewards.rewards.functions.runner import Overdue, Returned, Runner
from rl_rewards.rewards.functions.shapes import Shape
from rl_rewards.rewards.functions.signatures import Parameters, Style
from rl_rewards.runtime.groups import split_groups
from rl_rewards.runtime.loop import together

Function = Callable[..., Any]


@settings
class FunctionReward(Reward):
    """What `as_reward` makes. That describes the settings."""

    function: Function
    timeout: PositiveFloat | None = 600
    concurrency: PositiveInt | None = None
    needs_reference: bool = False
    _: KW_ONLY
    parts: Sequence[str] | None = None
    style: Style = "sample"
    processes: NonNegativeInt = 0
    on_timeout: float | None = None
    batch: Scope | None = None
    shape: Shape | None = None

    def __post_init__(self) -> None:
        self.name = self.name or getattr(getattr(self.function, "func", self.function), "__name__", None)
        self.__doc__ = self.function.__doc__
        self._parameters.refuse_other_style(self.name or "the function", self.style)
        if self.style != "trl" and (self.batch or self.shape):
            raise UsageError("as_reward: batch and shape are for style='trl'")
        if self.processes and self.concurrency:
            raise UsageError(
                "as_reward: each of the processes takes one call at a time, so leave concurrency out"
            )

    @property
    def scope(self) -> Scope:
        return self.batch or ("call" if self.style == "trl" else "sample")

    @property
    def traits(self) -> Traits:
        is_trl = self.style == "trl"
        reads_reference = self.style == "verl" and "ground_truth" in self._parameters.required
        return Traits(
            needs_reference=self.needs_reference or reads_reference or None,
            needs_token_ids=is_trl and "completion_ids" in self._parameters.required,
            keeps_columns=is_trl,
            parts=self.parts,
            per_caller=not is_trl,
        )

    @cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.function)

    @cached_property
    def _runner(self) -> Runner:
        self._make_findable()
        callers = {"trl": partial(trl_style.call, self.function), "verl": partial(_by_keyword, self.function)}
        is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        return Runner(
            callers.get(self.style, self.function),
            name=self.__name__,
            is_async=is_async,
            concurrency=self.concurrency,
            processes=self.processes,
            timeouts_are_scored=self.on_timeout is not None,
            warns_of_signal=self.style == "sample",
        )

    @cached_property
    def _batches(self) -> Batches:
        return Batches(self.function, self._runner, self.timeout, self.shape, self.reference_column)

    def setup(self) -> None:
        try:
            self._runner.start()
        except BaseException:
            self.teardown()
            raise

    def teardown(self) -> None:
        vars(self).pop("_batches", None)
        if runner := vars(self).pop("_runner", None):
            runner.close()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        if self.style == "trl":
            return await self._score_in_batches(samples)
        runner, waiting = self._runner, enumerate(samples)
        scores: dict[int, Score] = {}

        async def work() -> None:
            for position, sample in waiting:
                argument = verl_style.keywords(sample, self._parameters) if self.style == "verl" else sample
                async with runner.slot():
                    scores[position] = self._score(await runner.call(argument, self.timeout))

        await together(work() for _ in range(min(runner.concurrency, len(samples))))
        return [scores[position] for position in range(len(samples))]

    async def _score_in_batches(self, samples: Sequence[Sample]) -> list[Score]:
        shares = self._shares(samples)
        done = await together(self._batches.score([samples[i] for i in share]) for share in shares)
        by_position = dict(zip(chain(*shares), chain(*done), strict=True))
        results = [by_position[position] for position in range(len(samples))]
        if trainer_logs := current_logs.get():
            _gather_logs(trainer_logs, results)
        return [self._score(result.returned) for result in results]

    def _shares(self, samples: Sequence[Sample]) -> list[list[int]]:
        """The positions for each call: one call a process, and apart for text and for messages.

        A prompt's samples stay together, unless `batch` lets them part.
        """
        keys = range(len(samples)) if self.batch == "sample" else [digest(s.prompt) for s in samples]
        groups = split_groups(keys)
        count = 1 if self.batch in ("call", "group") else min(self.processes or 1, len(groups))
        process_of = {position: number % count for number, group in enumerate(groups) for position in group}
        return split_groups((process_of[p], isinstance(s.completion, str)) for p, s in enumerate(samples))

    def _score(self, returned: Returned) -> Score:
        if isinstance(returned.error, Overdue) and self.on_timeout is not None:
            return Score(self.on_timeout, reason=f"no result within {self.timeout:g} s")
        if returned.error:
            return Score.failed(returned.error)
        return verl_style.score(returned.value) if self.style == "verl" else Score.of(returned.value)

    def _make_findable(self) -> None:
        """Pickle finds a function by its name, and the decorator has bound that name to a reward."""
        module = sys.modules.get(getattr(self.function, "__module__", ""))
        bound = getattr(module, getattr(self.function, "__qualname__", ""), None)
        if isinstance(bound, FunctionReward) and bound.function is self.function:
            self.function.__qualname__ += ".function"

    def __getstate__(self) -> dict[str, Any]:
        self._make_findable()
        return super().__getstate__()


def _by_keyword(function: Function, keywords: dict[str, Any]) -> Any:
    return function(**keywords)


def _gather_logs(into: TrainerLogs, results: Sequence[SampleResult]) -> None:
    """Join what the function logged in each of its calls, as if it had been called once."""
    calls = dict.fromkeys(result.logs for result in results)
    into.metrics += [metric for logs in calls for metric in logs.metrics]
    for column in {column for logs in calls for column in logs.extras}:
        cells = ((result.logs.extras.get(column, ()), result.place) for result in results)
        into.extras[column] = [values[place] if place < len(values) else None for values, place in cells]


@overload
def as_reward(function: Function, /, **options: Any) -> Reward: ...
@overload
def as_reward(**options: Any) -> Callable[[Function], Reward]: ...
def as_reward(function: Function | None = None, /, **options: Any) -> Reward | Callable[[Function], Reward]:
    """Make a reward of your own function, plain or async. It also works as a decorator.

    The function takes a `Sample` and returns a number, a `Score`, or None to skip the sample. If it raises,
    that sample has failed. With `style`, it can be a function written for TRL or verl instead.

    Args:
        function: The function.
        **options: `name`, `reference_column` and `prefill`, as for any `Reward`, and those below.

    Keyword Args:
        style: "sample" (the default), "trl" for `function(prompts, completions, **columns)`, or "verl" for
            `function(data_source, solution_str, ground_truth, extra_info)`.
        timeout: Seconds for one sample, after which it has failed. The default is 600; None waits for ever.
        on_timeout: The score of a sample that times out, if that is the policy's doing and no failure.
            Once a call has stalled, a plain function moves to a worker process; `processes` starts it there.
        processes: Run it in this many worker processes. Unlike a thread, one that stalls can be killed.
        concurrency: Calls in progress at once in this process. The default is 1, or 256 if it is async.
        needs_reference: Make a missing reference column an error.
        parts: The names in its scores' `parts`, so that trainers log them from the first step.
        batch: With "trl", what the function is given at once: all of one "call" (the default), one whole
            "group", or any "sample"s, which lets a server merge requests.
        shape: With "trl", whether it reads completions as "text" or as "messages". By default it gets them
            as a trainer passed them, and from a file or a server as its code seems to expect.

    Example:
        >>> from rl_rewards import as_reward
        >>> @as_reward
        ... def no_apology(sample):
        ...     return "sorry" not in sample.final_text.lower()
        >>> no_apology(prompts=["Hi", "Hi"], completions=["Hello", "Sorry!"])
        [1.0, 0.0]
        >>> def exact(completions, answer, **kwargs):
        ...     return [float(text == right) for text, right in zip(completions, answer)]
        >>> as_reward(exact, style="trl")(prompts=["2 + 2?"], completions=["4"], answer=["4"])
        [1.0]
    """
    if function is None:
        return lambda function: FunctionReward(function, **options)
    return FunctionReward(function, **options)
