"""Working on whole groups whose members may be spread over the ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from rl_rewards.runtime.loop import together
from rl_rewards.runtime.ranks import current_ranks

T = TypeVar("T")
R = TypeVar("R")


def split_groups(keys: Iterable[Hashable], size: int | None = None) -> list[list[int]]:
    """The positions of each group's members. `size` splits a group further, in order."""
    members = defaultdict(list)
    for position, key in enumerate(keys):
        members[key].append(position)
    if size is None:
        return list(members.values())
    return [group[start : start + size] for group in members.values() for start in range(0, len(group), size)]


async def map_groups(
    work: Callable[[list[T]], Coroutine[Any, Any, list[R]]],
    items: Sequence[T],
    keys: Sequence[str],
    size: int | None,
    portable: Callable[[T], T],
) -> list[R]:
    """A result for each of this rank's items. Each group is worked on once, by a rank that holds some of it.

    `portable` makes an item fit to send to another rank. Positions count through all ranks' items in order.
    """
    ranks = current_ranks()
    keys_by_rank = await ranks.all_gather(keys)
    holders = [rank for rank, theirs in enumerate(keys_by_rank) for _ in theirs]
    groups = split_groups((key for theirs in keys_by_rank for key in theirs), size)
    owners = _owners(groups, holders)
    owned = [group for group, owner in zip(groups, owners, strict=True) if owner == ranks.rank]
    moving = {p for group, owner in zip(groups, owners, strict=True) for p in group if holders[p] != owner}

    async def exchange(sent: dict[int, Any]) -> dict[int, Any]:
        received = await ranks.all_gather(sent) if moving else []
        return {position: value for message in received for position, value in message.items()}

    held = dict(enumerate(items, sum(map(len, keys_by_rank[: ranks.rank]))))
    at_hand = await exchange({p: portable(held[p]) for p in moving & held.keys()}) | held
    done = await together(work([at_hand[p] for p in group]) for group in owned)
    results = {p: result for pair in zip(owned, done, strict=True) for p, result in zip(*pair, strict=True)}
    results |= await exchange({p: results[p] for p in results.keys() - held.keys()})
    return [results[position] for position in held]


def _owners(groups: Sequence[list[int]], holders: Sequence[int]) -> list[int]:
    """A whole group stays where it is. A split one goes to whichever of its ranks has least to do."""
    candidates = [sorted({holders[position] for position in group}) for group in groups]
    load: Counter[int] = Counter()
    owners = {}
    for number in sorted(range(len(groups)), key=lambda number: len(candidates[number])):
        owners[number] = min(candidates[number], key=load.__getitem__)
        load[owners[number]] += len(groups[number])
    return [owners[number] for number in range(len(groups))]
