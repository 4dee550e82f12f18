"""The two ways to get a verdict from a server: by its logprobs, or from its text."""

from dataclasses import dataclass
from typing import Any

from rl_rewards.errors import RewardError, excerpt
from rl_rewards.rewards.judge.endpoint import Endpoint, Exchange
from rl_rewards.rewards.judge.labels import Logprobs
from rl_rewards.rewards.judge.reasoning import ask_for_verdict, find_verdict, verdict_in_text
from rl_rewards.rewards.judge.replies import ChatReply, ReplyToken, along_the_verdict
from rl_rewards.rewards.judge.scoring import Reading
from rl_rewards.runtime.loop import together

TOP_LOGPROBS = 20  # the most that OpenAI gives, and vLLM by default
MIN_FOLLOWED = 1e-3  # a fork that is less likely is not worth a request
SHORT_REPLY_TOKENS = 64


@dataclass(frozen=True)
class ByLogprobs:
    endpoint: Endpoint
    reasoning_tokens: int

    async def verdict(self, exchange: Exchange) -> Reading:
        labels = exchange.offer.labels
        if self.reasoning_tokens:
            reply = await self._ask(exchange, self.reasoning_tokens, chat_template_kwargs=None)
            texts = [token.text for token in reply.with_logprobs()]
            position = None if reply.cut_off else find_verdict(texts, labels)
            if position is not None:
                return Reading(
                    labels.probabilities(*along_the_verdict(reply.tokens[position:], labels)), texts[position]
                )
            exchange = exchange.then(lambda messages: ask_for_verdict(messages, "".join(texts), labels))
        reply = await self._ask(exchange, 1 + max(map(len, labels.forks), default=0))
        return await self._with_forks(exchange, reply.with_logprobs())

    async def _with_forks(self, exchange: Exchange, tokens: list[ReplyToken]) -> Reading:
        labels = exchange.offer.labels
        after, written = along_the_verdict(tokens, labels)
        while exchange.offer.continuing is not None and (forks := labels.open_forks(after, MIN_FOLLOWED)):
            after |= zip(
                forks, await together(self._after(exchange, labels.forks[f]) for f in forks), strict=True
            )
        return Reading(labels.probabilities(after, written), tokens[0].text)

    async def _after(self, exchange: Exchange, start: str) -> Logprobs:
        begun = exchange.then(lambda messages: [*messages, {"role": "assistant", "content": start}])
        reply = await self._ask(begun, 1, **(exchange.offer.continuing or {}))
        return reply.tokens[0].measured() if reply.tokens else []  # some leave out the token that ends a turn

    async def _ask(self, exchange: Exchange, max_tokens: int, **more: Any) -> ChatReply:
        options = {
            "max_tokens": max_tokens,
            "temperature": 0,
            "logprobs": True,
            "top_logprobs": TOP_LOGPROBS,
            "logprob_token_ids": exchange.offer.token_ids,
            "chat_template_kwargs": exchange.offer.no_thinking,
        }
        return await self.endpoint.ask(exchange, options | more)


@dataclass(frozen=True)
class ByText:
    endpoint: Endpoint
    reasoning_tokens: int

    async def verdict(self, exchange: Exchange) -> Reading:
        labels = exchange.offer.labels
        reply, label = await self._ask(exchange, self.reasoning_tokens)
        if label is None and self.reasoning_tokens and (reasoning := reply.text):
            reply, label = await self._ask(exchange.then(lambda m: ask_for_verdict(m, reasoning, labels)), 0)
        if label is None:
            fix = (
                "It was cut off: raise reasoning_tokens" if reply.cut_off else "The template must ask for one"
            )
            raise RewardError(
                f"the judge gave no clear verdict among its labels ({excerpt(labels.ascending, 80)}); "
                f"it wrote {excerpt(reply.text)}. {fix}."
            )
        return Reading({each: float(each == label) for each in labels.ascending}, from_text=True)

    async def _ask(self, exchange: Exchange, reasoning_tokens: int) -> tuple[ChatReply, str | None]:
        offer = exchange.offer
        # A hosted model may think first, unseen and at any length. One's own server can be told not to.
        short = None if offer.continuing is None else SHORT_REPLY_TOKENS
        keys: dict[str, Any] = {"reasoning": {"type": "string"}} if reasoning_tokens else {}
        keys["verdict"] = {"type": "string", "enum": offer.labels.ascending}
        schema = {"type": "object", "properties": keys, "required": [*keys], "additionalProperties": False}
        options = {
            "max_tokens": reasoning_tokens or short,
            "temperature": 0,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "verdict", "strict": True, "schema": schema},
            },
            "chat_template_kwargs": None if reasoning_tokens else offer.no_thinking,
        }
        reply = await self.endpoint.ask(exchange, options)
        return reply, None if reply.cut_off else verdict_in_text(reply.text, offer.labels)
