"""A judge behind an OpenAI-compatible server."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from yarl import URL

from rl_rewards.errors import RewardError
from rl_rewards.http.client import Client, Request
from rl_rewards.http.faults import Denied, Fault, Rejected, TooLong
from rl_rewards.http.replicas import Preference
from rl_rewards.http.urls import with_route, without_route
from rl_rewards.judge.labels import Labels, Reading
from rl_rewards.judge.prompt import TOO_LONG, Case, Messages
from rl_rewards.judge.reasoning import ask_for_verdict, find_verdict
from rl_rewards.judge.vllm_server import VllmProbe

ROUTE = "/chat/completions"
TOP_LOGPROBS = 20  # the most that OpenAI gives, and vLLM by default
SENTINEL = -9999.0  # this or less means "not measured"
BYTES_A_TOKEN = 1 << 14

# What to try when a server's refusal has this word.
_ADVICE = {
    "logprob": f"If it gives fewer than {TOP_LOGPROBS}, say 5, set extra_body: {{top_logprobs: 5}}.",
    "max_completion_tokens": "If it does, set extra_body: {max_tokens: null, max_completion_tokens: 1}.",
}


def base_url(url: URL) -> URL:
    return without_route(url, ROUTE) if url.path.strip("/") else with_route(url, "/v1")


class _Token(NamedTuple):
    text: str
    alternatives: list[tuple[str, float]]


class _Reply(NamedTuple):
    tokens: list[_Token]
    cut_off: bool


class RemoteJudge:
    def __init__(
        self,
        client: Client,
        model: str,
        labels: Labels,
        reasoning_tokens: int,
        extra_body: Mapping[str, Any],
    ) -> None:
        self._client, self._model, self._labels = client, model, labels
        self._reasoning_tokens, self._extra_body = reasoning_tokens, extra_body
        self._vllm_options: Mapping[str, Any] | None = None  # not known yet

    def close(self) -> None:
        self._client.transport.close()

    async def read(self, cases: Sequence[Case]) -> list[Reading | RewardError]:
        began = time.monotonic()
        if not cases or self._vllm_options is not None or await self._probe(began):
            return await self._read_all(cases, began)
        # Either the server is down, or it only lacks the probe's routes. The verdicts tell which.
        readings = await self._read_all(cases, began)
        if all(isinstance(reading, Fault) and reading.transient for reading in readings):
            return readings
        if not await self._probe(time.monotonic()):
            self._vllm_options = self._vllm_options or {}
        return await self._read_all(cases, time.monotonic()) if self._vllm_options else readings

    async def _probe(self, began: float) -> bool:
        """Learn what the server offers. False if it gave no clear answer."""
        try:
            self._vllm_options = await VllmProbe(self._client, began, self._model).options(self._labels)
        except Fault:
            return False
        return True

    async def _read_all(self, cases: Sequence[Case], began: float) -> list[Reading | RewardError]:
        preferences = self._client.replicas.assign([case.opening for case in cases])
        return await self._client.each(
            lambda n: self._read(cases[n], preferences[n], began), range(len(cases))
        )

    async def _read(self, case: Case, preference: Preference, began: float) -> Reading | RewardError:
        for messages, note in case.attempts():
            try:
                return replace(await self._verdict(messages, preference, began), note=note)
            except TooLong as error:
                too_long = error
            except RewardError as error:
                return _explained(error)
        return RewardError(f"{TOO_LONG}. {too_long}")

    async def _verdict(
        self, messages: Callable[[], Messages], preference: Preference, began: float
    ) -> Reading:
        if self._reasoning_tokens:
            reply = await self._client.send(self._request(messages, reason=True), began, preference)
            texts = [token.text for token in reply.tokens]
            position = None if reply.cut_off else find_verdict(texts, self._labels)
            if position is not None:
                return self._reading(reply.tokens[position])
            messages = partial(self._follow_up, messages, "".join(texts))
        reply = await self._client.send(self._request(messages, reason=False), began, preference)
        return self._reading(reply.tokens[0])

    def _follow_up(self, messages: Callable[[], Messages], reasoning: str) -> Messages:
        return ask_for_verdict(messages(), reasoning, self._labels)

    def _request(self, messages: Callable[[], Messages], reason: bool) -> Request[_Reply]:
        max_tokens = self._reasoning_tokens if reason else 1
        body = {
            "model": self._model,
            "max_tokens": max_tokens,
            "temperature": 0,
            "logprobs": True,
            "top_logprobs": TOP_LOGPROBS,
            **(self._vllm_options or {}),
        }
        if reason:
            body.pop("chat_template_kwargs", None)
        body = {key: value for key, value in (body | dict(self._extra_body)).items() if value is not None}
        return Request(ROUTE, lambda: {"messages": messages(), **body}, _parse, BYTES_A_TOKEN * max_tokens)

    def _reading(self, token: _Token) -> Reading:
        measured = [(text, logprob) for text, logprob in token.alternatives if logprob > SENTINEL]
        if not measured:
            raise RewardError(
                "the judge's top_logprobs are empty, or hold only sentinel values such as -9999"
            )
        if max(logprob for _, logprob in measured) > 1e-3:
            raise RewardError(
                "the judge's logprobs are above 0; start vLLM without a --logprobs-mode of logits"
            )
        return Reading(self._labels.probabilities(measured), token.text)


def _parse(reply: Any) -> _Reply:
    choice = reply["choices"][0]
    tokens = (choice.get("logprobs") or {}).get("content")
    if not tokens:
        raise RewardError(
            "the judge's reply has null or empty logprobs; use a model and a server that give them"
        )
    return _Reply([_token(token) for token in tokens], choice.get("finish_reason") == "length")


def _token(data: Any) -> _Token:
    alternatives = [_entry(entry) for entry in data.get("top_logprobs") or ()]
    written = _entry(data)
    if alternatives and all(text != written[0] for text, _ in alternatives):
        alternatives.append(written)  # OpenAI can leave it out of its own list
    return _Token(written[0], alternatives)


def _entry(data: Any) -> tuple[str, float]:
    text, logprob = data["token"], data.get("logprob")
    if logprob is None:
        logprob = SENTINEL
    if not isinstance(text, str) or type(logprob) not in (int, float) or logprob != logprob:
        raise ValueError("a token is not text, or its logprob is NaN or not a number")
    return text, float(logprob)


def _explained(error: RewardError) -> RewardError:
    if isinstance(error, Denied | Rejected):
        for word, advice in _ADVICE.items():
            if word in str(error):
                return type(error)(f"{error}. The judge needs a model that gives logprobs. {advice}")
    return error
