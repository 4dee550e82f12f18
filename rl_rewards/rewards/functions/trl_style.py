"""Calling a function written for TRL: one call a batch, such that one bad sample harms no other."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from rl_rewards.chat.messages import as_messages
from rl_rewards.core.call import current_call
from rl_rewards.core.column_names import REFERENCE_COLUMNS
from rl_rewards.core.environment import InTransit
from rl_rewards.core.metrics import TrainerLogs
from rl_rewards.core.sample import Sample, Text
from rl_rewards.errors import RewardError, UsageError, excerpt, suggest
from rl_rewards.plain import from_array
from rl_rewards.rewards.functions.runner import CallResult, FunctionTimeout, Runner
from rl_rewards.rewards.functions.styles import Parameters
from rl_rewards.runtime.loop import CallersThread, wait_while_loop_runs

Shape = Literal["text", "messages"]

SUSPECT_AFTER = 0.25  # After this share of the timeout, a batch's samples are also tried alone.
_LOGGERS = ("log_metric", "log_extra")


class SampleResult(NamedTuple):
    result: CallResult
    logs: TrainerLogs  # These are the logs of the call that gave the result.
    position: int  # This is the sample's position in that call.


class _Environments(list[Any]):
    """A list that reaches a worker process even if its environments cannot be pickled."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, ([InTransit(environment) for environment in self],)


@dataclass
class TrlFunction:
    runner: Runner
    parameters: Parameters
    timeout: float | None
    shape: Shape | None  # With None, the function gets the completions as they came.
    reference_column: str | None
    callers_thread: CallersThread | None  # TRL calls a plain function on its own thread, and so do we.

    async def score(self, samples: Sequence[Sample]) -> list[SampleResult]:
        async with self.runner.slot():
            batch_result, culprits = await self._call_and_find_culprits(samples)
        values, logs = batch_result.value or ([None] * len(samples), TrainerLogs())
        results, position_in_call = [], 0
        for position in range(len(samples)):
            if position in culprits:
                results.append(SampleResult(culprits[position], TrainerLogs(), 0))
            else:
                result = CallResult(values[position_in_call], batch_result.error)
                results.append(SampleResult(result, logs, position_in_call))
                position_in_call += 1
        return results

    async def _call_and_find_culprits(
        self, samples: Sequence[Sample]
    ) -> tuple[CallResult, dict[int, CallResult]]:
        """Return the result for all samples but the culprits, and the culprits' results by position.

        A culprit raises or stalls when it is tried alone. The other samples are scored together, because
        the function may compare them.
        """
        if len(samples) == 1:
            return await self._call(samples, self.timeout), {}
        if self.runner.is_strict:  # No call may run beside the batch, so no sample can be tried alone.
            return _blame_no_sample(await self._call(samples, self.timeout)), {}

        began = time.monotonic()
        culprits: dict[int, CallResult] = {}
        # Nothing can run beside a batch on the caller's thread, but that batch can be interrupted.
        whole_batch = asyncio.ensure_future(
            self._call(samples, self.timeout if self.callers_thread else None)
        )
        try:
            patience = None if self.timeout is None or self.callers_thread else SUSPECT_AFTER * self.timeout
            is_slow = not await wait_while_loop_runs(whole_batch, patience)
            for position, sample in enumerate(samples):
                if whole_batch.done() and not whole_batch.result().error:
                    break
                alone = await self._call([sample], self.timeout, beside_stalled=is_slow)
                if alone.error:
                    culprits[position] = alone
            # The samples together should take no longer than they just did one by one.
            limit = None if self.timeout is None else self.timeout + time.monotonic() - began
            if not any(isinstance(alone.error, FunctionTimeout) for alone in culprits.values()):
                await wait_while_loop_runs(whole_batch, limit)
            if whole_batch.done():
                batch_result = whole_batch.result()
            else:
                stalled = RewardError(
                    "the function stalls on this batch, though on none of its samples alone"
                )
                batch_result = CallResult(error=stalled)
        finally:
            whole_batch.cancel()

        # A function that compares may raise for any sample alone, so a batch that worked has no culprits.
        if not batch_result.error or not culprits:
            return _blame_no_sample(batch_result), {}
        rest = [sample for position, sample in enumerate(samples) if position not in culprits]
        if not rest:
            return CallResult(), culprits
        return _blame_no_sample(await self._call(rest, limit, beside_stalled=is_slow)), culprits

    async def _call(
        self, samples: Sequence[Sample], timeout: float | None, beside_stalled: bool = False
    ) -> CallResult:
        result = await self.runner.call(self._keywords(samples), timeout, beside_stalled, self.callers_thread)
        if result.error:
            return result
        values, _ = result.value
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            problem = f"the function returned {excerpt(values, 80)} for {len(samples)} samples"
            return CallResult(error=RewardError(problem))
        return result

    def _keywords(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Return the arguments with which TRL would call the function."""
        names = dict.fromkeys(name for sample in samples for name in sample.info)
        keywords: dict[str, Any] = {
            str(name): [sample.info.get(name) for sample in samples] for name in names
        }
        if any(sample.reference is not None for sample in samples):
            for name in self._reference_names(keywords):
                keywords.setdefault(name, [sample.reference for sample in samples])
        if any(sample.environment is not None for sample in samples):
            keywords["environments"] = _Environments(sample.environment for sample in samples)
        keywords["prompts"] = [_copy(self._prompt(sample)) for sample in samples]
        keywords["completions"] = [_copy(self._completion(sample)) for sample in samples]
        keywords["trainer_state"] = _trainer_state(samples[0])
        keywords |= dict.fromkeys(_LOGGERS)  # `call_trl_function` fills these in, where the function runs.

        for name in self.parameters.required:
            if name not in keywords:
                fix = "If it is the reference, set reference_column"
                if name == "completion_ids":
                    fix = "Only a trainer has them"
                raise UsageError(f"the function needs the column '{name}'. {fix}. {suggest(name, keywords)}")
        return self.parameters.accepted(keywords)

    def _reference_names(self, columns: dict[str, Any]) -> Sequence[str]:
        if self.reference_column:
            return [self.reference_column]
        if any(name in columns for name in REFERENCE_COLUMNS):
            return [name for name in REFERENCE_COLUMNS if name in self.parameters.required]
        return REFERENCE_COLUMNS  # A request or a log does not name the reference's column.

    def _prompt(self, sample: Sample) -> Text:
        return as_messages(sample.prompt, "user") if self.shape == "messages" else sample.prompt

    def _completion(self, sample: Sample) -> Text:
        if self.shape == "messages":
            return as_messages(sample.completion, "assistant")
        if self.shape == "text" and not isinstance(sample.completion, str):
            return sample.text
        return sample.completion


def call_trl_function(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Return the function's values and what it logged. This may run in a worker process."""
    logs = TrainerLogs()
    loggers = {name: getattr(logs, name) for name in _LOGGERS if name in keywords}
    values = function(**keywords | loggers)

    async def when_done(pending: Awaitable[Any]) -> tuple[Any, TrainerLogs]:
        return _as_list(await pending), logs

    return when_done(values) if inspect.isawaitable(values) else (_as_list(values), logs)


def merge_logs(trainer_logs: TrainerLogs, results: Sequence[SampleResult]) -> None:
    """Join what the function logged in each of its calls, as if it had been called once."""
    calls = dict.fromkeys(result.logs for result in results)
    trainer_logs.metrics += [metric for logs in calls for metric in logs.metrics]
    for column in {column for logs in calls for column in logs.extras}:
        cells = []
        for result in results:
            logged = result.logs.extras.get(column, ())
            cells.append(logged[result.position] if result.position < len(logged) else None)
        trainer_logs.extras[column] = cells


def _trainer_state(sample: Sample) -> Any:
    trainer_logs = current_call.get().trainer_logs
    if trainer_logs:
        return trainer_logs.state
    step = sample.info.get("step")
    return None if step is None else SimpleNamespace(global_step=step)


def _blame_no_sample(result: CallResult) -> CallResult:
    """A batch's timeout is not any one sample's doing, so `on_timeout` must not apply to it."""
    if isinstance(result.error, FunctionTimeout):
        return CallResult(error=RewardError(str(result.error)))
    return result


def _as_list(values: Any) -> Any:
    return list(values) if isinstance(values, Iterator) else from_array(values)


def _copy(text: Text) -> Text:
    """A function may edit its messages, as when it strips the thinking. Other rewards must not see that."""
    return text if isinstance(text, str) else [dict(message) for message in text]
