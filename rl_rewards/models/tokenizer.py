"""Text to token ids, such that untrusted text stays text.

Control tokens are the special ones and any others with which the chat template marks a turn.
`quote` puts an invisible mark before each place where a text spells one. The mark passes through
the template, and `encode` then removes it and tokenises that place as ordinary characters.
"""

import functools
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any

from rl_rewards.chat.messages import REASONING_KEYS, Message
from rl_rewards.chat.quoting import well_formed
from rl_rewards.chat.thinking import TAGS
from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint

_MARK = "\ufdd0"  # a noncharacter, which Unicode sets aside for such use
_REMEMBERED_TURNS = 256
_REMEMBERED_CHARACTERS = 100_000  # a longer turn is tokenised each time


class TemplateError(UsageError):
    """The chat template refused the messages."""


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    return load_tokenizer(
        checkpoint.location, revision=checkpoint.revision, trust_remote_code=checkpoint.trust_remote_code
    )


class Tokenizer:
    """Wraps a transformers tokenizer, `inner`. `reserved` are further ids that text must not produce."""

    def __init__(self, inner: Any, reserved: Iterable[int] = ()) -> None:
        self.inner = inner
        self.has_template = bool(inner.chat_template)
        self._lock = threading.Lock()  # transformers changes the tokenizer's settings on each call
        self._this_thread = threading.local()
        self._remembered = functools.lru_cache(_REMEMBERED_TURNS)(self._encode_between)

        special = [i for i, token in inner.added_tokens_decoder.items() if token.special]
        ids = {*special, *inner.all_special_ids, *self._turn_markers(), *reserved}
        self._controls: dict[str, int] = {inner.convert_ids_to_tokens(i): i for i in ids}
        self._spellings = {i: text for text, i in self._controls.items() if i != inner.unk_token_id}
        any_control = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"
        self._before_control = re.compile(f"(?={any_control})")
        self._unquoted_control = re.compile(f"(?<!{_MARK})({any_control})")

        self.shown_keys = self._shown_keys()

        bare, whole = self._tokenize("a"), inner.encode("a")
        start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        self.opening: list[int] = whole[:start]  # what the tokenizer puts around a plain text
        self.closing: list[int] = whole[start + len(bare) :]

    def quote(self, value: Any) -> Any:
        """Make a text, or every text inside a message, unable to spell a control token."""
        if isinstance(value, str):
            return self._before_control.sub(_MARK, value.replace(_MARK, "\ufffd"))
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item) for item in value]
        return value

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """The chat template's text. `options` are those of `apply_chat_template`."""
        try:
            return self.inner.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(str(message["role"]) for message in messages)
            raise TemplateError(f"the chat template refuses a conversation of {roles}: {error}") from error

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        """The tokenizer's ids, with no second BOS. `add_bos` adds one if the tokenizer would."""
        ids = list(self.opening) if add_bos else []
        for before, stretch, after in self._stretches(text):
            if stretch:
                encode = self._remembered if len(stretch) < _REMEMBERED_CHARACTERS else self._encode_between
                ids += encode(before, stretch.replace(_MARK, ""), after)
            if after:
                ids.append(self._controls[after])
        while ids[:2] == [self.inner.bos_token_id] * 2:
            del ids[0]
        return ids

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """A conversation's ids, with all of its content as text and one BOS if the model takes one."""
        return self.encode(self.render(self.quote(messages), **options), add_bos=True)

    @contextmanager
    def expecting(self, texts: Iterable[str]) -> Iterator[None]:
        """Tokenise the texts in one call, which uses every core. Inside, `encode` finds that work done."""
        stretches = {
            before + stretch.replace(_MARK, "") + after
            for text in texts
            for before, stretch, after in self._stretches(text)
            if 0 < len(stretch) < _REMEMBERED_CHARACTERS
        }
        self._this_thread.done = {}
        if stretches:
            with self._lock, suppress(Exception):  # a text that the tokenizer refuses then fails alone
                rows = self.inner([*stretches], add_special_tokens=False, verbose=False)["input_ids"]
                self._this_thread.done = dict(zip(stretches, rows, strict=True))
        try:
            yield
        finally:
            del self._this_thread.done

    def _stretches(self, text: str) -> Iterator[tuple[str, str, str]]:
        """What lies between control tokens, each with the one before it and the one after.

        Tokens never span a control token, so these can be tokenised apart, and a group's prompt only once.
        """
        pieces = ["", *self._unquoted_control.split(well_formed(text)), ""]
        return zip(pieces[:-1:2], pieces[1::2], pieces[2::2], strict=True)

    def _encode_between(self, before: str, text: str, after: str) -> list[int]:
        # The neighbours come along because they can absorb white space, or prevent an added space.
        whole = before + text + after
        ids = getattr(self._this_thread, "done", {}).get(whole) or self._tokenize(whole)
        start, end = bool(before), len(ids) - bool(after)
        neighbours = [self._controls[control] for control in (before, after) if control]
        if ids[:start] + ids[end:] == neighbours and self._spellings.keys().isdisjoint(ids[start:end]):
            return ids[start:end]
        return [part for i in self._tokenize(text, split_special_tokens=True) for part in self._spell_out(i)]

    def _spell_out(self, token: int) -> list[int]:
        """Even with special tokens off, a vocabulary can hold one as an ordinary piece."""
        if token not in self._spellings:
            return [token]
        return [i for letter in self._spellings[token] for i in self._tokenize(letter) if i != token]

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        with self._lock:
            return self.inner.encode(text, add_special_tokens=False, verbose=False, **options)

    def _shown_keys(self) -> set[tuple[str, bool]]:
        """Which parsed parts of a reply the template writes. Some show thinking only beside a call."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "SLOT_tool_calls_", "arguments": {}}}
        shown: set[tuple[str, bool]] = set()
        for key, calls in product(REASONING_KEYS, ({}, {"tool_calls": [call]})) if self.has_template else ():
            reply = {"role": "assistant", "content": "", key: f"SLOT_{key}_", **calls}
            with suppress(TemplateError):
                text = self.render([{"role": "user", "content": "."}, reply])
                shown.update((part, bool(calls)) for part in (key, *calls) if f"SLOT_{part}_" in text)
        return shown

    def _turn_markers(self) -> list[int]:
        """Some templates mark turns with tokens that are not flagged as special, as DeepSeek's do."""
        skeleton = ""
        for roles in (["user", "assistant"], ["system", "user", "assistant"]) if self.has_template else ():
            with suppress(TemplateError):
                skeleton += self.render([{"role": role, "content": "."} for role in roles])
        return [
            i
            for i, token in self.inner.added_tokens_decoder.items()
            if token.content in skeleton
            and token.content.startswith(("<", "["))
            and token.content not in TAGS
        ]
