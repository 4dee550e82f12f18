"""Making whole groups from requests that each bring a part of one: `--group-size`.

Each sample takes a seat in its prompt's open group. If its client hangs up, the seat is vacant: it is kept
for a while, so that the client's retry finds it again and the sample is not counted twice.
"""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_rewards.core.columns import values_of
from rl_rewards.core.groups import digest, group_key
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError, excerpt

# How long the seat of a closed connection is kept. OpenRLHF is back after 1 s. It is short, because
# the sample of a client that is gone for good must not end up in the prompt's next group.
_OPEN_GROUP_SECONDS, _WHOLE_GROUP_SECONDS = 5.0, 60.0

ScoreGroup = Callable[[bytes, list[Sample]], Coroutine[Any, Any, list[Score]]]
_Ticket = tuple[bytes, int]  # a request's hash and a position in it, by which a retry finds its seat


class UnfilledGroup(RewardError):
    """A sample's siblings did not come."""


@dataclass(eq=False)
class _Seat:
    ticket: _Ticket
    sample: Sample
    prompt: str
    outcome: asyncio.Future[Score | Exception]
    vacancy: asyncio.TimerHandle | None = None  # runs while no connection waits for it


@dataclass
class _OpenGroup:
    deadline: asyncio.TimerHandle
    seats: list[_Seat] = field(default_factory=list)


class Seats:
    """Holds samples until `size` of one prompt have come, and has them scored as one request.

    `columns` tell two tasks with one prompt apart. If a group's scoring raises, so does each of its
    requests, and their retries make the group anew.
    """

    def __init__(self, size: int, seconds: float, columns: Sequence[str], score: ScoreGroup) -> None:
        self._size, self._seconds, self._columns, self._score = size, seconds, columns, score
        self._open: dict[str, _OpenGroup] = {}
        self._vacant: dict[_Ticket, list[_Seat]] = {}
        self._scoring: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def held(self) -> int:
        return sum(len(group.seats) for group in self._open.values())

    async def scores(self, request: bytes, samples: Sequence[Sample]) -> list[Score]:
        """`request` is the hash of the body. A sample whose group never filled fails with `UnfilledGroup`."""
        if any(not sample.prompt and sample.group is None for sample in samples):
            raise UsageError("--group-size finds groups by the prompt, and this request shows none. Send it.")
        seats = [self._take((request, position), sample) for position, sample in enumerate(samples)]
        if self._closed:
            self.close()
        scores = []
        try:
            for seat in seats:
                if isinstance(outcome := await asyncio.shield(seat.outcome), Exception):
                    raise outcome
                scores.append(outcome)
        except BaseException:
            for seat in seats:
                self._vacate(seat)
            raise
        return scores

    def close(self) -> None:
        """Fail the groups that are not whole, since no more requests will come."""
        self._closed = True
        for prompt in list(self._open):
            self._give_up(prompt, "before the server was stopped.")

    def _take(self, ticket: _Ticket, sample: Sample) -> _Seat:
        """If an equal sibling takes a retry's seat, the retry takes the sibling's, to the same effect."""
        if ticket in self._vacant:
            seat = self._vacant[ticket][0]
            self._end_vacancy(seat)
        else:
            prompt = group_key(sample) + digest(values_of(sample.info, self._columns))
            seat = _Seat(ticket, sample, prompt, asyncio.get_running_loop().create_future())
            self._open_group(prompt).seats.append(seat)
        if self._is_open(seat):
            present = [other for other in self._open[seat.prompt].seats if not other.vacancy]
            if len(present) == self._size:
                self._start(present)
        return seat

    def _open_group(self, prompt: str) -> _OpenGroup:
        if prompt not in self._open:
            why = (
                f"within --group-timeout {self._seconds:g} s. --group-size must be the trainer's samples a "
                "prompt, in evaluation too, and all of them must be sent to this server without waiting "
                "for a reply. If they only take longer to generate, raise --group-timeout."
            )
            deadline = asyncio.get_running_loop().call_later(self._seconds, self._give_up, prompt, why)
            self._open[prompt] = _OpenGroup(deadline)
        return self._open[prompt]

    def _is_open(self, seat: _Seat) -> bool:
        return seat.prompt in self._open and seat in self._open[seat.prompt].seats

    def _remove(self, seats: Sequence[_Seat]) -> None:
        group = self._open[seats[0].prompt]
        group.seats = [seat for seat in group.seats if seat not in seats]
        if not group.seats:
            self._open.pop(seats[0].prompt).deadline.cancel()

    def _start(self, seats: Sequence[_Seat]) -> None:
        group = self._open.pop(seats[0].prompt)
        group.deadline.cancel()
        for seat in set(group.seats) - set(seats):  # vacant: their retries will open the next group
            self._end_vacancy(seat)
        # Sorted, so that no score depends on the order of arrival.
        task = asyncio.create_task(self._score_group(sorted(seats, key=lambda seat: seat.ticket)))
        self._scoring.add(task)
        task.add_done_callback(self._scoring.remove)

    async def _score_group(self, seats: Sequence[_Seat]) -> None:
        tickets = hashlib.sha256(repr([seat.ticket for seat in seats]).encode()).digest()
        try:
            scores = await self._score(tickets, [seat.sample for seat in seats])
        except Exception as error:
            self._fail(seats, error)
        else:
            for seat, score in zip(seats, scores, strict=True):
                seat.outcome.set_result(score)

    def _give_up(self, prompt: str, why: str) -> None:
        group = self._open.pop(prompt)
        group.deadline.cancel()
        question = excerpt(group.seats[0].sample.question, 80)
        cause = f"only {len(group.seats)} of a group's {self._size} samples came {why}\n  prompt: {question}"
        self._fail(group.seats, Score.failed(UnfilledGroup(cause)))

    def _fail(self, seats: Sequence[_Seat], outcome: Score | Exception) -> None:
        for seat in seats:
            seat.outcome.set_result(outcome)
            self._end_vacancy(seat)

    def _vacate(self, seat: _Seat) -> None:
        if seat.outcome.done() and _is_void(seat.outcome.result()):
            return
        seconds = _OPEN_GROUP_SECONDS if self._is_open(seat) else _WHOLE_GROUP_SECONDS
        self._vacant.setdefault(seat.ticket, []).append(seat)
        seat.vacancy = asyncio.get_running_loop().call_later(seconds, self._stop_waiting_for, seat)

    def _stop_waiting_for(self, seat: _Seat) -> None:
        self._end_vacancy(seat)
        if not self._is_open(seat):
            return
        seats = self._open[seat.prompt].seats
        if len(seats) < self._size:
            return self._remove([seat])
        self._start(sorted(seats, key=lambda other: other.vacancy is not None)[: self._size])
        self._vacate(seat)

    def _end_vacancy(self, seat: _Seat) -> None:
        if seat.vacancy:
            seat.vacancy.cancel()
            seat.vacancy = None
            self._vacant[seat.ticket].remove(seat)
            if not self._vacant[seat.ticket]:
                del self._vacant[seat.ticket]


def _is_void(outcome: Score | Exception) -> bool:
    """Whether the group must be made anew, so that there is nothing to keep for a retry."""
    return isinstance(outcome, Exception) or isinstance(outcome.error, UnfilledGroup)
