"""What a judge's server can do beyond OpenAI's API, and the requests that find it out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.reasoning import NO_THINKING, TRIAL_CHAT, starts_with_thinking
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import BadReply, Denied, Fault, Rejected
from rl_rewards.runtime.loop import together

T = TypeVar("T")

MAX_LABEL_TOKEN_IDS = 128  # This is vLLM's limit.
_MAX_PROBE_REPLY_BYTES = 1 << 24
_MAX_PROBE_TRIES = 3  # A server may answer a route that it lacks with any error, even a transient one.


@dataclass(frozen=True)
class ServerCapabilities:
    """What one server can do. The defaults describe an unknown server.

    Args:
        labels: The labels, as the server's tokenizer splits them if that is known.
        label_token_ids: The tokens whose logprobs to ask for. vLLM gives those whatever their rank.
        no_thinking_kwargs: The chat template's arguments that switch thinking off.
        continue_options: The request fields that make it continue an assistant's turn, or None if it cannot.
        truncates_prompts: Whether it silently drops part of a long prompt, or None if that is not known.
        always_thinks: Its chat template is known to start the thinking, even when told not to.
    """

    labels: Labels
    label_token_ids: list[int] | None = None
    no_thinking_kwargs: Mapping[str, Any] | None = None
    continue_options: Mapping[str, Any] | None = None
    truncates_prompts: bool | None = None
    always_thinks: bool = False


_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "reasoning_effort")
_CONTINUE_TURN = {"continue_final_message": True, "add_generation_prompt": False}

# A server is recognised by the owner that it gives for its models. Ollama gives "library".
_BY_OWNER: dict[str, dict[str, Any]] = {
    "vllm": {"continue_options": _CONTINUE_TURN, "truncates_prompts": False},
    "sglang": {
        "continue_options": _CONTINUE_TURN,
        "no_thinking_kwargs": NO_THINKING,
        "truncates_prompts": False,
    },
    "llamacpp": {"continue_options": {}, "no_thinking_kwargs": NO_THINKING, "truncates_prompts": False},
    "library": {"truncates_prompts": True},
}


@dataclass(frozen=True)
class ServerProbe:
    """Asks a server what it can do, before its first verdict."""

    client: Client
    model: str
    extra_body: Mapping[str, Any]
    began: float

    async def capabilities(self, labels: Labels) -> ServerCapabilities:
        """Return the server's capabilities. Raise a `Fault` if the server may only be down."""
        try:
            owner = await self._send("/models", None, _known_owner)
            capabilities = ServerCapabilities(labels, **_BY_OWNER.get(owner, {}))
            if owner == "vllm":
                capabilities = await self._add_tokenizer_facts(capabilities)
            if owner in ("vllm", "llamacpp"):
                return replace(capabilities, always_thinks=await self._always_thinks(owner, capabilities))
            return capabilities
        except (Denied, Rejected, BadReply):
            return ServerCapabilities(labels)

    async def _add_tokenizer_facts(self, capabilities: ServerCapabilities) -> ServerCapabilities:
        """Return the capabilities with what vLLM's tokenizer routes add to them."""
        values = capabilities.labels.values
        spellings = list(dict.fromkeys([*values, *map(str.capitalize, values)]))
        token_texts = dict(zip(spellings, await together(map(self._token_texts, spellings)), strict=True))
        labels = Labels(values, token_texts.__getitem__)

        # A label is also tried after a line break, because SentencePiece puts a space before a text's start.
        # That adds stray ids, which do no harm, because a reply's tokens are matched by their text.
        texts = [start + spelling for spelling in labels.spellings() for start in ("", " ", "\n")]
        token_ids: set[int] = set()
        for ids in await together(self._tokenize(prompt=text) for text in texts):
            token_ids.update(ids)

        return replace(
            capabilities,
            labels=labels,
            label_token_ids=sorted(token_ids) if len(token_ids) <= MAX_LABEL_TOKEN_IDS else None,
            no_thinking_kwargs=NO_THINKING if await self._has_thinking_switch() else None,
        )

    async def _token_texts(self, text: str) -> list[str]:
        """Return each token's text. A token is decoded in context, since alone it may lose its space."""
        ids = await self._tokenize(prompt=text)
        prefixes = [await self._detokenize(ids[:count]) for count in range(1, len(ids))]
        texts = []
        previous = ""
        for prefix in [*prefixes, text]:
            texts.append(prefix.lstrip()[len(previous) :])
            previous = prefix.lstrip()
        return texts

    async def _has_thinking_switch(self) -> bool:
        """Tell whether `NO_THINKING` changes the prompt. Only then is it sent, since Mistral refuses it."""
        chat = [{"role": "user", "content": "Hi"}]
        try:
            without_thinking = await self._tokenize(messages=chat, chat_template_kwargs=NO_THINKING)
            return without_thinking != await self._tokenize(messages=chat)
        except Fault:
            return False

    async def _always_thinks(self, owner: str, capabilities: ServerCapabilities) -> bool:
        """Tell whether the prompt for an immediate verdict, as the server renders it, starts the thinking."""
        fields: dict[str, Any] = {"messages": TRIAL_CHAT}
        fields["chat_template_kwargs"] = capabilities.no_thinking_kwargs
        fields |= {name: value for name, value in self.extra_body.items() if name in _TEMPLATE_FIELDS}
        body = {name: value for name, value in fields.items() if value is not None}
        try:
            if owner == "vllm":
                prompt = await self._detokenize(await self._tokenize(**body))
            else:
                body["model"] = self.model
                prompt = await self._send("/../apply-template", body, lambda reply: str(reply["prompt"]))
        except Fault:
            return False  # The judge's replies will show it.
        return starts_with_thinking(prompt)

    async def _tokenize(self, **fields: Any) -> list[int]:
        body = {"model": self.model, "add_special_tokens": False, **fields}
        return await self._send("/../tokenize", body, lambda reply: [int(token) for token in reply["tokens"]])

    async def _detokenize(self, ids: list[int]) -> str:
        body = {"model": self.model, "tokens": ids}
        return await self._send("/../detokenize", body, lambda reply: str(reply["prompt"]))

    async def _send(self, route: str, body: Any, read: Callable[[Any], T]) -> T:
        request = Request(route, body, read, _MAX_PROBE_REPLY_BYTES, _MAX_PROBE_TRIES)
        return await self.client.send(request, self.began)


def _known_owner(reply: Any) -> str:
    """Return the first owner in a list of models that marks a known server, or ""."""
    models = reply.get("data") if isinstance(reply, dict) else None
    for model in models or ():
        if model.get("owned_by") in _BY_OWNER:
            return str(model["owned_by"])
    return ""
