"""Bringing a group's samples together under verl, which sends each one to a random reward worker."""

import asyncio
import zlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, excerpt

GROUP_SECONDS = 1800  # A group's last sample must come within this time of its first.
MAX_WAITING = 1000  # Ray runs this many calls of one worker at a time, and a waiting sample holds one.

_MAX_OPEN_GROUPS = 100_000


def owner_of(group: str, worker_count: int) -> Any:
    """Return the reward worker that takes all samples of a group, or None if that is this one."""
    if worker_count == 1:
        return None
    import ray

    name = f"reward_loop_worker_{zlib.crc32(group.encode()) % worker_count}"
    return None if ray.get_runtime_context().get_actor_name() == name else ray.get_actor(name)


@dataclass
class _Group:
    members: list[Any] = field(default_factory=list)
    is_whole: asyncio.Event = field(default_factory=asyncio.Event)
    scores: asyncio.Future[Sequence[Score]] | None = None


class Groups:
    """The groups of `size` samples that are arriving at this worker."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._open: OrderedDict[Any, _Group] = OrderedDict()

    async def score_together(
        self, sample: Sample, score: Callable[[Sequence[Sample]], Awaitable[Sequence[Score]]]
    ) -> Score:
        """Wait for the rest of the sample's group, which is then scored once."""
        group = self._join(sample.group, sample)
        if not await _becomes_whole(group):
            raise RewardError(
                f"only {len(group.members)} of a group's {self._size} samples came within {GROUP_SECONDS} s, "
                f"so it cannot be scored. Its prompt is {excerpt(sample.question, 80)}."
            )
        # The order of arrival must not change a score.
        members = sorted(group.members, key=lambda member: member.info["session_id"])
        group.scores = group.scores or asyncio.ensure_future(score(members))
        scores = await asyncio.shield(group.scores)
        return next(score for member, score in zip(members, scores, strict=True) if member is sample)

    async def value_to_train_on(self, key: Any, value: float | None) -> float | None:
        """Note a sample's value, or None if it is to be left out, and return the one that verl should get.

        verl takes the score of a group's only sample for its advantage. So where one sample would be left
        alone, another stays with it and gets the same score, which gives both an advantage of 0.
        """
        group = self._join(key, value)
        is_first_left_out = value is None and group.members.count(None) == 1
        if not is_first_left_out or not await _becomes_whole(group):
            return value
        others = [member for member in group.members if member is not None]
        return others[0] if len(others) == 1 else None

    def give_up(self, key: Any) -> None:
        """Count a sample that has failed, so that the rest of its group do not wait for it."""
        self._join(key, None)

    def _join(self, key: Any, member: Any) -> _Group:
        group = self._open.setdefault(key, _Group())
        group.members.append(member)
        if len(group.members) == self._size:
            group.is_whole.set()
            del self._open[key]
        elif len(self._open) > _MAX_OPEN_GROUPS:  # A smaller group, as in validation, never becomes whole.
            self._open.popitem(last=False)
        return group


async def _becomes_whole(group: _Group) -> bool:
    try:
        await asyncio.wait_for(group.is_whole.wait(), GROUP_SECONDS)
    except asyncio.TimeoutError:
        return False
    return True
