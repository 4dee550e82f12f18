"""From the columns of a trainer's call to samples."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

from rl_rewards.core.columns import ColumnReader
from rl_rewards.core.sample import Sample, Text
from rl_rewards.errors import UsageError


def trainer_samples(
    reader: ColumnReader, prompts: Sequence[Text], completions: Sequence[Text], columns: Mapping[str, Any]
) -> list[Sample]:
    """`columns` are all of the call's other arguments, `log_metric` among them."""
    if isinstance(prompts, str) or isinstance(completions, str):
        raise UsageError("prompts and completions must be lists, with one entry a sample")
    # As lists, because a pandas Series is indexed by its labels, not by position.
    per_sample = {key: list(values) for key, values in columns.items() if _is_column(values)}
    for key, values in {"prompts": prompts, **per_sample}.items():
        if len(values) != len(completions):
            raise UsageError(f"'{key}' has {len(values)} entries for {len(completions)} completions")
    shared = {key: value for key, value in columns.items() if isinstance(value, str | int | float)}
    if (state := columns.get("trainer_state")) is not None:
        shared["step"] = state.global_step
    return [
        reader.sample(prompt, completion, {key: values[row] for key, values in per_sample.items()} | shared)
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
    ]


def _is_column(values: Any) -> bool:
    return isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping)
