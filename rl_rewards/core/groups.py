"""Which samples belong together."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rl_rewards.core.sample import Sample

_MAX_DEPTH = 64
_OBJECT_DEPTH = 16  # the levels that entering an object uses up, since it can lead to all of memory
_encode = json.JSONEncoder(sort_keys=True).encode


def group_key(sample: Sample) -> str:
    """The same in every process for samples with one `group`, or else one prompt, reference and images."""
    return digest(
        [sample.prompt, sample.reference, *sample.images] if sample.group is None else [sample.group]
    )


def digest(value: Any) -> str:
    """A hash of what a value holds, free of memory addresses and of the order of sets."""
    try:
        text = _encode(value)
    except (TypeError, ValueError, RecursionError):
        text = _encode(_comparable(value, (), _MAX_DEPTH))
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def is_flat(values: Sequence[float]) -> bool:
    """Whether the values differ by rounding error at most, so that they teach nothing."""
    return not values or max(values) - min(values) <= 1e-12 * max(map(abs, values))


def _comparable(value: Any, within: tuple[int, ...], room: int) -> Any:
    """The value as JSON can hold it. `within` has the ids of its parents; `room` is the depth left."""
    if value is None or isinstance(value, str | int | float):
        return value
    if room <= 0 or id(value) in within:
        return "..."

    def inner(item: Any, depth: int = 1) -> Any:
        return _comparable(item, (*within, id(value)), room - depth)

    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else digest(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(digest(inner(item)) for item in value)
    if isinstance(value, bytes):
        return hashlib.blake2b(value).hexdigest()
    if hasattr(value, "tolist"):
        return inner(value.tolist())
    if hasattr(value, "tobytes"):  # a picture, whose bytes say nothing of its shape or palette
        palette = value.getpalette() if hasattr(value, "getpalette") else None
        return inner([value.tobytes(), getattr(value, "size", None), palette])
    text = str(value)
    if (
        " at 0x" in text
        or dataclasses.is_dataclass(value)
        or ("{" in text and getattr(value, "__dict__", None))
    ):
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        name = getattr(value, "__qualname__", type(value).__qualname__)
        return [name, inner(getattr(value, "__dict__", slots), _OBJECT_DEPTH)]
    return text
