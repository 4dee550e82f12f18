"""Calling a reward function written for TRL: one call for a batch, with a list for each column."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from rl_rewards.chat.messages import as_messages
from rl_rewards.core.columns import REFERENCE_COLUMNS
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.trainer_logs import TrainerLogs, current_logs
from rl_rewards.errors import UsageError, suggest
from rl_rewards.plain import from_array
from rl_rewards.rewards.functions.shapes import Shape
from rl_rewards.rewards.functions.signatures import Parameters

_LOGGERS = ("log_metric", "log_extra")


def keywords(
    samples: Sequence[Sample], parameters: Parameters, shape: Shape | None, reference_column: str | None
) -> dict[str, Any]:
    """The function's arguments. With no `shape`, the completions are as they came."""
    names = dict.fromkeys(name for sample in samples for name in sample.info)
    given: dict[str, Any] = {str(name): [sample.info.get(name) for sample in samples] for name in names}
    if any(sample.reference is not None for sample in samples):
        # From a request or a log the reference comes with no column's name, so it gets all the usual ones.
        is_named = any(name in given for name in REFERENCE_COLUMNS)
        usual = [n for n in REFERENCE_COLUMNS if n in parameters.required or not is_named]
        for name in [reference_column] if reference_column else usual:
            given.setdefault(name, [sample.reference for sample in samples])
    logs, step = current_logs.get(), samples[0].info.get("step")
    given |= {
        "prompts": [_copied(_prompt(sample, shape)) for sample in samples],
        "completions": [_copied(_completion(sample, shape)) for sample in samples],
        "trainer_state": logs.state if logs else None if step is None else SimpleNamespace(global_step=step),
    }
    for name in set(parameters.required).difference(given, _LOGGERS):
        fix = (
            "Only a trainer has them"
            if name == "completion_ids"
            else "If it is the reference, set reference_column"
        )
        raise UsageError(f"the function needs the column '{name}'. {fix}. {suggest(name, given)}")
    return parameters.accepted(given | dict.fromkeys(_LOGGERS))


def call(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """The function's values, and what it logged. This may run in another process."""
    logs = TrainerLogs()
    values = function(**given | {name: getattr(logs, name) for name in _LOGGERS if name in given})
    return _once_done(values, logs) if inspect.isawaitable(values) else (_listed(values), logs)


async def _once_done(values: Awaitable[Any], logs: TrainerLogs) -> tuple[Any, TrainerLogs]:
    return _listed(await values), logs


def _listed(values: Any) -> Any:
    return list(values) if isinstance(values, Iterator) else from_array(values)


def _copied(text: Text) -> Text:
    """A function may edit its messages, as when it strips the thinking, which other rewards must not see."""
    return text if isinstance(text, str) else [dict(message) for message in text]


def _prompt(sample: Sample, shape: Shape | None) -> Text:
    return as_messages(sample.prompt, "user") if shape == "messages" else sample.prompt


def _completion(sample: Sample, shape: Shape | None) -> Text:
    if shape == "messages":
        return as_messages(sample.completion, "assistant")
    return sample.text if shape and not isinstance(sample.completion, str) else sample.completion
