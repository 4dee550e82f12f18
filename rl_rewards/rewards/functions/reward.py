"""`as_reward`: a reward from a user's function."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cached_property, partial
from typing import Any, overload

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rl_rewards.core.call import current_call
from rl_rewards.core.check import Check
from rl_rewards.core.groups import digest, split_groups
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Scope, Traits
from rl_rewards.core.tree import Node
from rl_rewards.errors import UsageError
from rl_rewards.rewards.functions.runner import CallResult, FunctionTimeout, Runner
from rl_rewards.rewards.functions.styles import (
    Parameters,
    Style,
    call_verl_function,
    verl_keywords,
    verl_score,
)
from rl_rewards.rewards.functions.trl_style import (
    SampleResult,
    Shape,
    TrlFunction,
    call_trl_function,
    merge_logs,
)
from rl_rewards.runtime.loop import together

Function = Callable[..., Any]

_SET_SHAPE = (
    """Set shape="messages" if it reads completion[0]["content"], or shape="text" if it reads strings."""
)


@settings
class FunctionReward(Reward):
    """The reward that `as_reward` makes. The settings are described there."""

    function: Function
    timeout: PositiveFloat | None = 600
    concurrency: PositiveInt | None = None
    needs_reference: bool | None = None
    _: KW_ONLY
    parts: Sequence[str] | None = None
    style: Style = "sample"
    processes: NonNegativeInt = 0
    on_timeout: float | None = None
    batch: Scope | None = None
    shape: Shape | None = None

    def __post_init__(self) -> None:
        unwrapped = getattr(self.function, "func", self.function)  # A `partial` has no name of its own.
        self.name = self.name or getattr(unwrapped, "__name__", None)
        self.__doc__ = self.function.__doc__
        self._parameters.check_style(self.name or "the function", self.style)
        if self.style != "trl" and (self.batch or self.shape):
            raise UsageError("as_reward: batch and shape are for style='trl'")
        if self.processes and self.concurrency:
            raise UsageError(
                "as_reward: each of the processes takes one call at a time, so leave concurrency out"
            )
        if self.concurrency and self._needs_process:
            raise UsageError(
                "as_reward: on_timeout cannot be used with threads, since one that stalls can make the "
                f"others time out too. Set processes={self.concurrency} in place of concurrency."
            )

    @property
    def scope(self) -> Scope:
        return self.batch or ("call" if self.style == "trl" else "sample")

    @property
    def traits(self) -> Traits:
        is_trl = self.style == "trl"
        needs_reference = self.needs_reference
        if self.style == "verl" and "ground_truth" in self._parameters.required:
            needs_reference = True
        return Traits(
            needs_reference=needs_reference,
            needs_prefill=self.style == "sample",  # Another trainer's function gets the text as it is.
            needs_token_ids=is_trl and "completion_ids" in self._parameters.required,
            keeps_columns=is_trl,
            parts=self.parts,
            per_caller=not is_trl,
        )

    @property
    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(
            type(self.function).__call__
        )

    @property
    def _needs_process(self) -> bool:
        """A stalled thread cannot be stopped, and may hold a lock that makes right answers time out too."""
        return self.on_timeout is not None and self.timeout is not None and not self._is_async

    @cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.function)

    @cached_property
    def _runner(self) -> Runner:
        self._make_picklable()
        function = self.function
        if self.style != "sample":
            function = partial(call_trl_function if self.style == "trl" else call_verl_function, function)
        return Runner(
            function,
            name=self.__name__,
            is_async=self._is_async,
            concurrency=self.concurrency,
            processes=self.processes or (1 if self._needs_process else 0),
            warns_of_signal=self.style == "sample",
        )

    def setup(self) -> None:
        try:
            self._runner.start()
        except BaseException:
            self.teardown()
            raise

    def teardown(self) -> None:
        if runner := vars(self).pop("_runner", None):
            runner.close()

    def self_check(self) -> Iterator[Check]:
        if self.style == "trl" and self.shape is None:
            yield Check("shape", f"not set, so only TRL can call this function. {_SET_SHAPE}")

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        if self.style == "trl":
            return await self._score_batches(samples)
        runner = self._runner
        # An environment was made on the trainer's thread, and may hold what no other thread can use.
        has_environments = any(sample.environment is not None for sample in samples)
        thread = runner.runs_on(current_call.get().callers_thread) if has_environments else None
        waiting = enumerate(samples)  # The workers share this iterator, so each sample is taken once.
        scores: dict[int, Score] = {}

        async def work() -> None:
            for position, sample in waiting:
                argument = verl_keywords(sample, self._parameters) if self.style == "verl" else sample
                async with runner.slot():
                    scores[position] = self._as_score(
                        await runner.call(argument, self.timeout, callers_thread=thread)
                    )

        await together(work() for _ in range(min(runner.concurrency, len(samples))))
        return [scores[position] for position in range(len(samples))]

    async def _score_batches(self, samples: Sequence[Sample]) -> list[Score]:
        call = current_call.get()
        if self.shape is None and not call.is_trl_call:
            raise _unknown_shape(self.__name__)
        thread = self._runner.runs_on(call.callers_thread)
        function = TrlFunction(
            self._runner, self._parameters, self.timeout, self.shape, self.reference_column, thread
        )
        batches = self._split_into_batches(samples)
        batch_results = await together(function.score([samples[i] for i in batch]) for batch in batches)

        by_position: dict[int, SampleResult] = {}
        for batch, batch_result in zip(batches, batch_results, strict=True):
            by_position.update(zip(batch, batch_result, strict=True))
        results = [by_position[position] for position in range(len(samples))]
        if call.trainer_logs:
            merge_logs(call.trainer_logs, results)
        return [self._as_score(item.result) for item in results]

    def _split_into_batches(self, samples: Sequence[Sample]) -> list[list[int]]:
        """Return each process's positions. A prompt's samples stay together unless `batch` is "sample"."""
        count = 1 if self.batch in ("call", "group") else self.processes or 1
        if count == 1:
            return [list(range(len(samples)))]
        keys = (
            range(len(samples)) if self.batch == "sample" else [digest(sample.prompt) for sample in samples]
        )
        groups = split_groups(keys)
        batches = [
            sorted(position for group in groups[first::count] for position in group) for first in range(count)
        ]
        return [batch for batch in batches if batch]

    def _as_score(self, result: CallResult) -> Score:
        if isinstance(result.error, FunctionTimeout) and self.on_timeout is not None:
            return Score(self.on_timeout, reason=f"no result within {self.timeout:g} s")
        if result.error:
            return Score.failed(result.error)
        return verl_score(result.value) if self.style == "verl" else Score.of(result.value)

    def _make_picklable(self) -> None:
        """Pickle finds a function by its name, and the decorator has bound that name to a reward."""
        module = sys.modules.get(getattr(self.function, "__module__", ""))
        bound = getattr(module, getattr(self.function, "__qualname__", ""), None)
        if isinstance(bound, FunctionReward) and bound.function is self.function:
            self.function.__qualname__ += ".function"

    def __getstate__(self) -> dict[str, Any]:
        self._make_picklable()
        return super().__getstate__()


def check_shapes_are_set(root: Node) -> None:
    """Refuse a function written for TRL that has no `shape`. Every caller but TRL checks this first.

    TRL passes completions as its data set has them, so a function is written for text or for messages.
    Given the other shape, it can score every answer 0 without raising.
    """
    for node in root.walk():
        reward = node.reward
        if isinstance(reward, FunctionReward) and reward.style == "trl" and reward.shape is None:
            raise _unknown_shape(node.name)


def check_keywords_are_unread(root: Node, keywords: Mapping[str, Any]) -> None:
    """Refuse verl's `reward_kwargs` if a function written for verl would have read them.

    They do not reach it, so it would score with its defaults instead.
    """
    for node in root.walk():
        reward = node.reward
        if isinstance(reward, FunctionReward) and reward.style == "verl":
            lost = reward._parameters.accepted(keywords)
            if lost:
                raise UsageError(
                    f"verl's reward_kwargs do not reach '{node.name}', which takes {', '.join(lost)}. "
                    "Remove them from verl's config, and bind them to the function with functools.partial."
                )


def _unknown_shape(name: str) -> UsageError:
    return UsageError(f"'{name}' was written for TRL, and outside TRL's call it needs `shape`. {_SET_SHAPE}")


@overload
def as_reward(function: Function, /, **options: Any) -> Reward: ...
@overload
def as_reward(**options: Any) -> Callable[[Function], Reward]: ...
def as_reward(function: Function | None = None, /, **options: Any) -> Reward | Callable[[Function], Reward]:
    """Make a reward of your own function, plain or async. It also works as a decorator.

    The function takes a `Sample` and returns a number, a `Score`, or None to skip the sample. If it raises,
    that sample has failed. With `style`, it can be a function written for TRL or verl instead. The options
    are those below, and `name`, `reference_column`, `prefill` and `tags`, as for any `Reward`.

    Python cannot stop a thread. After a plain function times out on one, the next sample waits up to 5
    seconds and then starts beside the stuck call, or fails if that would exceed a `concurrency` that you set.

    Under TRL, a plain function in TRL's style, or one that is given an environment, runs on the trainer's own
    thread. It can therefore use what belongs to that thread, such as a sqlite connection, and a timeout
    interrupts it. Setting `processes`, or a `concurrency` above 1, turns that off.

    Args:
        function: The function, plain or async.
        timeout: The seconds that one sample may take, after which it has failed. None waits for ever. An
            async function's time includes whatever it waits for, such as a semaphore of its own.
        concurrency: The most calls in progress at once in this process. The default is 1 for a plain
            function, and 256 for an async one.
        needs_reference: True makes a missing reference column an error. False says that the function reads
            none. Otherwise, two columns that could both be the reference are an error.
        parts: The names in its scores' `parts`, so that trainers log them from the first step.
        style: "sample" is for `function(sample)`, "trl" for `function(prompts, completions, **columns)`, and
            "verl" for `function(data_source, solution_str, ground_truth, extra_info)`.
        processes: The function runs in this many worker processes. Unlike a thread, a process that stalls
            is killed and replaced.
        on_timeout: The score of a sample that times out, if that is the policy's doing and no failure.
            A plain function then runs in a worker process, so that one sample cannot stall another.
        batch: With the style "trl", what the function is given at once: all of one "call" (the default), one
            whole "group", or any mix if it is "sample", which lets a server merge requests.
        shape: With the style "trl", whether the function reads completions as "text" or as "messages".
            Without it, the function gets them as TRL passed them, and any other caller is refused.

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
