"""Choosing the groups that the monitor sees, from calls that may each hold only a part of one."""

import hashlib
import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rl_rewards.core.environment import RecordedEnvironment, state_of
from rl_rewards.core.sample import EVALUATION, Sample
from rl_rewards.core.score import Score
from rl_rewards.data.log import MAX_PAUSE_SECONDS
from rl_rewards.errors import UsageError
from rl_rewards.rewards.watch.findings import Moment
from rl_rewards.rewards.watch.parting import MAX_OPEN_GROUPS

# With no steps, a prompt that comes back at once is told from its last visit only by the number of samples.
MAX_GROUP_SIZE = 32


class Piece(NamedTuple):
    """Some samples of one watched group, with the scores that they were paid."""

    group: str  # The name stands for one visit of a prompt. With a step, it is the same on all ranks.
    moment: Moment
    samples: list[Sample]
    scores: list[Score]

    def joined(self, other: "Piece") -> "Piece":
        return self._replace(samples=self.samples + other.samples, scores=self.scores + other.scores)


@dataclass
class _Visit:
    number: int
    last_seen: float
    size: int = 0


class Picker:
    """Picks by a hash of the group and the step, so that all ranks and workers agree without talking."""

    def __init__(self, share: float, group_size: int | None) -> None:
        self._share, self._group_size = share, group_size or MAX_GROUP_SIZE
        self._sample_count = self._visit_count = 0
        self._visits: OrderedDict[str, _Visit] = OrderedDict()  # These are of the groups that have no step.

    def pick(self, samples: Sequence[Sample], scores: Sequence[Score]) -> list[Piece]:
        """Return the watched groups among one call's samples."""
        now, samples_before = time.time(), self._sample_count
        members: dict[tuple[str, int | None], list[int]] = defaultdict(list)
        for position, sample in enumerate(samples):
            if sample.info.get(EVALUATION) is not True:
                step = sample.info.get("step")  # A data set may have its own column of this name.
                # A trainer's name for the group is much quicker to get than the key.
                group = sample.group if isinstance(sample.group, str) else sample.group_key
                members[group, step if isinstance(step, int) else None].append(position)
                self._sample_count += 1

        pieces = []
        for (group, step), positions in members.items():
            name = f"{group}, step {step}"
            draw = hashlib.blake2b(name.encode(errors="replace"), digest_size=6).digest()
            if int.from_bytes(draw, "big") >= self._share * 2**48:
                continue
            if step is None:
                name += f", visit {self._visit_number(name, len(positions), now)}"
            watched = [_as_it_is_now(samples[position]) for position in positions]
            paid = [scores[position] for position in positions]
            pieces.append(Piece(name, Moment(step, now, samples_before), watched, paid))
        return pieces

    def _visit_number(self, name: str, size: int, now: float) -> int:
        visit = self._visits.pop(name, None)
        if visit is None or visit.size >= self._group_size or now - visit.last_seen > MAX_PAUSE_SECONDS:
            self._visit_count += 1
            visit = _Visit(self._visit_count, now)
        visit.size += size
        visit.last_seen = now
        self._visits[name] = visit
        if len(self._visits) > MAX_OPEN_GROUPS:
            self._visits.popitem(last=False)
        return visit.number


def _as_it_is_now(sample: Sample) -> Sample:
    """Record the environment's state, because the trainer resets the object before the monitor reads it."""
    if sample.environment is None:
        return sample
    try:
        state = state_of(sample.environment)
    except UsageError:
        state = {}  # A monitor that reads the state then fails, and training goes on.
    return replace(sample, environment=RecordedEnvironment(state))
