"""What vLLM offers a judge beyond OpenAI's API: above all, the labels' logprobs whatever their rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rl_rewards.http.client import Client, Request
from rl_rewards.http.faults import BadReply, Denied, Fault, Rejected
from rl_rewards.judge.labels import Labels
from rl_rewards.judge.reasoning import NO_THINKING
from rl_rewards.runtime.loop import together

T = TypeVar("T")

MAX_TOKEN_IDS = 128  # vLLM's limit


@dataclass(frozen=True)
class VllmProbe:
    """The questions put to a server before its first verdict."""

    client: Client
    began: float
    model: str

    async def options(self, labels: Labels) -> dict[str, Any]:
        """What to add to a request for a verdict; nothing, unless this is vLLM and its tokenizer answers."""
        try:
            if not await self._ask("/models", None, _is_vllm):
                return {}
            token_ids = await self._label_tokens(labels)
        except (Denied, Rejected, BadReply):
            return {}
        return {
            "logprob_token_ids": token_ids if len(token_ids) <= MAX_TOKEN_IDS else None,
            "chat_template_kwargs": NO_THINKING if await self._can_skip_thinking() else None,
        }

    async def _label_tokens(self, labels: Labels) -> list[int]:
        """A reply's tokens are matched by their text, so the stray ones among these do no harm."""
        spellings = labels.spellings()
        firsts = await together(self._first_token(spelling) for spelling in spellings)
        labels.learn_openings(dict(zip(spellings, firsts, strict=True)))
        # After a line break too, because SentencePiece puts a space before the start of a text.
        texts = [start + spelling for spelling in labels.spellings() for start in ("", " ", "\n")]
        ids = await together(self._tokenize(prompt=text) for text in texts)
        return sorted({token for tokens in ids for token in tokens})

    async def _first_token(self, text: str) -> str:
        ids = await self._tokenize(prompt=text)
        if len(ids) == 1:
            return text
        for token in ids:
            body = {"model": self.model, "tokens": [token]}
            if piece := await self._ask("/../detokenize", body, lambda reply: reply["prompt"].strip()):
                return str(piece)
        return ""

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

    async def _ask(self, route: str, body: Any, read: Callable[[Any], T]) -> T:
        """With few tries, because other servers may answer a route that they lack with any error."""
        return await self.client.send(Request(route, body, read, 1 << 24, tries=3), self.began)


def _is_vllm(reply: Any) -> bool:
    models = reply.get("data") if isinstance(reply, dict) else None
    return any(model.get("owned_by") == "vllm" for model in models or ())
