"""Asking a vLLM server for the labels' own logprobs, which it gives whatever their rank."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from rl_rewards.judge.labels import Labels
from rl_rewards.remote.client import Client, Request, together
from rl_rewards.remote.faults import BadReply, Denied, Rejected, Unavailable

T = TypeVar("T")

MAX_TOKEN_IDS = 128  # vLLM's limit


async def vllm_options(client: Client, began: float, model: str, labels: Labels) -> dict[str, Any]:
    """What to add to each request; nothing, unless this is vLLM and its tokenizer can be reached."""

    async def ask(route: str, body: Any, read: Callable[[Any], T]) -> T:
        request = Request(route, body, read, max_reply_bytes=1 << 24)
        try:  # other servers may answer a route that they lack with any error
            return await client.send(replace(request, tries=3), began)
        except Unavailable:
            return await client.send(request, began)

    async def tokenize(text: str) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        return await ask("/../tokenize", body, lambda reply: [int(token) for token in reply["tokens"]])

    async def first_token(text: str, ids: list[int]) -> str:
        if len(ids) == 1:
            return text
        for token in ids:
            body = {"model": model, "tokens": [token]}
            if piece := await ask("/../detokenize", body, lambda reply: reply["prompt"].strip()):
                return str(piece)
        return ""

    spellings = [spelling for label in labels.values for spelling in labels.cased(label)]
    # After a line break too, because SentencePiece puts a space before the start of a text.
    texts = [start + spelling for spelling in spellings for start in ("", " ", "\n")]
    try:
        if not await ask("/models", None, _is_vllm):
            return {}
        ids = dict(zip(texts, await together(map(tokenize, texts)), strict=True))
        firsts = await together(first_token(spelling, ids[spelling]) for spelling in spellings)
    except (Denied, Rejected, BadReply):
        return {}
    labels.learn_openings(dict(zip(spellings, firsts, strict=True)))
    # Tokens are matched by their text when the reply is read, so the stray ones among these do no harm.
    wanted = sorted({token for tokens in ids.values() for token in tokens})
    return {"logprob_token_ids": wanted if len(wanted) <= MAX_TOKEN_IDS else None}


def _is_vllm(reply: Any) -> bool:
    models = reply.get("data") if isinstance(reply, dict) else None
    return any(model.get("owned_by") == "vllm" for model in models or ())
