"""A judge behind an OpenAI-compatible server."""

import asyncio
import functools
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from yarl import URL

from rl_rewards.errors import FatalError, RewardError, UsageError, excerpt
from rl_rewards.rewards.judge.capabilities import ServerCapabilities, ServerProbe
from rl_rewards.rewards.judge.endpoint import CHAT_ROUTE, ChatEndpoint, ChatReply, Conversation, ReplyToken
from rl_rewards.rewards.judge.images import WITHOUT_IMAGES, UnreadableImage
from rl_rewards.rewards.judge.labels import Labels, Logprobs, Verdict, normalize
from rl_rewards.rewards.judge.prompts import DOES_NOT_FIT, Prompt
from rl_rewards.rewards.judge.reasoning import (
    ask_for_verdict,
    find_verdict,
    thinking_judge_error,
    verdict_in_text,
)
from rl_rewards.rewards.judge.refusals import (
    REFUSAL_TOKENS,
    Answer,
    Outcome,
    may_begin_refusal,
    refusal_in,
    trace_refusals,
)
from rl_rewards.runtime.http.client import Client
from rl_rewards.runtime.http.faults import Denied, Fault, Rejected, TooLong
from rl_rewards.runtime.http.replicas import Preference
from rl_rewards.runtime.http.urls import with_route, without_route
from rl_rewards.runtime.loop import together

TOP_LOGPROBS = 20  # This is the most that OpenAI gives, and vLLM by default.
MIN_PREFIX_PROBABILITY = 1e-3  # An ambiguous prefix that is less likely is not worth a request.
MAX_SHORT_REPLY_TOKENS = 64
TRIAL_TOKENS = 256  # This is enough for a model to finish thinking about the trial question.

_BEGUN_VERDICT = {"role": "assistant", "content": "Verdict:"}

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

    def __init__(self, client: Client, reader: "LogprobReader | TextReader") -> None:
        self._client = client
        self._reader = reader
        self._capabilities: dict[Labels, ServerCapabilities] = {}
        self._probe_locks: dict[asyncio.AbstractEventLoop, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._probe_failed_at = -math.inf

    async def verdicts(self, prompts: Sequence[Prompt]) -> Sequence[Outcome]:
        """Return each prompt's verdict, or what prevented it."""
        return await trace_refusals(prompts, await self._answers(prompts), self._answers)

    async def _answers(self, prompts: Sequence[Prompt]) -> list[Answer]:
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
        try:
            verdicts = await self._ask_all(prompts, unknown, began)
        except UsageError:
            # A server that has come up meanwhile may have a switch for the thinking that was refused.
            capabilities = await self._probe(labels, time.monotonic())
            if capabilities is None or capabilities == unknown:
                raise
            return await self._ask_all(prompts, capabilities, time.monotonic())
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
                endpoint = self._reader.endpoint
                probe = ServerProbe(self._client, endpoint.model, endpoint.extra_body, began)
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
            except FatalError:
                raise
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
        return type(error)(f"{cause}. {WITHOUT_IMAGES}")
    return error


@dataclass(frozen=True)
class LogprobReader:
    """Reads a verdict from the logprobs of the judge's tokens.

    `needs_probabilities` is False if only the likeliest label counts.
    """

    endpoint: ChatEndpoint
    reasoning_tokens: int
    min_probability: float
    needs_probabilities: bool

    async def verdict(self, conversation: Conversation) -> Verdict:
        if self.reasoning_tokens:
            return await self._verdict_after_reasoning(conversation)
        if conversation.capabilities.always_thinks:
            raise thinking_judge_error(self.endpoint.model)
        return await self._verdict_at_once(conversation, await self._ask_for_label(conversation))

    async def _verdict_after_reasoning(self, conversation: Conversation) -> Verdict:
        capabilities = conversation.capabilities
        verdict, reasoning = await self._reason(conversation)
        if verdict:
            return verdict
        follow_up = conversation.extended(
            lambda messages: ask_for_verdict(messages, reasoning, capabilities.labels)
        )
        if capabilities.always_thinks:
            verdict = await self._verdict_in_begun_reply(follow_up)
        else:
            verdict = await self._verdict_unless_it_thinks(follow_up)
        if verdict:
            if verdict.is_missing(self.min_probability):
                _raise_if_refusal(reasoning)
            return verdict

        # The judge cannot be made to answer at once, so it gets room to think again.
        verdict, second_reasoning = await self._reason(follow_up)
        if verdict:
            return verdict
        _raise_if_refusal(second_reasoning, reasoning)
        raise RewardError(
            f"the judge gave no verdict in two turns; it last wrote {excerpt(second_reasoning)}. "
            "If it was cut off, raise reasoning_tokens."
        )

    async def _verdict_in_begun_reply(self, conversation: Conversation) -> Verdict | None:
        """Return the verdict that follows "Verdict:", before which a template leaves no thinking open."""
        capabilities = conversation.capabilities
        begun = conversation.extended(lambda messages: [*messages, _BEGUN_VERDICT])
        options = _logprob_options(capabilities, 1 + _label_tokens(capabilities.labels))
        reply = await self.endpoint.complete(begun, options | dict(capabilities.continue_options or {}))
        # A digit's token has no space before it, so a space may come first.
        tokens = list(dropwhile(lambda token: not normalize(token.text), reply.tokens))
        if not tokens or reply.starts_with_tag:
            return None
        verdict = await self._read(tokens, begun)
        return None if verdict.is_missing(self.min_probability) else verdict

    async def _verdict_unless_it_thinks(self, conversation: Conversation) -> Verdict | None:
        reply = await self._ask_for_label(conversation)
        if reply.is_only_thinking and await self._thinks(conversation):
            return None
        verdict = await self._verdict_at_once(conversation, reply)
        if verdict.is_missing(self.min_probability) and await self._thinks(conversation):
            return None
        return verdict

    async def _reason(self, conversation: Conversation) -> tuple[Verdict | None, str]:
        """Let the judge reason. Return its verdict, if it has a clear one, and all that it wrote."""
        capabilities = conversation.capabilities
        options = _logprob_options(capabilities, self.reasoning_tokens) | {"chat_template_kwargs": None}
        reply = await self.endpoint.complete(conversation, options)
        if reply.is_cut_off and reply.has_thinking and not reply.tokens:
            return None, reply.thinking  # Some servers give no logprobs for thinking.
        texts = [token.text for token in reply.require_tokens()]
        position = None if reply.is_cut_off else find_verdict(texts, capabilities.labels)
        verdict = None if position is None else await self._read(reply.tokens[position:], conversation)
        return verdict, "".join(texts)

    async def _ask_for_label(self, conversation: Conversation) -> ChatReply:
        capabilities = conversation.capabilities
        options = _logprob_options(capabilities, _label_tokens(capabilities.labels))
        return await self.endpoint.complete(conversation, options)

    async def _verdict_at_once(self, conversation: Conversation, reply: ChatReply) -> Verdict:
        """Return the verdict with which a reply begins. If it has none, raise any cause that can be found."""
        if reply.is_only_thinking:  # This comes first, because a thought may begin with "Yes".
            await self._refuse_if_it_thinks(conversation)
        verdict = await self._read(reply.require_tokens(), conversation, asks_about_prefixes=True)
        if verdict.is_missing(self.min_probability):
            await self._refuse_if_it_thinks(conversation)
            if may_begin_refusal(verdict.written_token):
                options = _logprob_options(conversation.capabilities, REFUSAL_TOKENS)
                _raise_if_refusal((await self.endpoint.complete(conversation, options)).text)
        return verdict

    async def _read(
        self, tokens: Sequence[ReplyToken], conversation: Conversation, asks_about_prefixes: bool = False
    ) -> Verdict:
        """Return the verdict that begins at the first of these tokens."""
        capabilities = conversation.capabilities
        labels = capabilities.labels
        if self.needs_probabilities and not tokens[0].has_rivals:
            await self._refuse_if_always_certain(conversation)
        next_tokens, written_label = _follow_written_label(tokens, labels)
        if asks_about_prefixes and capabilities.continue_options is not None:
            # The judge is also asked what would follow each likely prefix that it did not write.
            while prefixes := labels.unresolved_prefixes(next_tokens, MIN_PREFIX_PROBABILITY):
                answers = await together(self._tokens_after(prefix, conversation) for prefix in prefixes)
                next_tokens.update(zip(prefixes, answers, strict=True))
        return Verdict(labels.probabilities(next_tokens, written_label), tokens[0].text)

    async def _refuse_if_always_certain(self, conversation: Conversation) -> None:
        """Raise if the server gives one token all the probability even where no model is certain."""
        trial = await self.endpoint.trial(conversation, self._trial_options(conversation))
        if not any(token.has_rivals for token in trial.tokens):
            raise UsageError(
                f"the server of the judge '{self.endpoint.model}' gives a logprob only for the token that it "
                "wrote, and -9999 or nothing for the rest, so every score would be one label's value. "
                'Set verdict="text" to accept that, or use a server that gives real logprobs.'
            )

    async def _refuse_if_it_thinks(self, conversation: Conversation) -> None:
        if not self.reasoning_tokens and await self._thinks(conversation):
            raise thinking_judge_error(self.endpoint.model)

    async def _thinks(self, conversation: Conversation) -> bool:
        return await _thinks(self.endpoint, conversation, self._trial_options(conversation))

    def _trial_options(self, conversation: Conversation) -> dict[str, Any]:
        return _logprob_options(conversation.capabilities, max(TRIAL_TOKENS, self.reasoning_tokens))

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


async def _thinks(endpoint: ChatEndpoint, conversation: Conversation, options: Mapping[str, Any]) -> bool:
    """Tell whether the judge is known to think although it is asked to answer at once."""
    if conversation.capabilities.always_thinks:
        return True
    try:
        return (await endpoint.trial(conversation, options)).proves_thinking
    except RewardError:
        return False  # The sample's own error will say more.


def _raise_if_refusal(*texts: str) -> None:
    for text in texts:
        refusal = refusal_in(text)
        if refusal:
            raise refusal


def _label_tokens(labels: Labels) -> int:
    """Return how many tokens are enough to tell any label."""
    return 1 + max(map(len, labels.ambiguous_prefixes), default=0)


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
        first_text = reply.text
        reasoning = first_text or reply.thinking
        if label is None and self.reasoning_tokens and reasoning:
            follow_up = conversation.extended(lambda messages: ask_for_verdict(messages, reasoning, labels))
            reply, label = await self._ask(follow_up, reasoning_tokens=0)
            thinks = reply.has_thinking or conversation.capabilities.always_thinks
            if reply.is_cut_off and thinks:  # It needs room to think again.
                reply, label = await self._ask(follow_up, self.reasoning_tokens)
        if label is None:
            _raise_if_refusal(reply.text, first_text)
            if reply.is_cut_off and not self.reasoning_tokens:
                no_thinking = conversation.capabilities.no_thinking_kwargs
                options = {"max_tokens": TRIAL_TOKENS, "chat_template_kwargs": no_thinking}
                if await _thinks(self.endpoint, conversation, options):
                    raise thinking_judge_error(self.endpoint.model)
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
