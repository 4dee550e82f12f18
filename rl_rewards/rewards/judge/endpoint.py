"""One chat request, in the form that this server takes, with a check that all of it was read."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rl_rewards.rewards.judge.images import Pictures, image_blocks
from rl_rewards.rewards.judge.prompt import Messages
from rl_rewards.rewards.judge.replies import ChatReply, parse_reply
from rl_rewards.rewards.judge.servers import Offer
from rl_rewards.rewards.judge.truncation import MIN_CONTEXT_TOKENS, PADDING, SentPrompt, TruncationDetector
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import Rejected, TooLong
from rl_rewards.runtime.http.replicas import Preference, Replica

ROUTE = "/chat/completions"
BYTES_A_TOKEN = 1 << 14

_LIMITS = ("max_tokens", "max_completion_tokens")
# The fields that a request can do without, each with the words by which a server refuses it.
_DISPENSABLE = {
    "max_tokens": "max_completion_tokens",
    "temperature": "temperature",
    "response_format": "response_format|json_schema|response_schema|structured output",
    "chat_template_kwargs": "chat_template",
}


class Exchange(NamedTuple):
    """A case's conversation with the server."""

    messages: Callable[[], Messages]
    is_small: bool  # so not worth a trip to another thread
    pictures: Pictures | None
    offer: Offer
    preference: Preference
    began: float

    def then(self, extend: Callable[[Messages], Messages]) -> "Exchange":
        return self._replace(messages=lambda: extend(self.messages()))


class Endpoint:
    def __init__(
        self, client: Client, model: str, extra_body: Mapping[str, Any], usage: Counter[str]
    ) -> None:
        self._client, self._model, self._extra_body, self._usage = client, model, extra_body, usage
        self._refused: set[str] = set()
        self._detectors: dict[Replica, TruncationDetector] = defaultdict(TruncationDetector)

    async def ask(self, exchange: Exchange, options: Mapping[str, Any]) -> ChatReply:
        """Raises `TooLong` also where the server dropped a part of the prompt without a word."""
        reply, size = await self._send(exchange, options)
        truncates = reply.from_ollama or exchange.offer.cuts_prompts
        tokens = reply.usage.get("prompt_tokens", 0)
        if truncates is False or tokens < MIN_CONTEXT_TOKENS:
            return reply

        async def count_padded() -> int:
            longer, _ = await self._send(exchange.then(_padded), options)
            return longer.usage.get("prompt_tokens", 0)

        prompt = SentPrompt(size, tokens, count_padded)
        await self._detectors[exchange.preference[0]].check(prompt, always_test=bool(truncates))
        return reply

    async def _send(self, exchange: Exchange, options: Mapping[str, Any]) -> tuple[ChatReply, int]:
        """Send the request, without the fewest optional fields that the server insists on losing.

        An error may name a field only because it quotes the request. So a field is dropped from later
        requests only once a retry without it has succeeded.
        """
        attempts: list[set[str]] = [set()]  # Each holds the fields to leave out. The smallest come first.
        for left_out in attempts:
            fields = self._fields(options, self._refused | left_out)
            try:
                result = await self._post(exchange, fields, options["max_tokens"] or 1)
            except TooLong:
                raise
            except Rejected as error:
                refusal = error
                for name in self._fields_named_in(error, fields):
                    if left_out | {name} not in attempts:
                        attempts.append(left_out | {name})
            else:
                self._refused |= left_out
                return result
        raise refusal

    def _fields_named_in(self, error: Rejected, fields: Mapping[str, Any]) -> list[str]:
        """Return the request's optional fields that the error mentions, apart from those in `extra_body`."""
        sent = [name for name in _DISPENSABLE if name in fields and name not in self._extra_body]
        return [name for name in sent if re.search(_DISPENSABLE[name], str(error), re.IGNORECASE)]

    async def _post(
        self, exchange: Exchange, fields: Mapping[str, Any], max_tokens: int
    ) -> tuple[ChatReply, int]:
        size = 0

        def body() -> dict[str, Any]:
            nonlocal size
            messages = exchange.messages()
            size = sum(len(message["content"].encode(errors="replace")) for message in messages)
            return {"messages": _with_pictures(messages, exchange.pictures), **fields}

        room = BYTES_A_TOKEN * max_tokens
        request = Request(ROUTE, body() if exchange.is_small else body, parse_reply, room)
        reply = await self._client.send(request, exchange.began, exchange.preference)
        self._usage.update(reply.usage)
        return reply, size

    def _fields(self, options: Mapping[str, Any], left_out: set[str]) -> dict[str, Any]:
        """A limit in `extra_body` may rename ours or raise it, but never cuts a reply shorter."""
        fields, extra = {"model": self._model, **options}, dict(self._extra_body)
        ours = fields.pop("max_tokens")
        name = _LIMITS[1] if extra.get(_LIMITS[1]) or _LIMITS[0] in left_out else _LIMITS[0]
        if name not in extra or extra[name] is not None:
            limits = [
                limit for limit in (ours, *(extra.pop(n, None) for n in _LIMITS)) if isinstance(limit, int)
            ]
            fields[name] = max(limits, default=None)
        fields = {key: value for key, value in fields.items() if key not in left_out} | extra
        return {key: value for key, value in fields.items() if value is not None}


def _padded(messages: Messages) -> Messages:
    return [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + PADDING}]


def _with_pictures(messages: Messages, pictures: Pictures | None) -> Messages:
    if pictures is None:
        return messages
    first = next(n for n, message in enumerate(messages) if message["role"] == "user")
    blocks = [*image_blocks(pictures), {"type": "text", "text": messages[first]["content"]}]
    return [*messages[:first], {"role": "user", "content": blocks}, *messages[first + 1 :]]
