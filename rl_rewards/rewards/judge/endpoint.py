"""One chat completion: the request in the form that this server takes, and the parsed reply."""

import asyncio
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rl_rewards.chat.messages import content, reasoning
from rl_rewards.chat.thinking import TAG, TAGS
from rl_rewards.errors import RewardError, excerpt
from rl_rewards.rewards.judge.capabilities import ServerCapabilities
from rl_rewards.rewards.judge.images import ImageSet, image_blocks
from rl_rewards.rewards.judge.labels import Logprobs
from rl_rewards.rewards.judge.prompts import Messages
from rl_rewards.rewards.judge.reasoning import TRIAL_CHAT
from rl_rewards.rewards.judge.refusals import Refusal, is_filter_error, is_filter_finish
from rl_rewards.rewards.judge.truncation import MIN_CONTEXT_TOKENS, PADDING, SentPrompt, TruncationDetector
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import Denied, Rejected, TooLong
from rl_rewards.runtime.http.replicas import Preference, Replica

CHAT_ROUTE = "/chat/completions"
USAGE_KEYS = ("prompt_tokens", "completion_tokens")

_MAX_REPLY_BYTES_PER_TOKEN = 1 << 14
_SENTINEL_LOGPROB = -9999.0  # Servers give this, or less, for a token that they did not measure.

# A request can do without these fields. Each has a pattern for the words with which a server refuses it.
_OPTIONAL_FIELDS = {
    "max_tokens": "max_completion_tokens",
    "temperature": "temperature",
    "response_format": "response_format|json_schema|response_schema|structured output",
    "chat_template_kwargs": "chat_template",
}


class Conversation(NamedTuple):
    """One prompt's conversation with the server.

    Args:
        build_messages: Returns the messages. They are built for each attempt, so that no queue holds them.
        is_small: The messages are quick to build, so they are built on the loop.
        images: The images to add to the first user message.
        capabilities: What the server can do.
        preference: The order in which to try the replicas.
        began: The `time.monotonic()` of the call's start.
    """

    build_messages: Callable[[], Messages]
    is_small: bool
    images: ImageSet | None
    capabilities: ServerCapabilities
    preference: Preference
    began: float

    def extended(self, extend: Callable[[Messages], Messages]) -> "Conversation":
        """Return the conversation with its messages passed through `extend`."""
        return self._replace(build_messages=lambda: extend(self.build_messages()))


class ReplyToken(NamedTuple):
    """One token of a reply, with the likeliest tokens at its position."""

    text: str
    top_logprobs: Logprobs

    @property
    def has_rivals(self) -> bool:
        """Whether the server measured more than one token here, as a soft score needs."""
        return sum(logprob > _SENTINEL_LOGPROB for _, logprob in self.top_logprobs) > 1

    def measured_logprobs(self) -> Logprobs:
        """Return the top logprobs without sentinels. Raise if they are of no use."""
        measured = [entry for entry in self.top_logprobs if entry[1] > _SENTINEL_LOGPROB]
        if not measured:
            raise RewardError(
                "the judge's top_logprobs are empty, or hold only sentinel values such as -9999. "
                'If the server gives no others, set verdict="text"'
            )
        for _, logprob in measured:
            if logprob > 1e-3:
                raise RewardError(
                    "the judge's logprobs are above 0; start vLLM without a --logprobs-mode of logits"
                )
        return measured


class ChatReply(NamedTuple):
    text: str
    tokens: list[ReplyToken]  # This is empty if the server gave no logprobs.
    is_cut_off: bool
    usage: dict[str, int]
    is_from_ollama: bool
    thinking: str  # The server's parser moved this out of the text.
    has_hidden_thinking: bool  # The server counted tokens of thinking, which it may not show.
    refusal: str  # If the server marked the reply as refused or filtered, this describes that.

    @property
    def has_thinking(self) -> bool:
        return bool(self.thinking.strip() or self.has_hidden_thinking or self._has_tag)

    @property
    def proves_thinking(self) -> bool:
        """Whether the model surely thought. A parser may also file a short, direct answer under thinking."""
        return self._has_tag or (self.has_thinking and (bool(self.text) or self.is_cut_off))

    @property
    def _has_tag(self) -> bool:
        return bool(TAG.search(self.text + "".join(token.text for token in self.tokens)))

    @property
    def is_only_thinking(self) -> bool:
        return self.starts_with_tag or (self.has_thinking and not self.text)

    @property
    def starts_with_tag(self) -> bool:
        """Whether the first token is, or begins, a tag of thinking, as "<think>" and "<|channel|>" do."""
        first = self.tokens[0].text.strip() if self.tokens else ""
        return len(first) > 2 and not first[0].isalnum() and any(tag.startswith(first) for tag in TAGS)

    def require_tokens(self) -> list[ReplyToken]:
        if not self.tokens:
            raise RewardError(
                "the judge's reply has null or empty logprobs. If the model or the server gives none, "
                'set verdict="text"'
            )
        return self.tokens


class ChatEndpoint:
    """Gets chat completions. It learns which fields the server refuses, and whether it truncates prompts."""

    def __init__(
        self, client: Client, model: str, extra_body: Mapping[str, Any], usage: Counter[str]
    ) -> None:
        self._client = client
        self.model = model
        self.extra_body = extra_body
        self._usage = usage
        self._refused_fields: frozenset[str] = frozenset()
        self._detectors: dict[Replica, TruncationDetector] = defaultdict(TruncationDetector)
        self._trials: dict[tuple[Replica, bool], ChatReply] = {}
        self._trial_locks: dict[asyncio.AbstractEventLoop, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def complete(self, conversation: Conversation, options: Mapping[str, Any]) -> ChatReply:
        """Return the server's reply. Raise `TooLong` if it refused the prompt, or silently truncated it."""
        reply, prompt_bytes = await self._send(conversation, options)
        truncates = True if reply.is_from_ollama else conversation.capabilities.truncates_prompts
        prompt_tokens = reply.usage.get("prompt_tokens", 0)
        if truncates is False or prompt_tokens < MIN_CONTEXT_TOKENS:
            return reply

        async def count_padded() -> int:
            padded_reply, _ = await self._send(conversation.extended(_add_padding), options)
            return padded_reply.usage.get("prompt_tokens", 0)

        detector = self._detectors[conversation.preference[0]]
        await detector.check(
            SentPrompt(prompt_bytes, prompt_tokens, count_padded), always_test=bool(truncates)
        )
        return reply

    async def trial(self, conversation: Conversation, options: Mapping[str, Any]) -> ChatReply:
        """Return the reply of this conversation's server to `TRIAL_CHAT`. Each server is asked once.

        What is odd in one reply may be the policy's doing. Only what is odd here too is the judge's own.
        """
        key = (conversation.preference[0], bool(options["chat_template_kwargs"]))
        async with self._trial_locks[asyncio.get_running_loop()]:
            if key not in self._trials:
                trial = conversation._replace(build_messages=TRIAL_CHAT.copy, is_small=True, images=None)
                try:
                    self._trials[key], _ = await self._send(trial, options)
                except (TooLong, Refusal) as error:  # The sample's own prompt is not to blame for these.
                    raise RewardError(f"the judge did not answer a trial question: {error}") from None
        return self._trials[key]

    async def _send(self, conversation: Conversation, options: Mapping[str, Any]) -> tuple[ChatReply, int]:
        """Return the reply and the prompt's size, leaving out as few optional fields as the server allows.

        An error may name a field only because it quotes the request. So a field is left out of later
        requests only once a retry without it has succeeded.
        """
        # Each attempt leaves out a set of fields. The list grows with each refusal, the smallest sets first.
        attempts: list[frozenset[str]] = [frozenset()]
        for left_out in attempts:
            fields = self._request_fields(options, self._refused_fields | left_out)
            body = _RequestBody(conversation, fields)
            request = Request(
                CHAT_ROUTE,
                body.build() if conversation.is_small else body.build,
                _parse_reply,
                _MAX_REPLY_BYTES_PER_TOKEN * (options["max_tokens"] or 1),
            )
            try:
                reply = await self._client.send(request, conversation.began, conversation.preference)
            except (Denied, Rejected) as error:
                # A filter's message may quote the reply, so no other words in it are believed.
                if is_filter_error(str(error).partition(": HTTP ")[2]):
                    raise Refusal(f"a content filter blocked the request to the judge: {error}") from None
                if isinstance(error, Denied | TooLong):
                    raise
                rejection = error
                for name in self._fields_named_in(error, fields):
                    if left_out | {name} not in attempts:
                        attempts.append(left_out | {name})
                continue
            self._refused_fields |= left_out
            for key, count in reply.usage.items():
                self._usage[key] += count
            if reply.refusal:
                raise Refusal(reply.refusal)
            return reply, body.prompt_bytes
        raise rejection

    def _request_fields(self, options: Mapping[str, Any], left_out: frozenset[str]) -> dict[str, Any]:
        """Return a request's fields, apart from its messages. A value of None leaves its field out.

        A token limit in `extra_body` may rename the judge's limit or raise it, but never lowers it.
        """
        fields = {"model": self.model, **options}
        if not self.extra_body and not left_out:  # This usual case needs none of the work below.
            return {name: value for name, value in fields.items() if value is not None}

        extra = dict(self.extra_body)
        own_limit = fields.pop("max_tokens")
        uses_newer_name = extra.get("max_completion_tokens") or "max_tokens" in left_out
        limit_name = "max_completion_tokens" if uses_newer_name else "max_tokens"
        user_removes_limit = limit_name in extra and extra[limit_name] is None
        if not user_removes_limit:
            limits = [own_limit, extra.pop("max_tokens", None), extra.pop("max_completion_tokens", None)]
            fields[limit_name] = max((limit for limit in limits if isinstance(limit, int)), default=None)
        for name in left_out:
            fields.pop(name, None)
        fields.update(extra)
        return {name: value for name, value in fields.items() if value is not None}

    def _fields_named_in(self, error: Rejected, fields: Mapping[str, Any]) -> list[str]:
        """Return the request's optional fields that the error mentions, apart from those in `extra_body`."""
        sent = [name for name in _OPTIONAL_FIELDS if name in fields and name not in self.extra_body]
        return [name for name in sent if re.search(_OPTIONAL_FIELDS[name], str(error), re.IGNORECASE)]


class _RequestBody:
    """Builds a request's JSON when the client needs it, and notes the prompt's size."""

    def __init__(self, conversation: Conversation, fields: Mapping[str, Any]) -> None:
        self._conversation = conversation
        self._fields = fields
        self.prompt_bytes = 0

    def build(self) -> dict[str, Any]:
        messages = self._conversation.build_messages()
        self.prompt_bytes = sum([len(message["content"].encode(errors="replace")) for message in messages])
        if self._conversation.images is not None:
            messages = _add_images(messages, self._conversation.images)
        return {"messages": messages, **self._fields}


def _add_padding(messages: Messages) -> Messages:
    *earlier, last = messages
    return [*earlier, {**last, "content": last["content"] + PADDING}]


def _add_images(messages: Messages, images: ImageSet) -> Messages:
    """Return the messages with the images before the text of the first user message."""
    position = [message["role"] for message in messages].index("user")
    text_block = {"type": "text", "text": messages[position]["content"]}
    with_images = {"role": "user", "content": [*image_blocks(images), text_block]}
    return [*messages[:position], with_images, *messages[position + 1 :]]


def _parse_reply(reply: Any) -> ChatReply:
    choice = reply["choices"][0]
    logprobs = choice.get("logprobs") or {}
    reported_usage = reply.get("usage") or {}
    usage = {}
    for key in USAGE_KEYS:
        count = reported_usage.get(key)
        if type(count) is int and count >= 0:
            usage[key] = count
    message = choice.get("message") or {}
    details = reported_usage.get("completion_tokens_details")
    return ChatReply(
        text=content(message),
        tokens=[_parse_token(token) for token in logprobs.get("content") or ()],
        is_cut_off=choice.get("finish_reason") == "length",
        usage=usage,
        is_from_ollama=reply.get("system_fingerprint") == "fp_ollama",
        thinking=reasoning(message) or "",
        has_hidden_thinking=isinstance(details, dict) and bool(details.get("reasoning_tokens")),
        refusal=_describe_refusal(message, str(choice.get("finish_reason"))),
    )


def _describe_refusal(message: Mapping[str, Any], finish_reason: str) -> str:
    if message.get("refusal"):
        return f"the judge refused to grade, and wrote {excerpt(message['refusal'], 120)}"
    if is_filter_finish(finish_reason):
        return f"a content filter stopped the judge's reply, with finish_reason {excerpt(finish_reason, 60)}"
    return ""


def _parse_token(data: Any) -> ReplyToken:
    entries = []
    for entry in (*(data.get("top_logprobs") or ()), data):  # The written token comes last.
        text = entry["token"]
        logprob = entry.get("logprob")
        if logprob is None:
            logprob = _SENTINEL_LOGPROB
        elif type(logprob) is int:
            logprob = float(logprob)
        if type(text) is not str or type(logprob) is not float or math.isnan(logprob):
            raise ValueError("a token is not text, or its logprob is NaN or not a number")
        entries.append((text, logprob))
    written_text, written_logprob = entries.pop()
    if entries and all(text != written_text for text, _ in entries):
        entries.append((written_text, written_logprob))  # OpenAI can leave it out of the top tokens.
    return ReplyToken(written_text, entries)
