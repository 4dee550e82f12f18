"""Making whole groups from requests that each bring a part of one: `--group-size`.

A sample waits until its group is complete. If its client disconnects, the sample is kept for a while,
so that the client's retry finds it again and is not counted as a second sample.
"""

import asyncio
import hashlib
import uuid
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from rl_rewards.core.columns import Missing, values_of
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError, excerpt
from rl_rewards.server.bodies import Request

# These say how long a disconnected client's sample is kept. OpenRLHF is back after 1 s. The first is
# short, because the sample of a client that is gone for good must not end up in the prompt's next group.
_KEEP_WHILE_FILLING_SECONDS = 5.0
_KEEP_WHEN_COMPLETE_SECONDS = 60.0

_SampleId = tuple[bytes, int]  # A retry finds its sample by the request's hash and the position in it.


class IncompleteGroup(RewardError):
    """The other samples of a group did not come."""


@dataclass(eq=False)
class PendingSample:
    id: _SampleId
    sample: Sample
    missing: Missing
    group_key: str
    outcome: asyncio.Future[Score | Exception]
    expiry: asyncio.TimerHandle | None = None  # This timer runs while the client is disconnected.


@dataclass
class _FillingGroup:
    deadline: asyncio.TimerHandle
    members: list[PendingSample] = field(default_factory=list)


class GroupCollector:
    """Buffers samples until `size` of one prompt have come, and has them scored as one request.

    `columns` tell two tasks with one prompt apart. If a group's scoring raises, so does each of its
    requests, and their retries form the group anew.
    """

    def __init__(
        self,
        size: int,
        timeout: float,
        columns: Sequence[str],
        score: Callable[[Request], Coroutine[Any, Any, list[Score]]],
    ) -> None:
        self._size, self._timeout, self._columns, self._score = size, timeout, columns, score
        self._filling: dict[str, _FillingGroup] = {}
        self._disconnected: dict[_SampleId, list[PendingSample]] = {}
        self._scoring: set[asyncio.Task[None]] = set()
        self._is_closed = False

    @property
    def waiting(self) -> int:
        return sum(len(group.members) for group in self._filling.values())

    async def scores(self, request: Request) -> list[Score]:
        """Wait for the samples' groups. A sample whose group never fills fails with `IncompleteGroup`."""
        if any(not sample.prompt and sample.group is None for sample in request.samples):
            raise UsageError("--group-size finds groups by the prompt, and this request shows none. Send it.")
        pending_samples = [self._add(request, position) for position in range(len(request.samples))]
        if self._is_closed:
            self.close()
        scores = []
        try:
            for pending in pending_samples:
                outcome = await asyncio.shield(pending.outcome)
                if isinstance(outcome, Exception):
                    raise outcome
                scores.append(outcome)
        except BaseException:
            for pending in pending_samples:
                self._mark_disconnected(pending)
            raise
        return scores

    def close(self) -> None:
        """Fail the groups that are not complete, since no more requests will come."""
        self._is_closed = True
        for group_key in list(self._filling):
            self._give_up(group_key, "before the server was stopped.")

    def _add(self, request: Request, position: int) -> PendingSample:
        """Add a sample to its group, and score the group if that completes it."""
        sample_id, sample = (request.key, position), request.samples[position]
        if sample_id in self._disconnected:
            # This may be an equal sibling and not the retry. The retry then stands in for the sibling.
            pending = self._disconnected[sample_id][0]
            self._cancel_expiry(pending)
        else:
            group_key = sample.group_key + digest(values_of(sample.info, self._columns))
            outcome = asyncio.get_running_loop().create_future()
            pending = PendingSample(sample_id, sample, request.missing, group_key, outcome)
            self._filling_group(group_key).members.append(pending)
        if self._is_filling(pending):
            connected = [member for member in self._filling[pending.group_key].members if not member.expiry]
            if len(connected) == self._size:
                self._start_scoring(connected)
        return pending

    def _filling_group(self, group_key: str) -> _FillingGroup:
        if group_key not in self._filling:
            why = (
                f"within --group-timeout {self._timeout:g} s. --group-size must be the trainer's samples a "
                "prompt, in evaluation too, and all of them must be sent to this server without waiting "
                "for a reply. If they only take longer to generate, raise --group-timeout."
            )
            deadline = asyncio.get_running_loop().call_later(self._timeout, self._give_up, group_key, why)
            self._filling[group_key] = _FillingGroup(deadline)
        return self._filling[group_key]

    def _is_filling(self, pending: PendingSample) -> bool:
        group = self._filling.get(pending.group_key)
        return group is not None and pending in group.members

    def _start_scoring(self, members: Sequence[PendingSample]) -> None:
        group = self._filling.pop(members[0].group_key)
        group.deadline.cancel()
        # The members that are left over are disconnected. Their retries will begin the next group.
        for pending in set(group.members) - set(members):
            self._cancel_expiry(pending)
        # The members are sorted, so that no score depends on the order of arrival.
        task = asyncio.create_task(self._score_group(sorted(members, key=lambda pending: pending.id)))
        self._scoring.add(task)
        task.add_done_callback(self._scoring.remove)

    async def _score_group(self, members: Sequence[PendingSample]) -> None:
        key = hashlib.sha256(repr([pending.id for pending in members]).encode()).digest()
        samples = [pending.sample for pending in members]
        if samples[0].group is None:
            samples = name_consecutive_groups(samples)
        missing = members[0].missing
        for pending in members:
            missing = missing.union(pending.missing)
        try:
            scores = await self._score(Request(key, samples, missing))
        except Exception as error:
            self._fail(members, error)
        else:
            for pending, score in zip(members, scores, strict=True):
                pending.outcome.set_result(score)

    def _give_up(self, group_key: str, why: str) -> None:
        group = self._filling.pop(group_key)
        group.deadline.cancel()
        question = excerpt(group.members[0].sample.question, 80)
        cause = (
            f"only {len(group.members)} of a group's {self._size} samples came {why}\n  prompt: {question}"
        )
        self._fail(group.members, Score.failed(IncompleteGroup(cause)))

    def _fail(self, members: Sequence[PendingSample], outcome: Score | Exception) -> None:
        for pending in members:
            pending.outcome.set_result(outcome)
            self._cancel_expiry(pending)

    def _mark_disconnected(self, pending: PendingSample) -> None:
        if pending.outcome.done():
            outcome = pending.outcome.result()
            if isinstance(outcome, Exception) or isinstance(outcome.error, IncompleteGroup):
                return  # The group must be formed anew, so there is nothing to keep for a retry.
        seconds = _KEEP_WHILE_FILLING_SECONDS if self._is_filling(pending) else _KEEP_WHEN_COMPLETE_SECONDS
        self._disconnected.setdefault(pending.id, []).append(pending)
        pending.expiry = asyncio.get_running_loop().call_later(seconds, self._expire, pending)

    def _expire(self, pending: PendingSample) -> None:
        """Stop waiting for a disconnected client to come back."""
        self._cancel_expiry(pending)
        if not self._is_filling(pending):
            return
        group = self._filling[pending.group_key]
        if len(group.members) >= self._size:
            # The group is complete with this sample, so its siblings need not wait for the client.
            connected_first = sorted(group.members, key=lambda member: member.expiry is not None)
            self._start_scoring(connected_first[: self._size])
            self._mark_disconnected(pending)
            return
        group.members.remove(pending)
        if not group.members:
            group.deadline.cancel()
            del self._filling[pending.group_key]

    def _cancel_expiry(self, pending: PendingSample) -> None:
        if pending.expiry:
            pending.expiry.cancel()
            pending.expiry = None
            self._disconnected[pending.id].remove(pending)
            if not self._disconnected[pending.id]:
                del self._disconnected[pending.id]


def name_consecutive_groups(samples: Sequence[Sample]) -> list[Sample]:
    """Make each run of one prompt and reference a group, under a name that no other request has."""
    prefix = uuid.uuid4().hex[:12]
    runs = groupby(samples, key=lambda sample: sample.group_key)
    return [
        replace(sample, group=f"{prefix}-{number}") for number, (_, run) in enumerate(runs) for sample in run
    ]
