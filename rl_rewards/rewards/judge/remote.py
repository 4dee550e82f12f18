"""A judge behind an OpenAI-compatible server."""

import asyncio
import functools
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from yarl import URL

from rl_rewards.errors import RewardError, excerpt
from rl_rewards.rewards.judge.capabilities import ServerCapabilities, ServerProbe
from rl_rewards.rewards.judge.endpoint import CHAT_ROUTE, ChatEndpoint, ChatReply, Conversation, ReplyToken
from rl_rewards.rewards.judge.labels import Labels, Logprobs, Verdict, normalize
from rl_rewards.rewards.judge.prompts import DOES_NOT_FIT, Prompt, UnreadableImage
from rl_rewards.rewards.judge.reasoning import ask_for_verdict, find_verdict, verdict_in_text
from rl_rewards.runtime.http.client import Client
from rl_rewards.runtime.http.faults import Denied, Fault, Rejected, TooLong
from rl_rewards.runtime.http.replicas import Preference
from rl_rewards.runtime.http.urls import with_route, without_route
from rl_rewards.runtime.loop import together

TOP_LOGPROBS = 20  # This is the most that OpenAI gives, and vLLM by default.
MIN_PREFIX_PROBABILITY = 1e-3  # An ambiguous prefix that is less likely is not worth a request.
MAX_SHORT_REPLY_TOKENS = 64

# This says what to try when a server's refusal has these words.
_ADVICE = {
    "logprob": 'If the model gives no logprobs, set verdict="text". '
    f"If it gives fewer than {TOP_LOGPROBS}, say 5, set extra_body: {{top_logprobs: 5}}.",
    "output limit": 'The model thinks before it answers: set verdict="text", with no low limit on tokens.',
}


def base_url(url: URL) -> URL:
    """Return the URL that the API's routes are added to. A bare host gets "/v1"."""
    if url.path.strip("/"):
        return without_route(url, CHAT_ROUTE)
    return with_route(url, "/v1")


class RemoteJudge:
    """Gets a server's verdicts on a batch of prompts."""

    def __init__(self, client: Client, model: str, reader: "LogprobReader | TextReader") -> None:
        self._client = client
        self._model = model
        self._reader = reader
        self._capabilities: dict[Labels, ServerCapabilities] = {}
        self._probe_locks: dict[asyncio.AbstractEventLoop, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._probe_failed_at = -math.inf

    async def verdicts(self, prompts: Sequence[Prompt]) -> list[Verdict | RewardError]:
        """Return each prompt's verdict, or the error that prevented it."""
        by_labels = defaultdict(list)
        for prompt in prompts:
            by_labels[prompt.labels].append(prompt)
        results = await together(self._probe_and_ask(labels, batch) for labels, batch in by_labels.items())
        verdicts: dict[Prompt, Verdict | RewardError] = {}
        for result in results:
            verdicts.update(result)
        return [verdicts[prompt] for prompt in prompts]

    def close(self) -> None:
        self._client.transport.close()

    async def _probe_and_ask(
        self, labels: Labels, prompts: Sequence[Prompt]
    ) -> dict[Prompt, Verdict | RewardError]:
        began = time.monotonic()
        capabilities = self._capabilities.get(labels) or await self._probe(labels, began)
        if capabilities:
            return await self._ask_all(prompts, capabilities, began)

        # Either the server is down, or it only lacks the probe's routes. The verdicts tell which.
        unknown = ServerCapabilities(labels)
        verdicts = await self._ask_all(prompts, unknown, began)
        if all(isinstance(verdict, Fault) and verdict.transient for verdict in verdicts.values()):
            return verdicts
        capabilities = await self._probe(labels, time.monotonic())
        if capabilities is None:
            capabilities = self._capabilities.setdefault(labels, unknown)
        if capabilities == unknown:
            return verdicts
        # The server has come up meanwhile, and can give better verdicts than those.
        return await self._ask_all(prompts, capabilities, time.monotonic())

    async def _probe(self, labels: Labels, began: float) -> ServerCapabilities | None:
        """Return the server's capabilities, or None if it gave no clear answer.

        Concurrent calls share one probe, whether it succeeds or fails.
        """
        waiting_since = time.monotonic()
        async with self._probe_locks[asyncio.get_running_loop()]:
            if labels not in self._capabilities and self._probe_failed_at < waiting_since:
                probe = ServerProbe(self._client, self._model, began)
                try:
                    self._capabilities[labels] = await probe.capabilities(labels)
                except Fault:
                    self._probe_failed_at = time.monotonic()
        return self._capabilities.get(labels)

    async def _ask_all(
        self, prompts: Sequence[Prompt], capabilities: ServerCapabilities, began: float
    ) -> dict[Prompt, Verdict | RewardError]:
        assigned = self._client.replicas.assign([prompt.prefix_key for prompt in prompts])
        preferences = dict(zip(prompts, assigned, strict=True))
        queue = list(prompts)
        if capabilities.truncates_prompts is None:
            # The longest prompt goes first, so that its test for truncation vouches for the others.
            longest = max(queue, key=lambda prompt: prompt.size)
            queue.remove(longest)
            queue.insert(0, longest)
        verdicts = await self._client.map(
            lambda prompt: self._ask(prompt, capabilities, preferences[prompt], began), queue
        )
        return dict(zip(queue, verdicts, strict=True))

    async def _ask(
        self, prompt: Prompt, capabilities: ServerCapabilities, preference: Preference, began: float
    ) -> Verdict | RewardError:
        """Return the verdict on one prompt, which is shortened until the server takes it."""
        for cuts in prompt.cuts_to_try():
            build_messages = functools.partial(prompt.messages, cuts)
            conversation = Conversation(
                build_messages, prompt.is_small, prompt.images, capabilities, preference, began
            )
            try:
                verdict = await self._reader.verdict(conversation)
            except TooLong as error:
                last_refusal = str(error)
                continue
            except RewardError as error:
                return _with_advice(error, prompt)
            return verdict._replace(note=prompt.describe(cuts)) if cuts else verdict
        return _with_advice(TooLong(f"{DOES_NOT_FIT}. {last_refusal}"), prompt)


def _with_advice(error: RewardError, prompt: Prompt) -> RewardError:
    """Return the error, with the setting that may cure it."""
    if isinstance(error, Denied | Rejected):
        for words, advice in _ADVICE.items():
            if words in str(error).lower():
                return type(error)(f"{error}. {advice}")
    may_be_images = isinstance(error, UnreadableImage) or (isinstance(error, Fault) and error.suspect)
    if prompt.images is not None and may_be_images:
        cause = str(error).rstrip(".")
        return type(error)(f"{cause}. To judge samples without their images, set images=False.")
    return error


@dataclass(frozen=True)
class LogprobReader:
    """Reads a verdict from the logprobs of the judge's tokens."""

    endpoint: ChatEndpoint
    reasoning_tokens: int

    async def verdict(self, conversation: Conversation) -> Verdict:
        capabilities = conversation.capabilities
        labels = capabilities.labels
        if self.reasoning_tokens:
            options = _logprob_options(capabilities, self.reasoning_tokens) | {"chat_template_kwargs": None}
            reply = await self.endpoint.complete(conversation, options)
            texts = [token.text for token in reply.require_tokens()]
            position = None if reply.is_cut_off else find_verdict(texts, labels)
            if position is not None:
                next_tokens, written_label = _follow_written_label(reply.tokens[position:], labels)
                return Verdict(labels.probabilities(next_tokens, written_label), texts[position])
            reasoning = "".join(texts)
            conversation = conversation.extended(
                lambda messages: ask_for_verdict(messages, reasoning, labels)
            )

        max_tokens = 1 + max(map(len, labels.ambiguous_prefixes), default=0)
        reply = await self.endpoint.complete(conversation, _logprob_options(capabilities, max_tokens))
        tokens = reply.require_tokens()
        next_tokens, written_label = _follow_written_label(tokens, labels)
        if capabilities.continue_options is not None:
            # The judge is also asked what would follow each likely prefix that it did not write.
            while prefixes := labels.unresolved_prefixes(next_tokens, MIN_PREFIX_PROBABILITY):
                answers = await together(self._tokens_after(prefix, conversation) for prefix in prefixes)
                next_tokens.update(zip(prefixes, answers, strict=True))
        return Verdict(labels.probabilities(next_tokens, written_label), tokens[0].text)

    async def _tokens_after(self, prefix: str, conversation: Conversation) -> Logprobs:
        """Return what the judge would write next, had its reply begun with this ambiguous prefix."""
        capabilities = conversation.capabilities
        begun_reply = {"role": "assistant", "content": capabilities.labels.ambiguous_prefixes[prefix]}
        options = _logprob_options(capabilities, max_tokens=1)
        options.update(capabilities.continue_options or {})
        reply = await self.endpoint.complete(
            conversation.extended(lambda messages: [*messages, begun_reply]), options
        )
        if not reply.tokens:
            return []  # Some servers leave out the token that ends a turn.
        return reply.tokens[0].measured_logprobs()


def _logprob_options(capabilities: ServerCapabilities, max_tokens: int) -> dict[str, Any]:
    return {
        "max_tokens": max_tokens,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": TOP_LOGPROBS,
        "logprob_token_ids": capabilities.label_token_ids,
        "chat_template_kwargs": capabilities.no_thinking_kwargs,
    }


def _follow_written_label(
    tokens: Sequence[ReplyToken], labels: Labels
) -> tuple[dict[str, Logprobs], str | None]:
    """Return what could follow "" and each ambiguous prefix that the judge wrote, and the label it wrote."""
    next_tokens = {"": tokens[0].measured_logprobs()}
    text = normalize(tokens[0].text)
    position = 1
    while text in labels.ambiguous_prefixes:
        if position == len(tokens):
            next_tokens[text] = []
            break
        next_tokens[text] = tokens[position].measured_logprobs()
        longer = normalize(text + tokens[position].text)
        if longer == text or not labels.begun_by(longer):
            break
        text = longer
        position += 1
    return next_tokens, labels.spelled_by(text.rstrip("."))


@dataclass(frozen=True)
class TextReader:
    """Reads a verdict from the judge's text, for a server that gives no logprobs."""

    endpoint: ChatEndpoint
    reasoning_tokens: int

    async def verdict(self, conversation: Conversation) -> Verdict:
        labels = conversation.capabilities.labels
        reply, label = await self._ask(conversation, self.reasoning_tokens)
        reasoning = reply.text
        if label is None and self.reasoning_tokens and reasoning:
            follow_up = conversation.extended(lambda messages: ask_for_verdict(messages, reasoning, labels))
            reply, label = await self._ask(follow_up, reasoning_tokens=0)
        if label is None:
            fix = (
                "It was cut off: raise reasoning_tokens"
                if reply.is_cut_off
                else "The template must ask for one"
            )
            raise RewardError(
                f"the judge gave no clear verdict among its labels ({excerpt(labels.ascending, 80)}); "
                f"it wrote {excerpt(reply.text)}. {fix}."
            )
        probabilities = dict.fromkeys(labels.ascending, 0.0) | {label: 1.0}
        return Verdict(probabilities, is_from_text=True)

    async def _ask(self, conversation: Conversation, reasoning_tokens: int) -> tuple[ChatReply, str | None]:
        """Return the judge's reply, and the label in it if there is a clear one."""
        capabilities = conversation.capabilities
        if reasoning_tokens:
            max_tokens = reasoning_tokens
        elif capabilities.continue_options is not None:
            max_tokens = MAX_SHORT_REPLY_TOKENS  # A self-hosted server can be told not to think.
        else:
            max_tokens = None  # A hosted model may think first, unseen and at any length.
        options = {
            "max_tokens": max_tokens,
            "temperature": 0,
            "response_format": _response_format(capabilities.labels, with_reasoning=reasoning_tokens > 0),
            "chat_template_kwargs": None if reasoning_tokens else capabilities.no_thinking_kwargs,
        }
        reply = await self.endpoint.complete(conversation, options)
        if reply.is_cut_off:
            return reply, None
        return reply, verdict_in_text(reply.text, capabilities.labels)


def _response_format(labels: Labels, with_reasoning: bool) -> dict[str, Any]:
    """Return the request for structured output, such as {"reasoning": "...", "verdict": "yes"}."""
    properties: dict[str, Any] = {}
    if with_reasoning:
        properties["reasoning"] = {"type": "string"}
    properties["verdict"] = {"type": "string", "enum": labels.ascending}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": schema}}
