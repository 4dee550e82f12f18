"""Choosing the groups that the monitor sees, from calls that may each hold only a part of one."""

import hashlib
import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

from rl_rewards.core.environment import RecordedEnvironment, state_of
from rl_rewards.core.sample import EVALUATION, Sample
from rl_rewards.core.score import Score
from rl_rewards.data.log import MAX_PAUSE_SECONDS
from rl_rewards.rewards.watch.findings import Moment

# With no steps, a prompt that comes back at once is told from its last visit only by the number of samples.
MAX_GROUP_SIZE = 32
MAX_REMEMBERED_PROMPTS = 16_384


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
    """One pass over a prompt, where no step tells the passes apart."""

    name: str
    number: int
    last_seen: float
    size: int = 0


class Picker:
    """Picks by a hash of the group and the step, so that all ranks and workers agree without talking."""

    def __init__(self, share: float, group_size: int | None) -> None:
        self._share, self._group_size = share, group_size
        self._sample_count = 0
        self._visits: OrderedDict[str, _Visit] = OrderedDict()
        self._visits_forgotten = 0

    def pick(self, samples: Sequence[Sample], scores: Sequence[Score]) -> list[Piece]:
        """Return the watched groups among one call's samples."""
        now, samples_before = time.time(), self._sample_count
        members: dict[tuple[str, int | None], list[int]] = defaultdict(list)
        for position, sample in enumerate(samples):
            if sample.info.get(EVALUATION) is not True:
                step = sample.info.get("step")  # A data set may have its own column of this name.
                # A trainer's name for the group is much quicker to get than the key.
                group = sample.group if isinstance(sample.group, str) else sample.group_key
                members[group, int(step) if isinstance(step, Integral) else None].append(position)
                self._sample_count += 1

        pieces = []
        for (group, step), positions in members.items():
            name = self._visit_name(group, len(positions), now) if step is None else f"{group}, step {step}"
            draw = hashlib.blake2b(name.encode(errors="replace"), digest_size=6).digest()
            if int.from_bytes(draw, "big") >= self._share * 2**48:
                continue
            watched = [_as_it_is_now(samples[position]) for position in positions]
            paid = [scores[position] for position in positions]
            pieces.append(Piece(name, Moment(step, now, samples_before), watched, paid))
        return pieces

    def _visit_name(self, group: str, size: int, now: float) -> str:
        """Count some samples of a group that has no step, and return the name of their visit."""
        # A prompt that was forgotten comes back under a new name, so that no two visits share one.
        visit = self._visits.pop(group, None) or _Visit(f"{group}, round {self._visits_forgotten}", 0, now)
        # A caller sends either whole groups or single samples, as the server also assumes.
        is_whole_group = size > 1 and not self._group_size
        is_full = visit.size >= (self._group_size or MAX_GROUP_SIZE)
        if is_whole_group or is_full or now - visit.last_seen > MAX_PAUSE_SECONDS:
            visit.number, visit.size = visit.number + 1, 0
        visit.size += size
        visit.last_seen = now
        self._visits[group] = visit
        if len(self._visits) > MAX_REMEMBERED_PROMPTS:
            self._visits.popitem(last=False)
            self._visits_forgotten += 1
        return f"{visit.name}, visit {visit.number}"


def _as_it_is_now(sample: Sample) -> Sample:
    """Record the environment's state, because the trainer resets the object before the monitor reads it."""
    if sample.environment is None:
        return sample
    try:
        state = state_of(sample.environment)
    except Exception:
        state = {}  # A monitor that reads the state then fails, and training goes on.
    return replace(sample, environment=RecordedEnvironment(state))
