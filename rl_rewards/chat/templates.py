"""The markers that chat templates put around messages."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from rl_rewards.chat.messages import Message
from rl_rewards.runtime.process import fork_safe

# Tokens that end a text in one tokenizer or another, and with them those that begin or pad one.
ENDS = (
    *("</s>", "<eos>", "<end_of_turn>", "<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>"),
    "<｜end▁of▁sentence｜>",
)
FILLERS = (
    *ENDS,
    *("<s>", "<bos>", "<|startoftext|>", "<|begin_of_text|>", "<｜begin▁of▁sentence｜>"),
    *("<unk>", "<pad>", "<PAD>", "[PAD]", "<｜▁pad▁｜>"),
)
# Fine-tuners pad with any spare token: <|vision_pad|>, <|reserved_special_token_250|>.
_SPARE_TOKEN = r"<\|(?:\w{0,20}(?:pad|PAD)\w{0,20}|(?:reserved_special_token|dummy)_\d{1,4})\|>"

_LONGEST_HEADER = 200  # characters


@fork_safe
@dataclass(frozen=True)
class Template:
    """`header` matches the start of a message, in a group named after its role."""

    header: re.Pattern[str]
    ends: tuple[str, ...] = ()  # what closes a message
    fillers: tuple[str, ...] = FILLERS
    own_ends: tuple[str, ...] = ()  # a given tokenizer's end and padding tokens
    bare_opening: bool = False  # text may come before the first header
    preambles: tuple[str, ...] = ()  # the template's own words at the start of that text

    def assistant_headers(self, text: str, most: int) -> list[re.Match[str]]:
        found = (match for match in self.header.finditer(text) if match.lastgroup == "assistant")
        return [match for _, match in zip(range(most), found, strict=False)]

    def opens(self, text: str) -> bool:
        """Whether a header is the first thing in the text."""
        first = self.header.search(text, 0, self._opening.match(text).end() + _LONGEST_HEADER)
        return first is not None and not self.without_opening(text[: first.start()]).strip()

    def messages(self, text: str) -> list[Message]:
        """The messages in a text that has at least one header."""
        headers = list(self.header.finditer(text))
        stops = [header.start() for header in headers[1:]] + [len(text)]
        turns = [(str(h.lastgroup), text[h.end() : stop]) for h, stop in zip(headers, stops, strict=True)]
        opening = self.without_opening(text[: headers[0].start()])
        preamble = next((words for words in self.preambles if opening.startswith(words)), "")
        if opening := opening.removeprefix(preamble).strip():
            # A system message with no header, or the end of a question whose start was cut off.
            turns.insert(0, ("system" if turns[0][0] == "user" else "user", opening))
        messages = [{"role": role, "content": self.without_ending(content)} for role, content in turns]
        return [message for message in messages if message["content"] or message["role"] != "system"]

    def without_opening(self, text: str) -> str:
        return text[self._opening.match(text).end() :]

    def without_ending(self, text: str) -> str:
        """Drop the end of the turn and its padding: a run of one token. Other markers are the writer's text.

        A run that follows no end is a loop of the policy's, unless the token is known to end or pad a text.
        """
        last = self._last_token.match(text)
        if not last:
            return text
        token, start = last[1], last.start()
        while text.endswith((token, f"{token} "), 0, start):  # decoding can put spaces between tokens
            start = text.rindex(token, 0, start)
        ends = self._ends.match(text, endpos=start)
        return text[: ends.start()] if ends[0] or token in (*self.ends, *self.own_ends) else text

    @cached_property
    def _opening(self) -> Any:
        return re.compile(rf"(?:{_any_of({*self.fillers, *self.ends})}|{_SPARE_TOKEN})*")

    @cached_property
    def _last_token(self) -> Any:
        return regex.compile(rf"(?r)({_any_of({*self.fillers, *self.ends})}|{_SPARE_TOKEN})\s*+")

    @cached_property
    def _ends(self) -> Any:
        """That of the turn, then perhaps that of the text."""
        return regex.compile(rf"(?r)(?:{_any_of({*self.ends, *self.own_ends})}\s*+){{0,2}}")


def _any_of(markers: Collection[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})"


def _roles(before: str, after: str, assistant: str = "assistant") -> re.Pattern[str]:
    roles = f"(?P<system>system|developer)|(?P<user>user)|(?P<assistant>{assistant})|(?P<tool>tool|ipython)"
    return re.compile(f"{re.escape(before)} ?(?:{roles}){after}")


PLAIN = Template(re.compile("(?!)"), ENDS)

TEMPLATES = {
    "ChatML": Template(_roles("<|im_start|>", r"(?:\n|<\|im_sep\|>)"), ("<|im_end|>", "<|endoftext|>")),
    "Llama 3": Template(
        _roles(
            "<|start_header_id|>",
            # Llama 3.1 adds these dates itself, and would add them again for a reward model.
            r"<\|end_header_id\|>\n\n(?:(?<=system<\|end_header_id\|>\n\n)Cutting Knowledge.*\nToday.*\n\n)?",
        ),
        ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    ),
    "Gemma": Template(_roles("<start_of_turn>", r"\n", "model"), ("<end_of_turn>", "<eos>")),
    "Gemma 4": Template(_roles("<|turn>", r"\n", "model"), ("<turn|>", "<eos>")),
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
        bare_opening=True,
    ),
}
