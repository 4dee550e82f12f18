"""Reads a reasoning-gym row from a sample, in the forms in which it may have been stored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rl_rewards.core.columns import ABSENT, column
from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.reasoning_gym.inside.rules import TRIAL_ANSWERS
from rl_rewards.rewards.reasoning_gym.tasks import Task, trusted_task
from rl_rewards.rewards.stored import is_padding, unpacked

METADATA_COLUMNS = ("metadata", "extra_info.metadata")


class Row(NamedTuple):
    """What a scorer needs of a row. It is equal for all of a row's samples."""

    task: Task
    gold: str | None
    metadata_json: str


def read_row(sample: Sample, library: Path) -> Row | None:
    """Return the sample's row, or None if its metadata is null, as it is for another data set's rows."""
    gold, metadata = _gold_and_metadata(sample)
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping) or "source_dataset" not in metadata:
        raise bad_row_error(sample, "its metadata is not an object with the key 'source_dataset'")
    if is_padding(metadata["source_dataset"]):
        return None
    task = trusted_task(str(metadata["source_dataset"]), library)

    if task.name in TRIAL_ANSWERS:
        gold = None
    elif is_padding(gold):
        raise bad_row_error(sample, "it has no answer")
    else:
        gold = str(from_array(gold)).strip()  # A table's reader may have made a number of it.
    return Row(task, gold, "" if task.is_exact else _to_json(metadata))


def bad_row_error(sample: Sample, cause: str) -> UsageError:
    """Return an error that names the row."""
    row = f"the prompt {excerpt(sample.question, 120)}"
    _, metadata = _gold_and_metadata(sample)
    if isinstance(metadata, Mapping):
        keys = [key for key in ("source_dataset", "source_index") if not is_padding(metadata.get(key))]
        row = ", ".join([*(f"{key} {excerpt(metadata[key], 60)}" for key in keys), row])
    return UsageError(f"ReasoningGym cannot use the row with {row}: {cause}. Mend or drop that row.")


def _gold_and_metadata(sample: Sample) -> tuple[Any, Any]:
    for name in METADATA_COLUMNS:
        metadata = column(sample.info, name)
        if metadata is not ABSENT:
            return sample.reference, unpacked(metadata)
    # A trainer that passes only a reference can be given the whole row as that.
    entry = unpacked(sample.reference)
    if isinstance(entry, Mapping) and "metadata" in entry:
        return entry.get("answer"), unpacked(entry["metadata"])
    raise UsageError(
        "ReasoningGym needs the column 'metadata', which names the row's task. Keep that column, or give "
        "the whole row as the reference."
    )


def _plain_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


# No scorer reads an entry whose key JSON cannot hold.
_to_json = json.JSONEncoder(default=_plain_value, skipkeys=True, separators=(",", ":")).encode
