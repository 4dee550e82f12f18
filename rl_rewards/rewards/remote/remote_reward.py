"""A reward served over HTTP."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from pydantic import NonNegativeFloat, PositiveInt

from rl_rewards.chat.quoting import MIN_CUT_CHARS, shorten
from rl_rewards.core.call import current_call, merge_with_other_callers
from rl_rewards.core.check import Check
from rl_rewards.core.columns import Missing
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import FatalError, UsageError, suggest
from rl_rewards.models.engine_reward import ModelName
from rl_rewards.models.families.base import FamilyOptions, LabelChoice, Reduction
from rl_rewards.models.model_cards import model_card_rows
from rl_rewards.rewards.http_reward import HttpSettings
from rl_rewards.rewards.remote.check import server_rows
from rl_rewards.rewards.remote.protocols import NativeProtocol, OpenRLHFProtocol, Protocol
from rl_rewards.rewards.remote.token_protocols import SGLangProtocol, TokenIdProtocol, VllmProtocol
from rl_rewards.rewards.reward_model import FamilyName
from rl_rewards.rewards.served import Compared
from rl_rewards.rewards.text_only import refuse_images
from rl_rewards.runtime.batcher import Deliver
from rl_rewards.runtime.http.client import Client
from rl_rewards.runtime.http.faults import Fault, TooLong
from rl_rewards.runtime.http.replicas import Preference, Replica
from rl_rewards.runtime.http.urls import parse_urls
from rl_rewards.runtime.loop import in_thread, together

PROTOCOLS: dict[str, type[Protocol]] = {
    "openrlhf": OpenRLHFProtocol,
    "native": NativeProtocol,
    "vllm": VllmProtocol,
    "sglang": SGLangProtocol,
}

TRIES_BEFORE_SPLITTING = 2


class _EncodedSample(NamedTuple):
    sample: Sample
    encoded: Any
    key: str  # It is equal for samples that the server cannot tell apart.
    prompt_digest: str


@settings
class RemoteReward(HttpSettings):
    """Gets its scores from a server, or from several replicas of one, and waits out a restart.

    Args:
        url: The server, or its replicas as a list or joined by commas. The route may be left off.
        protocol: What the server speaks: "native" for `rl-rewards serve`, "openrlhf" for any `/get_reward`,
            and "vllm" or "sglang" for a reward model on that engine.
        retry_seconds: How long a call keeps trying before its samples fail. None tries for ever.
        batch_size: The most samples in a request. None sends each call as one request, for a server that
            compares the samples in it. "native" does that by itself when the server needs it.
        images: False scores the text of samples that have pictures. Otherwise such samples are an error,
            except with "native", where the server's reward decides.
        timeout: Seconds for one try of one request, from when it is sent.
        max_in_flight: The most requests at once from this process, over all replicas.
        requests_per_second: The most requests a second from this process, retries included.
        api_key_env: The environment variable that holds the bearer token. By default it is
            `RL_REWARDS_TOKEN`, and "" sends no token.
        model: For "vllm" and "sglang", the served model, by whose rules samples are tokenised here. By
            default the server is asked. The settings after this one are for those two protocols as well.
        family: How the model gives a score, as for `RewardModel`. By default it is detected.
        tokenizer: Another tokenizer's name or folder. "openrlhf" takes it too, and writes samples in that
            tokenizer's chat template.
        base: The model whose config fits bare weights, or that a LoRA adapter belongs to.
        revision: A branch, tag or commit of `model` on the Hub.
        trust_remote_code: Allow the checkpoint's or the tokenizer's own code to run.
        max_length: The most tokens in an input. A longer one loses the middle of its completion. If the
            server's context is shorter than the model's, set this just below it.
        separator: What goes between the prompt and the completion if there is no chat template.
        label: For a classifier with several outputs, the name or index of the one to read, or a weight for
            each name that counts.
        normalize: For an OpenRLHF model, apply the mean and the standard deviation in its config.
        reduce: For a model that scores each step, how steps make one score: "min" (the default), "mean",
            "product" or "last".

    Example:
        >>> from rl_rewards import RemoteReward, Sample
        >>> reward = RemoteReward("http://127.0.0.1:5000", protocol="native")
        >>> (score,) = reward.score([Sample("What is 3 + 4?", "7", reference="7")])  # doctest: +SKIP
    """

    url: str | Sequence[str]
    protocol: str = "openrlhf"
    retry_seconds: NonNegativeFloat | None = 600
    _: KW_ONLY
    batch_size: PositiveInt | None = 32
    images: bool | None = None
    # The rest are `RewardModel`'s settings, for the protocols that tokenise in this process.
    model: ModelName | None = None
    family: FamilyName | None = None
    tokenizer: ModelName | None = None
    base: ModelName | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    max_length: PositiveInt | None = None
    separator: str = ""
    label: LabelChoice | None = None
    normalize: bool = False
    reduce: Reduction | None = None

    def __post_init__(self) -> None:
        parse_urls(self.url)
        self.protocol = self.protocol.strip().lower()
        if self.protocol not in PROTOCOLS:
            raise UsageError(f"unknown protocol '{self.protocol[:40]}'. {suggest(self.protocol, PROTOCOLS)}")
        for name in TokenIdProtocol.model_settings:
            if self._is_set(name) and name not in PROTOCOLS[self.protocol].model_settings:
                raise UsageError(f"RemoteReward: {name} has no effect with the protocol '{self.protocol}'")
        if self.images is not None and self.protocol == "native":
            raise UsageError("RemoteReward: with the protocol 'native', set images on the server's reward")

    @property
    def scope(self) -> str:
        # Only our own server can say whether its scores depend on each other, and it does so at the first
        # call. If they do not, `evaluate` merges its requests with those of other callers.
        return "sample" if self.batch_size and self.protocol != "native" else "call"

    @property
    def traits(self) -> Traits:
        traits = Traits(needs_reference=False, needs_prompt=True, parts=(), per_caller=True)
        if self.protocol == "native":  # The server is told what is missing, and refuses it itself.
            return replace(traits, needs_prefill=None)
        return replace(traits, needs_reference=None) if self.protocol == "openrlhf" else traits

    @cached_property
    def _protocol(self) -> Protocol:
        given = {name: getattr(self, name) for name in TokenIdProtocol.model_settings}
        given["model"] = self.model or ""
        return PROTOCOLS[self.protocol](FamilyOptions(**given))

    @cached_property
    def _client(self) -> Client:
        return self._new_client(self.max_in_flight)

    @cached_property
    def _unlimited_client(self) -> Client:
        """Requests that a server holds for their siblings must not take the slots that those need."""
        return self._new_client(sys.maxsize)

    def _new_client(self, max_in_flight: int) -> Client:
        urls = [self._protocol.base_url(url) for url in parse_urls(self.url)]
        return self._connect(urls, self.retry_seconds, "RL_REWARDS_TOKEN", max_in_flight)

    def setup(self) -> None:
        _ = self._client

    def teardown(self) -> None:
        vars(self).pop("_protocol", None)
        for name in ("_client", "_unlimited_client"):
            if client := vars(self).pop(name, None):
                client.transport.close()

    def self_check(self) -> Iterator[Check]:
        rows = list(server_rows(self, reads_columns=self.protocol == "native"))
        yield from rows
        if self.model and all(row.passed for row in rows):
            yield from model_card_rows(self, self._protocol.options)

    async def ask_what_is_compared(self) -> Compared | None:
        """Return which samples the served reward compares. Only "native" can tell, if the server is up."""
        if self.protocol != "native":
            return None
        with suppress(Fault):  # The samples meet the same fault, and report it.
            await self._protocol.prepare(self._client, time.monotonic())
        return self._protocol.compares

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        if self.protocol != "native" and self.images is not False:
            refuse_images(self.__name__, samples)
        missing = current_call.get().missing
        requests = _Requests(self._client, self._protocol, missing)
        await self._protocol.prepare(requests.client, requests.began)
        if self._protocol.holds_requests:
            requests.client = self._unlimited_client

        # A sample that cannot be encoded has its failed score in this list.
        encoded = await in_thread(lambda: [requests.encode(sample) for sample in samples])
        items = [item for item in encoded if isinstance(item, _EncodedSample)]
        if self.batch_size is None or self._protocol.whole_batch:
            scores = await requests.score_whole(items)
        else:
            work = partial(self._score_in_batches, self.batch_size, missing)
            scores = await merge_with_other_callers(work, items)
        if self._protocol.needs_native and self.batch_size:
            raise UsageError(
                "the served reward compares a group's samples, but the protocol 'openrlhf' splits groups "
                "and sends equal samples once. Set protocol='native'."
            )
        remaining = iter(scores)
        return [next(remaining) if isinstance(item, _EncodedSample) else item for item in encoded]

    async def _score_in_batches(
        self, size: int, missing: Missing, items: Sequence[_EncodedSample], deliver: Deliver[Score]
    ) -> list[Score]:
        return await _Requests(self._client, self._protocol, missing).score_in_batches(items, size, deliver)


class _Requests:
    """The requests of one call. They share a start time, so in an outage they give up together."""

    def __init__(self, client: Client, protocol: Protocol, missing: Missing) -> None:
        self.client, self.protocol, self.missing = client, protocol, missing
        self.began = time.monotonic()

    def encode(self, sample: Sample) -> _EncodedSample | Score:
        try:
            data = self.protocol.encode(sample)
            return _EncodedSample(sample, data, json.dumps(data), digest(sample.prompt))
        except FatalError:
            raise
        except Exception as error:  # Only this sample fails.
            return Score.failed(error)

    async def score_whole(self, items: Sequence[_EncodedSample]) -> list[Score]:
        if not items:
            return []
        (preference,) = self.client.replicas.assign([items[0].prompt_digest])
        request = self.protocol.request([item.encoded for item in items], self.missing)
        try:
            return await self.client.send(request, self.began, preference)
        except Fault as fault:
            self.protocol.check_fault(fault)
            raise

    async def score_in_batches(
        self, items: Sequence[_EncodedSample], size: int, deliver: Deliver[Score]
    ) -> list[Score]:
        positions, scores = defaultdict(list), {}
        for position, item in enumerate(items):
            positions[item.key].append(position)

        def record(item: _EncodedSample, score: Score) -> None:
            scores[item.key] = score
            for position in positions[item.key]:
                deliver(position, score)

        distinct = [items[first] for first, *_ in positions.values()]
        batches = _pack(
            distinct, self.client.replicas.assign([item.prompt_digest for item in distinct]), size
        )
        await together(self._score(batch, preference, record) for batch, preference in batches)
        return [scores[item.key] for item in items]

    async def _score(
        self,
        batch: Sequence[_EncodedSample],
        preference: Preference,
        record: Callable[[_EncodedSample, Score], None],
    ) -> None:
        """Send one batch. If that goes wrong, halve the batch until the bad sample is alone."""
        request = self.protocol.request([item.encoded for item in batch], self.missing)
        if len(batch) > 1:
            request = replace(request, tries=TRIES_BEFORE_SPLITTING)
        try:
            scores = await self.client.send(request, self.began, preference)
        except Fault as fault:
            if fault.suspect and len(batch) > 1:
                half = len(batch) // 2
                await together(self._score(part, preference, record) for part in (batch[:half], batch[half:]))
                return
            if isinstance(fault, TooLong):
                scores = [await self._score_shortened(batch[0].sample, preference, fault)]
            else:
                self.protocol.check_fault(fault)
                scores = [Score.failed(fault)] * len(batch)
        for item, score in zip(batch, scores, strict=True):
            record(item, score)

    async def _score_shortened(self, sample: Sample, preference: Preference, fault: Fault) -> Score:
        """Halve a completion that is too long for the server, until it fits."""
        text = read(sample).written
        limit = len(text)
        while isinstance(fault, TooLong) and limit > MIN_CUT_CHARS:
            limit = max(limit // 2, MIN_CUT_CHARS)
            shorter = await in_thread(self.protocol.encode, replace(sample, completion=shorten(text, limit)))
            try:
                (score,) = await self.client.send(
                    self.protocol.request([shorter], self.missing), self.began, preference
                )
            except Fault as error:
                fault = error
            else:
                score = self.protocol.score_of_shortened(score)
                note = f"completion cut from {len(text):,} to {limit:,} characters to fit the server"
                return replace(score, reason=f"{score.reason}; {note}".removeprefix("; "))
        return Score.failed(fault)


def _pack(
    items: Sequence[_EncodedSample], preferences: Sequence[Preference], size: int
) -> Iterator[tuple[list[_EncodedSample], Preference]]:
    """Yield batches of up to `size`, each for one replica. A prompt's samples stay together if they fit."""
    groups = defaultdict(list)
    for item, preference in zip(items, preferences, strict=True):
        groups[item.prompt_digest, preference].append(item)
    filling: dict[Replica, tuple[list[_EncodedSample], Preference]] = {}
    for (_, preference), group in groups.items():
        replica = preference[0]
        for start in range(0, len(group), size):
            piece = group[start : start + size]
            if replica in filling and len(filling[replica][0]) + len(piece) > size:
                yield filling.pop(replica)
            filling.setdefault(replica, ([], preference))[0].extend(piece)
    yield from filling.values()
