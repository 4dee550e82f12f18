"""Finding the markers of a tokenizer's own chat template, by rendering conversations with it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rl_rewards.chat.align import shared_length
from rl_rewards.chat.templates import FILLERS, Template
from rl_rewards.chat.thinking import TAG
from rl_rewards.errors import UsageError, describe

_SLOT = "RLREWARDSSLOT"
_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)  # so that a special token is never cut in two


def with_own_tokens(template: Template, tokenizer: Any) -> Template:
    """The template, told how this tokenizer begins, ends and pads a text."""
    bos, eos, pad = (str(getattr(tokenizer, f"{kind}_token", None) or "") for kind in ("bos", "eos", "pad"))
    fillers = (*FILLERS, *filter(None, (bos, eos, pad)))
    return replace(template, fillers=fillers, own_ends=tuple(filter(None, (eos, pad))))


def learn_template(tokenizer: Any) -> Template:
    try:
        opening, prompt_end = _around(tokenizer, ["user"])
        _, to_assistant, to_user, _ = _around(tokenizer, ["user", "assistant", "user"])
        _, last_end = _around(tokenizer, ["user", "assistant"], add_generation_prompt=False)[1:]
    except Exception as error:
        raise UsageError(f"cannot read the tokenizer's chat template: {describe(error)}") from None
    assistant = TAG.split(_shared_start(prompt_end, to_assistant))[0]
    user = _shared_end(opening, to_user)
    if not user.strip():
        user = to_user
    if not assistant.strip():
        raise UsageError(
            "the tokenizer's chat template puts no marker before the assistant's turn, so a text cannot be "
            "split by it"
        )
    preambles, ends = [opening], [tokenizer.eos_token, last_end, to_user.removesuffix(user)]
    with suppress(Exception):  # not every template takes a system message
        system_opening, system_end, _ = _around(tokenizer, ["system", "user"])
        preambles.append(system_opening)
        ends.append(system_end.removesuffix(user))
    header = f"(?P<assistant>{_loosely(assistant)})" + (
        f"|(?P<user>{_loosely(user)})" if user.strip() else ""
    )
    ends = [end.rstrip() for end in ends if end and end.strip()]
    template = with_own_tokens(Template(re.compile(header), tuple(ends), bare_opening=True), tokenizer)
    return replace(template, preambles=tuple(filter(None, map(template.without_opening, preambles))))


def _around(tokenizer: Any, roles: Sequence[str], add_generation_prompt: bool = True) -> list[str]:
    """What the template writes before, between and after messages with these roles."""
    chat = [{"role": role, "content": _SLOT} for role in roles]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=add_generation_prompt)
    return text.split(_SLOT)


def _shared_start(first: str, second: str) -> str:
    pieces = _PIECE.findall(first)
    return "".join(pieces[: shared_length(pieces, _PIECE.findall(second))])


def _shared_end(first: str, second: str) -> str:
    pieces = _PIECE.findall(first)
    return "".join(pieces[len(pieces) - shared_length(pieces[::-1], _PIECE.findall(second)[::-1]) :])


def _loosely(marker: str) -> str:
    """A pattern for a marker as it comes back from decoding, which can add or drop white space."""
    words = [re.escape(piece) for piece in _PIECE.findall(marker) if not piece.isspace()]
    before, _, after = marker.partition(marker.strip())
    return re.escape(before) + r"\s*".join(words) + "".join(f"{re.escape(space)}?" for space in after)
