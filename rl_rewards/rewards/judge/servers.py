"""What a server offers a judge beyond OpenAI's API. vLLM gives the labels' logprobs whatever their rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.reasoning import NO_THINKING
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import BadReply, Denied, Fault, Rejected
from rl_rewards.runtime.loop import together

T = TypeVar("T")

MAX_TOKEN_IDS = 128  # vLLM's limit

_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


@dataclass(frozen=True)
class Offer:
    """What one server can do, as far as `ServerProbe` has found out."""

    labels: Labels  # as its tokenizer splits them, if that is known
    token_ids: list[int] | None = None  # whose logprobs to ask for
    no_thinking: Mapping[str, Any] | None = None  # for its chat template
    continuing: Mapping[str, Any] | None = None  # what makes it go on with a last turn, if it can
    cuts_prompts: bool | None = None  # whether it drops a part of one that is too long; None if not known


# By the owner that a server gives for its models.
_KNOWN: dict[str, dict[str, Any]] = {
    "vllm": {"continuing": _CONTINUE, "cuts_prompts": False},
    "sglang": {"continuing": _CONTINUE, "no_thinking": NO_THINKING, "cuts_prompts": False},
    "llamacpp": {"continuing": {}, "no_thinking": NO_THINKING, "cuts_prompts": False},
    "library": {"cuts_prompts": True},  # Ollama
}


@dataclass(frozen=True)
class ServerProbe:
    """The questions put to a server before its first verdict."""

    client: Client
    began: float
    model: str

    async def offer(self, labels: Labels) -> Offer:
        try:
            owner = await self._ask("/models", None, _known_owner)
            offer = Offer(labels, **_KNOWN.get(owner, {}))
            return await self._with_tokenizer(offer) if owner == "vllm" else offer
        except (Denied, Rejected, BadReply):
            return Offer(labels)

    async def _with_tokenizer(self, offer: Offer) -> Offer:
        spellings = list(
            {form: None for label in offer.labels.values for form in (label, label.capitalize())}
        )
        pieces = dict(zip(spellings, await together(map(self._split, spellings)), strict=True))
        labels = Labels(offer.labels.values, pieces.__getitem__)
        # After a line break too, because SentencePiece puts a space before the start of a text.
        texts = [start + spelling for spelling in labels.spellings() for start in ("", " ", "\n")]
        # A reply's tokens are matched by their text, so the stray ones among these do no harm.
        ids = sorted(
            {t for tokens in await together(self._tokenize(prompt=text) for text in texts) for t in tokens}
        )
        return replace(
            offer,
            labels=labels,
            token_ids=ids if len(ids) <= MAX_TOKEN_IDS else None,
            no_thinking=NO_THINKING if await self._can_skip_thinking() else None,
        )

    async def _split(self, text: str) -> list[str]:
        """The text of each token. It is decoded after those before it, since alone it may lose its space."""
        ids = await self._tokenize(prompt=text)
        starts = ["", *[await self._detokenize(ids[:count]) for count in range(1, len(ids))], text]
        return [longer.lstrip()[len(shorter.lstrip()) :] for shorter, longer in pairwise(starts)]

    async def _can_skip_thinking(self) -> bool:
        """The switch is sent only where it changes the prompt, because Mistral's tokenizers refuse it."""
        chat = [{"role": "user", "content": "Hi"}]
        try:
            switched = await self._tokenize(messages=chat, chat_template_kwargs=NO_THINKING)
            return switched != await self._tokenize(messages=chat)
        except Fault:
            return False

    async def _tokenize(self, **text: Any) -> list[int]:
        body = {"model": self.model, "add_special_tokens": False, **text}
        return await self._ask("/../tokenize", body, lambda reply: [int(token) for token in reply["tokens"]])

    async def _detokenize(self, ids: list[int]) -> str:
        return await self._ask(
            "/../detokenize", {"model": self.model, "tokens": ids}, lambda r: str(r["prompt"])
        )

    async def _ask(self, route: str, body: Any, read: Callable[[Any], T]) -> T:
        """With few tries, because other servers may answer a route that they lack with any error."""
        return await self.client.send(Request(route, body, read, 1 << 24, tries=3), self.began)


def _known_owner(reply: Any) -> str:
    models = reply.get("data") if isinstance(reply, dict) else None
    return next((owner for model in models or () if (owner := model.get("owned_by")) in _KNOWN), "")
