"""Which samples belong together."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from rl_rewards.core.sample import Sample


def group_key(sample: Sample) -> str:
    """The same in every process for samples with one `group`, or else one prompt and reference."""
    return digest([sample.prompt, sample.reference] if sample.group is None else [sample.group])


def digest(value: Any) -> str:
    return hashlib.blake2b(
        json.dumps(value, default=_comparable, sort_keys=True).encode(), digest_size=12
    ).hexdigest()


def split_groups(keys: Iterable[Hashable], size: int | None = None) -> list[list[int]]:
    """The positions of each group's members. `size` splits a group further, in order."""
    members = defaultdict(list)
    for position, key in enumerate(keys):
        members[key].append(position)
    if size is None:
        return list(members.values())
    return [group[start : start + size] for group in members.values() for start in range(0, len(group), size)]


def is_flat(values: Sequence[float]) -> bool:
    """Whether the values differ by rounding error at most, so that they teach nothing."""
    return not values or max(values) - min(values) <= 1e-12 * max(map(abs, values))


def _comparable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes"):  # an image, whose text form is its address
        return hashlib.blake2b(value.tobytes()).hexdigest()
    return str(value)
