"""Which samples belong together, and working on whole groups that may be spread over the ranks."""

import dataclasses
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from rl_rewards.runtime.loop import together
from rl_rewards.runtime.ranks import Ranks

T = TypeVar("T")
R = TypeVar("R")

_MAX_DEPTH = 64
_OBJECT_DEPTH = 16  # Entering an object uses up this many levels, because it can lead to all of memory.
_encode = json.JSONEncoder(sort_keys=True).encode


def split_groups(keys: Iterable[Hashable], size: int | None = None) -> list[list[int]]:
    """Return the positions of each group's members. `size` splits a group further, in order."""
    members = defaultdict(list)
    for position, key in enumerate(keys):
        members[key].append(position)
    if size is None:
        return list(members.values())
    return [group[start : start + size] for group in members.values() for start in range(0, len(group), size)]


def is_flat(values: Sequence[float]) -> bool:
    """Tell whether a group's scores differ by rounding error at most, so that they teach nothing."""
    return not values or max(values) - min(values) <= 1e-12 * max(map(abs, values))


async def map_groups(
    work: Callable[[list[T]], Awaitable[list[R]]],
    items: Sequence[T],
    keys: Sequence[str],
    *,
    size: int | None,
    ranks: Ranks,
    for_other_rank: Callable[[T], T],
) -> list[R]:
    """Return a result for each of this rank's items. One rank, the group's owner, works on each group."""
    # Every rank learns all keys, and so arrives at the same groups and owners.
    # A position counts through the items of all ranks, in rank order.
    keys_by_rank = await ranks.all_gather(keys)
    holders = [rank for rank, rank_keys in enumerate(keys_by_rank) for _ in rank_keys]
    groups = split_groups((key for rank_keys in keys_by_rank for key in rank_keys), size)
    my_items = dict(enumerate(items, start=sum(map(len, keys_by_rank[: ranks.rank]))))
    my_groups: list[list[int]] = []
    moving: set[int] = set()  # These positions are held by another rank than their group's owner.
    for group, owner in zip(groups, _choose_owners(groups, holders), strict=True):
        if owner == ranks.rank:
            my_groups.append(group)
        moving.update(position for position in group if holders[position] != owner)

    async def exchange(sent: dict[int, Any]) -> dict[int, Any]:
        messages = await ranks.all_gather(sent) if moving else []
        return {position: value for message in messages for position, value in message.items()}

    leaving = {position: for_other_rank(my_items[position]) for position in moving & my_items.keys()}
    available = await exchange(leaving) | my_items

    group_results = await together(work([available[position] for position in group]) for group in my_groups)
    results: dict[int, R] = {}
    for group, group_result in zip(my_groups, group_results, strict=True):
        results.update(zip(group, group_result, strict=True))

    results |= await exchange({position: results[position] for position in results.keys() - my_items.keys()})
    return [results[position] for position in my_items]


def _choose_owners(groups: Sequence[list[int]], holders: Sequence[int]) -> list[int]:
    """A whole group stays where it is. A split one goes to whichever of its ranks has least to do."""
    candidates = [sorted({holders[position] for position in group}) for group in groups]
    load: Counter[int] = Counter()
    owners = {}
    for number in sorted(range(len(groups)), key=lambda number: len(candidates[number])):
        owners[number] = min(candidates[number], key=lambda rank: load[rank])
        load[owners[number]] += len(groups[number])
    return [owners[number] for number in range(len(groups))]


def digest(value: Any) -> str:
    """Hash what a value holds. Memory addresses and the order of sets are left out, so all ranks agree."""
    try:
        text = _encode(value)
    except (TypeError, ValueError, RecursionError):
        text = _encode(_as_json(value, (), _MAX_DEPTH))
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _as_json(value: Any, parent_ids: tuple[int, ...], depth_left: int) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if depth_left <= 0 or id(value) in parent_ids:
        return "..."

    def convert(item: Any, depth: int = 1) -> Any:
        return _as_json(item, (*parent_ids, id(value)), depth_left - depth)

    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else digest(key): convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(digest(convert(item)) for item in value)
    if isinstance(value, bytes):
        return hashlib.blake2b(value).hexdigest()
    if hasattr(value, "tolist"):
        return convert(value.tolist())
    if hasattr(value, "tobytes"):  # A picture's bytes say nothing of its shape, mode or palette.
        palette = value.getpalette() if hasattr(value, "getpalette") else None
        return convert([value.tobytes(), getattr(value, "size", None), getattr(value, "mode", None), palette])

    # An object's text will do, unless it may show an address or a set, or hide a field.
    text = str(value)
    may_show_set = "{" in text and getattr(value, "__dict__", None)
    if " at 0x" in text or may_show_set or dataclasses.is_dataclass(value):
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        name = getattr(value, "__qualname__", type(value).__qualname__)
        return [name, convert(getattr(value, "__dict__", slots), _OBJECT_DEPTH)]
    return text
