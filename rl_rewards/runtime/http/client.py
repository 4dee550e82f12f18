"""The one HTTP client: it limits, balances and retries, so that an outage costs only time."""

import asyncio
import functools
import json
import logging
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from yarl import URL

from rl_rewards.runtime.http.faults import BadReply, Fault, Stalled, Unreachable
from rl_rewards.runtime.http.replicas import Preference, Replica, Replicas, choose
from rl_rewards.runtime.http.transport import Transport
from rl_rewards.runtime.http.urls import public
from rl_rewards.runtime.loop import Worker, together
from rl_rewards.runtime.process import PerProcess

logger = logging.getLogger(__name__)

T = TypeVar("T")
Job = TypeVar("Job")

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5.0
BAD_REPLY_TRIES = 5
REPLY_BYTES = 1 << 20
WARNING_INTERVAL_SECONDS = 30
MAX_NEW_TASKS = 128  # Starting more in one turn of the loop would stall its other work.
POLL_SECONDS = 0.02

_writer = PerProcess(lambda: functools.cache(Worker))  # one thread: several would starve the loop of the GIL


@dataclass(frozen=True)
class Request(Generic[T]):
    """`read` turns the reply's JSON into a result. If it trips over the shape, that is a bad reply."""

    route: str
    # None for a GET. A function is called off the loop for each try, so that no queue holds bodies.
    body: Any
    read: Callable[[Any], T]
    extra_reply_bytes: int = 0  # beyond REPLY_BYTES
    tries: float = math.inf  # the most, counting only faults that the request itself may have caused


class Client:
    """The state that outlives a call: connections, the rate limit and the servers' health."""

    def __init__(
        self, urls: Sequence[URL], transport: Transport, retry_seconds: float | None, rate: float | None
    ) -> None:
        self.transport = transport
        self.replicas = Replicas(urls)
        self.retry_seconds = math.inf if retry_seconds is None else retry_seconds
        self._interval = 1 / rate if rate else 0.0
        self._next_start = self._warned_at = self._fault_at = -math.inf
        self._failing_since = math.inf  # the first fault since any replica answered
        self._last_fault: Fault | None = None

    async def each(self, work: Callable[[Job], Awaitable[T]], jobs: Sequence[Job]) -> list[T]:
        """Return `work(job)` for each job, where `work` sends requests.

        A pool of tasks takes the jobs in order, so a waiting job costs no memory. The pool grows whenever
        a slot is free, so jobs that pause before a retry do not hold up the rest.
        """
        results: dict[int, T] = {}
        unstarted = deque(range(len(jobs)))

        async def take_jobs() -> None:
            while unstarted:
                position = unstarted.popleft()
                results[position] = await work(jobs[position])

        tasks: list[asyncio.Task[None]] = []
        try:
            while unstarted and not any(task.done() for task in tasks):  # Only an error ends a task early.
                if tasks and self.transport.slots.locked():
                    await asyncio.wait(tasks, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                else:
                    count = min(len(unstarted), self.transport.max_in_flight, MAX_NEW_TASKS)
                    tasks += [asyncio.create_task(take_jobs()) for _ in range(count)]
                    await asyncio.sleep(0)
            await together(tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [results[position] for position in range(len(jobs))]

    async def send(self, request: Request[T], began: float, preference: Preference | None = None) -> T:
        """Try until it works or patience runs out. `began` is the start of the call, by `time.monotonic`.

        A request gives up after `retry_seconds` of its own retrying, or of an outage. Time in the queue
        does not count, and neither does the part of an outage that came before the call.
        """
        preference = preference or self.replicas.all
        tried: set[Replica] = set()
        spent, pause, suspicions, bad_replies = 0.0, FIRST_PAUSE_SECONDS, 0, 0
        while suspicions < request.tries:
            async with self.transport.slots:
                if hopeless := self._hopeless_fault(began):
                    await asyncio.sleep(0)  # Otherwise a long queue would fail in one turn of the loop.
                    raise hopeless
                body = await _encoded(request.body)
                started = time.monotonic()
                replica = await self._wait_for_replica(preference, tried, began)
                try:
                    return await self._try(request, body, replica)
                except Fault as error:
                    fault = error.with_traceback(None)  # whose frames hold the body
                del body
            spent += time.monotonic() - started if tried else 0.0
            tried.add(replica)
            suspicions += fault.suspect
            bad_replies += isinstance(fault, BadReply)
            if not fault.transient or bad_replies >= BAD_REPLY_TRIES:
                raise fault
            self._warn(fault, request)
            if any(other.ready and other not in tried for other in preference):
                continue
            left = self.retry_seconds - max(spent, self._outage_seconds(began))
            if left <= fault.retry_after:
                raise self._giving_up(fault)
            wait = min(fault.retry_after + pause * random.uniform(0.5, 1), left)
            await asyncio.sleep(wait)
            spent, pause = spent + wait, min(2 * pause, LONGEST_PAUSE_SECONDS)
        raise fault  # only after the pause, since the caller may send a smaller request at once

    async def _wait_for_replica(self, preference: Preference, tried: set[Replica], began: float) -> Replica:
        """Waiting holds a slot, so that a queue of any length sends a trickle to a server that is down."""
        rest = choose(preference, tried).rests_until - time.monotonic()
        if (rest := min(rest, self.retry_seconds - self._outage_seconds(began))) > 0:
            await asyncio.sleep(rest)
        if self._interval:
            await self._keep_rate()
        return choose(preference, tried)

    async def _keep_rate(self) -> None:
        now = time.monotonic()
        start = max(self._next_start, now)
        self._next_start = start + self._interval
        await asyncio.sleep(start - now)

    async def _try(self, request: Request[T], body: bytes | None, replica: Replica) -> T:
        url = replica.url_of(request.route)
        sent_at = time.monotonic()
        replica.in_flight += 1
        try:
            reply = await self.transport.send(url, body, REPLY_BYTES + request.extra_reply_bytes)
            result = self._read(request, reply)
        except Fault as fault:
            fault.args = (f"{public(url)}: {fault}",)
            if fault.transient and not isinstance(fault, BadReply):
                replica.fail(fault, sent_at)
                self._last_fault, self._fault_at = fault, time.monotonic()
                self._failing_since = min(self._failing_since, self._fault_at)
            else:
                self._note_answer(replica)
            raise
        finally:
            replica.in_flight -= 1
        self._note_answer(replica)
        return result

    def _read(self, request: Request[T], reply: Any) -> T:
        try:
            return request.read(reply)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise BadReply(f"bad reply, {problem}: {self.transport.quote(reply)}") from None

    def _note_answer(self, replica: Replica) -> None:
        if replica.down_since is not None:
            logger.warning("%s is answering again", public(replica.url))
        replica.succeed()
        self._failing_since = math.inf

    def _outage_seconds(self, began: float) -> float:
        return max(time.monotonic() - max(self._failing_since, began), 0.0)

    def _hopeless_fault(self, began: float) -> Fault | None:
        """Without this, each request in the queue would wait out a timeout of its own."""
        fault = self._last_fault
        if (
            isinstance(fault, Stalled | Unreachable)
            and self._fault_at > began
            and self._outage_seconds(began) >= self.retry_seconds
            and all(replica.down_since is not None for replica in self.replicas.all)
        ):
            return self._giving_up(fault)
        return None

    def _giving_up(self, fault: Fault) -> Fault:
        asked = f", and it asks for a wait of {fault.retry_after:g} s" if fault.retry_after else ""
        return type(fault)(f"{fault}{asked}. Gave up, as retry_seconds is {self.retry_seconds:g}.")

    def _warn(self, fault: Fault, request: Request[T]) -> None:
        if time.monotonic() - self._warned_at >= WARNING_INTERVAL_SECONDS:
            self._warned_at = time.monotonic()
            seconds = self.retry_seconds
            limit = "until it works" if seconds == math.inf else f"for up to {seconds:g} s"
            if isinstance(fault, BadReply) or (fault.suspect and request.tries < math.inf):
                limit = "a few times"
            logger.warning("%s. Retrying %s.", fault, limit)


async def _encoded(body: Any) -> bytes | None:
    if callable(body):
        return await _writer.value().run(lambda: json.dumps(body()).encode())
    return None if body is None else json.dumps(body).encode()
