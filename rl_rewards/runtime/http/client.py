"""The HTTP client. It limits, balances and retries requests, so that an outage costs only time."""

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

from rl_rewards.runtime.http.faults import BadReply, Fault, TimedOut, Unreachable
from rl_rewards.runtime.http.replicas import Preference, Replica, Replicas, choose_replica
from rl_rewards.runtime.http.transport import Transport
from rl_rewards.runtime.http.urls import public
from rl_rewards.runtime.loop import Worker, together
from rl_rewards.runtime.process import PerProcess

logger = logging.getLogger(__name__)

T = TypeVar("T")
Job = TypeVar("Job")

MIN_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 5.0
MAX_BAD_REPLIES = 5
MAX_REPLY_BYTES = 1 << 20
WARNING_INTERVAL_SECONDS = 30
MAX_NEW_TASKS = 128  # Starting more in one turn of the loop would stall its other work.
POLL_SECONDS = 0.02

# One thread encodes all large bodies, because several would starve the loop of the GIL.
_encoder_thread = PerProcess(lambda: functools.cache(Worker))


@dataclass(frozen=True)
class Request(Generic[T]):
    """One request, and how to read its reply.

    Args:
        route: The path to add to the replica's URL.
        body: JSON data, or None for a GET. It may be a function, which is called off the loop for each
            attempt, so that a queued request holds no large body.
        read: Turns the reply's JSON into the result. If it fails on the JSON's shape, that is a `BadReply`.
        extra_reply_bytes: How far the reply may exceed `MAX_REPLY_BYTES`.
        tries: The most attempts. Only a fault that the request itself may have caused counts as one.
    """

    route: str
    body: Any
    read: Callable[[Any], T]
    extra_reply_bytes: int = 0
    tries: float = math.inf


class Client:
    """Sends requests, and holds what outlives a call: connections, the rate limit and the servers' health."""

    def __init__(
        self, urls: Sequence[URL], transport: Transport, retry_seconds: float | None, rate: float | None
    ) -> None:
        self.transport = transport
        self.replicas = Replicas(urls)
        self.retry_seconds = math.inf if retry_seconds is None else retry_seconds
        self._request_interval = 1 / rate if rate else 0.0
        self._next_request_at = -math.inf
        self._warned_at = -math.inf
        self._outage_began_at = math.inf  # This is the time of the first fault since any replica answered.
        self._last_fault: Fault | None = None
        self._last_fault_at = -math.inf

    async def send(self, request: Request[T], began: float, preference: Preference | None = None) -> T:
        """Return the request's result, or raise a `Fault`. `began` is the call's `time.monotonic()`.

        A request gives up after `retry_seconds` of its own retrying, or of an outage. Time in the queue
        does not count, and neither does the part of an outage that came before the call.
        """
        preference = preference or self.replicas.all
        tried: set[Replica] = set()
        retried_seconds = 0.0
        backoff = MIN_BACKOFF_SECONDS
        counted_tries = 0
        bad_replies = 0
        while True:
            async with self.transport.slots:
                if self._last_fault and self._is_down_for_good(began):
                    # Without this, each request in the queue would wait out a timeout of its own.
                    final_fault = self._giving_up(self._last_fault)
                    await asyncio.sleep(0)  # A long queue must not fail in a single turn of the loop.
                    raise final_fault
                body = await _encode_body(request.body)
                attempt_began = time.monotonic()
                replica = await self._wait_for_replica(preference, tried, began)
                try:
                    return await self._attempt(request, body, replica)
                except Fault as error:
                    fault = error.with_traceback(None)  # The traceback's frames would keep the body alive.
                del body

            if tried:
                retried_seconds += time.monotonic() - attempt_began
            tried.add(replica)
            if fault.suspect:
                counted_tries += 1
            if isinstance(fault, BadReply):
                bad_replies += 1
            if not fault.transient or bad_replies >= MAX_BAD_REPLIES:
                raise fault
            self._warn_of_retry(fault, request)

            has_untried_replica = any(other.ready and other not in tried for other in preference)
            if not has_untried_replica:
                seconds_left = self.retry_seconds - max(retried_seconds, self._outage_seconds(began))
                if seconds_left <= fault.retry_after:
                    raise self._giving_up(fault)
                pause = min(fault.retry_after + backoff * random.uniform(0.5, 1), seconds_left)
                await asyncio.sleep(pause)
                retried_seconds += pause
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            # This comes after the pause, because the caller may send a smaller request at once.
            if counted_tries >= request.tries:
                raise fault

    async def map(self, work: Callable[[Job], Awaitable[T]], jobs: Sequence[Job]) -> list[T]:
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

    async def _wait_for_replica(self, preference: Preference, tried: set[Replica], began: float) -> Replica:
        """Wait for the replica's cooldown and for the rate limit, and return the replica to send to.

        The caller holds a slot meanwhile, so a queue of any length sends only a trickle to a dead server.
        """
        cooldown = choose_replica(preference, tried).cooldown_until - time.monotonic()
        if cooldown > 0:
            seconds_left = self.retry_seconds - self._outage_seconds(began)
            if seconds_left > 0:
                await asyncio.sleep(min(cooldown, seconds_left))
        if self._request_interval:
            now = time.monotonic()
            start_at = max(self._next_request_at, now)
            self._next_request_at = start_at + self._request_interval
            await asyncio.sleep(start_at - now)
        return choose_replica(preference, tried)

    async def _attempt(self, request: Request[T], body: bytes | None, replica: Replica) -> T:
        """Send the request once, and record what that shows of the replica's health."""
        url = replica.url_of(request.route)
        sent_at = time.monotonic()
        replica.in_flight += 1
        try:
            reply = await self.transport.send(url, body, MAX_REPLY_BYTES + request.extra_reply_bytes)
            result = self._read_reply(request, reply)
        except Fault as fault:
            fault.args = (f"{public(url)}: {fault}",)
            if fault.transient and not isinstance(fault, BadReply):
                replica.record_fault(fault, sent_at)
                self._last_fault = fault
                self._last_fault_at = time.monotonic()
                self._outage_began_at = min(self._outage_began_at, self._last_fault_at)
            else:
                self._record_answer(replica)
            raise
        finally:
            replica.in_flight -= 1
        self._record_answer(replica)
        return result

    def _read_reply(self, request: Request[T], reply: Any) -> T:
        try:
            return request.read(reply)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise BadReply(f"bad reply, {problem}: {self.transport.quote(reply)}") from None

    def _record_answer(self, replica: Replica) -> None:
        if replica.down_since is not None:
            logger.warning("%s is answering again", public(replica.url))
        replica.record_answer()
        self._outage_began_at = math.inf

    def _outage_seconds(self, began: float) -> float:
        """Return how long no replica has answered, counting from the start of the call at the earliest."""
        return max(time.monotonic() - max(self._outage_began_at, began), 0.0)

    def _is_down_for_good(self, began: float) -> bool:
        """Tell whether every replica has been silent or unreachable for `retry_seconds` of this call."""
        return (
            isinstance(self._last_fault, TimedOut | Unreachable)
            and self._last_fault_at > began
            and self._outage_seconds(began) >= self.retry_seconds
            and all(replica.down_since is not None for replica in self.replicas.all)
        )

    def _giving_up(self, fault: Fault) -> Fault:
        """Return a fault of the same class that says why there is no further retry."""
        asked = f", and it asks for a wait of {fault.retry_after:g} s" if fault.retry_after else ""
        return type(fault)(f"{fault}{asked}. Gave up, as retry_seconds is {self.retry_seconds:g}.")

    def _warn_of_retry(self, fault: Fault, request: Request[T]) -> None:
        if time.monotonic() - self._warned_at < WARNING_INTERVAL_SECONDS:
            return
        self._warned_at = time.monotonic()
        if isinstance(fault, BadReply) or (fault.suspect and request.tries < math.inf):
            how_long = "a few times"
        elif self.retry_seconds == math.inf:
            how_long = "until it works"
        else:
            how_long = f"for up to {self.retry_seconds:g} s"
        logger.warning("%s. Retrying %s.", fault, how_long)


async def _encode_body(body: Any) -> bytes | None:
    if body is None:
        return None
    if callable(body):
        return await _encoder_thread.value().run(lambda: json.dumps(body()).encode())
    return json.dumps(body).encode()
