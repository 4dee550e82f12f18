"""A judge behind an OpenAI-compatible server."""

import asyncio
import math
import time
from collections.abc import Sequence

from yarl import URL

from rl_rewards.errors import RewardError
from rl_rewards.rewards.judge.case import TOO_LONG, Case
from rl_rewards.rewards.judge.endpoint import ROUTE, Exchange
from rl_rewards.rewards.judge.images import UnreadableImage
from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.scoring import Reading
from rl_rewards.rewards.judge.servers import Offer, ServerProbe
from rl_rewards.rewards.judge.verdicts import TOP_LOGPROBS, ByLogprobs, ByText
from rl_rewards.runtime.http.client import Client
from rl_rewards.runtime.http.faults import Denied, Fault, Rejected, TooLong
from rl_rewards.runtime.http.replicas import Preference
from rl_rewards.runtime.http.urls import with_route, without_route
from rl_rewards.runtime.loop import together

# What to try when a server's refusal has these words.
_ADVICE = {
    "logprob": 'If the model gives no logprobs, set verdict="text". '
    f"If it gives fewer than {TOP_LOGPROBS}, say 5, set extra_body: {{top_logprobs: 5}}.",
    "output limit": 'The model thinks before it answers: set verdict="text", with no low limit on tokens.',
}


def base_url(url: URL) -> URL:
    return without_route(url, ROUTE) if url.path.strip("/") else with_route(url, "/v1")


class RemoteJudge:
    def __init__(self, client: Client, model: str, reader: ByLogprobs | ByText) -> None:
        self._client, self._model, self._reader = client, model, reader
        self._offers: dict[Labels, Offer] = {}
        self._probing: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}
        self._unclear_at = -math.inf

    def close(self) -> None:
        self._client.transport.close()

    async def read(self, cases: Sequence[Case]) -> list[Reading | RewardError]:
        alike = {
            labels: [case for case in cases if case.labels is labels] for labels in {c.labels for c in cases}
        }
        results = await together(self._read_alike(*job) for job in alike.items())
        readings = dict(zip(alike, map(iter, results), strict=True))
        return [next(readings[case.labels]) for case in cases]

    async def _read_alike(self, labels: Labels, cases: Sequence[Case]) -> list[Reading | RewardError]:
        began, unknown = time.monotonic(), Offer(labels)
        if offer := self._offers.get(labels) or await self._probe(labels, began):
            return await self._read_all(cases, offer, began)
        # Either the server is down, or it only lacks the probe's routes. The verdicts tell which.
        readings = await self._read_all(cases, unknown, began)
        if all(isinstance(reading, Fault) and reading.transient for reading in readings):
            return readings
        offer = await self._probe(labels, time.monotonic()) or self._offers.setdefault(labels, unknown)
        return readings if offer == unknown else await self._read_all(cases, offer, time.monotonic())

    async def _probe(self, labels: Labels, began: float) -> Offer | None:
        """Learn what the server offers. None if it gave no clear answer."""
        asked = time.monotonic()
        async with self._probing.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if labels not in self._offers and self._unclear_at < asked:  # calls that meet share one answer
                try:
                    self._offers[labels] = await ServerProbe(self._client, began, self._model).offer(labels)
                except Fault:
                    self._unclear_at = time.monotonic()
        return self._offers.get(labels)

    async def _read_all(
        self, cases: Sequence[Case], offer: Offer, began: float
    ) -> list[Reading | RewardError]:
        preferences = self._client.replicas.assign([case.prefix_key for case in cases])
        order = list(range(len(cases)))
        if offer.cuts_prompts is None:
            # The longest prompt goes first, so that its test for truncation vouches for the others.
            longest = max(order, key=lambda n: cases[n].size)
            order.insert(0, order.pop(longest))
        readings = await self._client.map(lambda n: self._read(cases[n], offer, preferences[n], began), order)
        by_position = dict(zip(order, readings, strict=True))
        return [by_position[n] for n in range(len(cases))]

    async def _read(
        self, case: Case, offer: Offer, preference: Preference, began: float
    ) -> Reading | RewardError:
        for draft in case.drafts():
            exchange = Exchange(draft.messages, case.is_small, case.pictures, offer, preference, began)
            try:
                reading = await self._reader.verdict(exchange)
                return reading._replace(note=draft.note) if draft.note else reading
            except TooLong as error:
                too_long = str(error)
            except RewardError as error:
                return _with_advice(error, case)
        return _with_advice(TooLong(f"{TOO_LONG}. {too_long}"), case)


def _with_advice(error: RewardError, case: Case) -> RewardError:
    """Return the error, with the setting that may cure it."""
    if isinstance(error, Denied | Rejected):
        for words, advice in _ADVICE.items():
            if words in str(error).lower():
                return type(error)(f"{error}. {advice}")
    may_be_images = isinstance(error, UnreadableImage) or (isinstance(error, Fault) and error.suspect)
    if case.pictures is not None and may_be_images:
        cause = str(error).rstrip(".")
        return type(error)(f"{cause}. To judge samples without their images, set images=False.")
    return error
