"""The markers that chat templates put around messages: the built-in ones, and those of a given tokenizer."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import regex

from rl_rewards.chat.messages import Message
from rl_rewards.chat.thinking import TAG
from rl_rewards.errors import UsageError, describe
from rl_rewards.runtime.process import fork_safe

# Each of these tokens ends a text in some tokenizer.
_END_TOKENS = (
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<｜end▁of▁sentence｜>",
)
_BEGIN_TOKENS = ("<s>", "<bos>", "<|startoftext|>", "<|begin_of_text|>", "<｜begin▁of▁sentence｜>")
_PAD_TOKENS = ("<unk>", "<pad>", "<PAD>", "[PAD]", "<｜▁pad▁｜>")
_SPECIAL_TOKENS = (*_END_TOKENS, *_BEGIN_TOKENS, *_PAD_TOKENS)
# Fine-tuners pad with any spare token, such as <|vision_pad|> or <|reserved_special_token_250|>.
_SPARE_TOKEN = r"<\|(?:\w{0,20}(?:pad|PAD)\w{0,20}|(?:reserved_special_token|dummy)_\d{1,4})\|>"

_MAX_HEADER_CHARS = 200


@fork_safe
@dataclass(frozen=True)
class Template:
    """Reads messages back out of the text that one chat template rendered.

    Attributes:
        header: Matches the start of a message, in a group that is named after the message's role.
        message_ends: The markers that close a message. The usual one comes first.
        special_tokens: The tokens that begin, end or pad a text.
        tokenizer_ends: The end and padding tokens of the tokenizer, if the user gave one.
        allows_leading_text: Whether text may come before the first header.
        preambles: The template's own words at the start of that text.
    """

    header: re.Pattern[str]
    message_ends: tuple[str, ...] = ()
    special_tokens: tuple[str, ...] = _SPECIAL_TOKENS
    tokenizer_ends: tuple[str, ...] = ()
    allows_leading_text: bool = False
    preambles: tuple[str, ...] = ()

    def assistant_headers(self, text: str, max_count: int) -> list[re.Match[str]]:
        """Return the first headers in the text that start an assistant's message."""
        headers = (header for header in self.header.finditer(text) if header.lastgroup == "assistant")
        return list(islice(headers, max_count))

    def starts_with_header(self, text: str) -> bool:
        """Tell whether a header comes first in the text, apart from special tokens and white space."""
        start = self._leading_tokens.match(text).end()
        header = self.header.search(text, 0, start + _MAX_HEADER_CHARS)
        if header is None:
            return False
        return header.start() == 0 or not self.without_opening(text[: header.start()]).strip()

    def messages(self, text: str) -> list[Message]:
        """Return the messages in a text that has at least one header. An empty system message is left out."""
        header, *later_headers = self.header.finditer(text)
        turns = []
        if header.start() > 0:
            leading_text = self._without_preamble(text[: header.start()])
            if leading_text:
                # This is a system message with no header, or the end of a question whose start was cut off.
                turns.append(("system" if header.lastgroup == "user" else "user", leading_text))
        for next_header in later_headers:
            turns.append((str(header.lastgroup), text[header.end() : next_header.start()]))
            header = next_header
        turns.append((str(header.lastgroup), text[header.end() :]))

        messages: list[Message] = []
        for role, turn in turns:
            content = self.without_ending(turn)
            if content or role != "system":
                messages.append({"role": role, "content": content})
        return messages

    def without_opening(self, text: str) -> str:
        """Return the text without the tokens that begin or pad it on the left."""
        return text[self._leading_tokens.match(text).end() :]

    def without_ending(self, text: str) -> str:
        """Return the text without the end of the turn and the padding, which is a run of one token.

        A run that follows no end marker is kept, because the policy was looping, unless the token is known
        to end or pad a text. Any other marker is kept too, as part of what was written.
        """
        if not text:
            return text
        # Most texts end in one usual marker, which is found far faster without the patterns below.
        for ending in self._usual_endings:
            if text.endswith(ending):
                body = text.removesuffix(ending)
                if not body.rstrip().endswith(self._ends):
                    return body

        last_token = self._last_token.match(text)
        if not last_token:
            return text
        token, run_start = last_token[1], last_token.start()
        while text.endswith((token, f"{token} "), 0, run_start):  # Decoding can put spaces between tokens.
            run_start = text.rindex(token, 0, run_start)
        ends = self._last_ends.match(text, endpos=run_start)
        if ends[0] or token in self._ends:
            return text[: ends.start()]
        return text

    def _without_preamble(self, leading_text: str) -> str:
        text = self.without_opening(leading_text)
        for preamble in self.preambles:
            if text.startswith(preamble):
                return text.removeprefix(preamble).strip()
        return text.strip()

    @cached_property
    def _ends(self) -> tuple[str, ...]:
        return (*self.message_ends, *self.tokenizer_ends)

    @cached_property
    def _tokens(self) -> set[str]:
        return {*self.special_tokens, *self.message_ends}

    @cached_property
    def _usual_endings(self) -> tuple[str, ...]:
        """The usual end marker, with and without a newline. It must not be the tail of a longer token."""
        end = self.message_ends[0] if self.message_ends else ""
        if not end.startswith("<") or any(token.endswith(end) for token in self._tokens - {end}):
            return ()
        return (end, f"{end}\n")

    @cached_property
    def _leading_tokens(self) -> Any:
        return re.compile(rf"(?:{_any_of(self._tokens)}|{_SPARE_TOKEN})*")

    # With `(?r)`, the next two patterns match backwards from the end of the text.

    @cached_property
    def _last_token(self) -> Any:
        return regex.compile(rf"(?r)({_any_of(self._tokens)}|{_SPARE_TOKEN})\s*+")

    @cached_property
    def _last_ends(self) -> Any:
        """Matches up to two end markers: that of the turn, then that of the whole text."""
        return regex.compile(rf"(?r)(?:{_any_of(self._ends)}\s*+){{0,2}}")


def _any_of(markers: Collection[str]) -> str:
    """Return a pattern that matches the longest marker that fits, and never matches if there are none."""
    alternatives = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    return f"(?:{alternatives or '(?!)'})"


# The built-in templates.


def _role_header(before: str, after_pattern: str, assistant: str = "assistant") -> re.Pattern[str]:
    """Return the pattern for a header that spells out the role, as `<|im_start|>user` does."""
    roles = f"(?P<system>system|developer)|(?P<user>user)|(?P<assistant>{assistant})|(?P<tool>tool|ipython)"
    return re.compile(f"{re.escape(before)} ?(?:{roles}){after_pattern}")


PLAIN = Template(re.compile("(?!)"), _END_TOKENS)  # This is for text that no template rendered.

TEMPLATES = {
    "ChatML": Template(_role_header("<|im_start|>", r"(?:\n|<\|im_sep\|>)"), ("<|im_end|>", "<|endoftext|>")),
    "Llama 3": Template(
        _role_header(
            "<|start_header_id|>",
            # Llama 3.1 puts two dates in the system message, and would add them again for a reward model.
            r"<\|end_header_id\|>\n\n(?:(?<=system<\|end_header_id\|>\n\n)Cutting Knowledge.*\nToday.*\n\n)?",
        ),
        ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    ),
    "Gemma": Template(_role_header("<start_of_turn>", r"\n", "model"), ("<end_of_turn>", "<eos>")),
    "Gemma 4": Template(_role_header("<|turn>", r"\n", "model"), ("<turn|>", "<eos>")),
    "Mistral": Template(
        re.compile(
            r"(?P<system>\[SYSTEM_PROMPT\])"
            r"|(?P<user>(?:\[MODEL_SETTINGS\][^\[]*\[/MODEL_SETTINGS\])?\[INST\] ?)"
            r"|(?P<assistant> ?\[/INST\] ?)"
        ),
        ("</s>", "[/SYSTEM_PROMPT]"),
    ),
    "DeepSeek": Template(
        re.compile("(?P<system><｜System｜>)|(?P<user><｜User｜>)|(?P<assistant><｜Assistant｜>)"),
        ("<｜end▁of▁sentence｜>",),
        allows_leading_text=True,
    ),
}


# Learning a tokenizer's own template.

_PLACEHOLDER = "RLREWARDSSLOT"
# This matches "<|end|>", "[INST]", a word or one character, so that no special token is cut in two.
_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)


def learn_template(tokenizer: Any) -> Template:
    """Find the markers of a tokenizer's chat template, by rendering conversations with it."""
    try:
        opening, prompt_end = _text_around_messages(tokenizer, ["user"])
        _, before_assistant, before_user, _ = _text_around_messages(tokenizer, ["user", "assistant", "user"])
        _, _, chat_end = _text_around_messages(tokenizer, ["user", "assistant"], add_generation_prompt=False)
    except Exception as error:
        raise UsageError(f"cannot read the tokenizer's chat template: {describe(error)}") from None

    # A header is what the template writes both times that it starts a message with that role.
    assistant_header = TAG.split(common_prefix(prompt_end, before_assistant))[0]
    if not assistant_header.strip():
        raise UsageError(
            "the tokenizer's chat template puts no marker before the assistant's turn, so a text cannot be "
            "split by it"
        )
    user_header = _common_suffix(opening, before_user)
    if not user_header.strip():
        user_header = before_user
    header = f"(?P<assistant>{_with_loose_spacing(assistant_header)})"
    if user_header.strip():
        header += f"|(?P<user>{_with_loose_spacing(user_header)})"

    preambles = [opening]
    ends = [tokenizer.eos_token, chat_end, before_user.removesuffix(user_header)]
    with suppress(Exception):  # Not every template takes a system message.
        system_opening, after_system, _ = _text_around_messages(tokenizer, ["system", "user"])
        preambles.append(system_opening)
        ends.append(after_system.removesuffix(user_header))
    message_ends = tuple(end.rstrip() for end in ends if end and end.strip())

    template = Template(re.compile(header), message_ends, allows_leading_text=True)
    template = with_tokens_of(tokenizer, template)
    preambles = [template.without_opening(preamble) for preamble in preambles]
    return replace(template, preambles=tuple(filter(None, preambles)))


def with_tokens_of(tokenizer: Any, template: Template) -> Template:
    """Return a copy of the template that knows how this tokenizer begins, ends and pads a text."""
    bos, eos, pad = (str(getattr(tokenizer, f"{kind}_token", None) or "") for kind in ("bos", "eos", "pad"))
    return replace(
        template,
        special_tokens=(*_SPECIAL_TOKENS, *filter(None, (bos, eos, pad))),
        tokenizer_ends=tuple(filter(None, (eos, pad))),
    )


def common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Return how many items two sequences share at their start."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


def _text_around_messages(
    tokenizer: Any, roles: Sequence[str], add_generation_prompt: bool = True
) -> list[str]:
    """Return what the template writes before, between and after messages with these roles."""
    chat = [{"role": role, "content": _PLACEHOLDER} for role in roles]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=add_generation_prompt)
    return text.split(_PLACEHOLDER)


def common_prefix(first: str, second: str) -> str:
    pieces = _PIECE.findall(first)
    count = common_prefix_length(pieces, _PIECE.findall(second))
    return "".join(pieces[:count])


def _common_suffix(first: str, second: str) -> str:
    pieces = _PIECE.findall(first)
    count = common_prefix_length(pieces[::-1], _PIECE.findall(second)[::-1])
    return "".join(pieces[len(pieces) - count :])


def _with_loose_spacing(marker: str) -> str:
    """Return a pattern for a marker as it comes back from decoding, which can add or drop white space."""
    leading_spaces, _, trailing_spaces = marker.partition(marker.strip())
    words = [re.escape(piece) for piece in _PIECE.findall(marker) if not piece.isspace()]
    optional_spaces = "".join(f"{re.escape(space)}?" for space in trailing_spaces)
    return re.escape(leading_spaces) + r"\s*".join(words) + optional_spaces
