"""Tokenises text so that untrusted text cannot produce a control token.

Control tokens are the special tokens, plus any other token with which the chat template marks a turn.
`quote` puts an escape mark before each place where a text spells one. The mark survives the chat template.
`encode` then removes the mark and tokenises that place as ordinary characters.
"""

import functools
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from rl_rewards.chat.messages import REASONING_KEYS, Message
from rl_rewards.chat.quoting import replace_surrogates
from rl_rewards.chat.thinking import TAGS
from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint

_ESCAPE = "\ufdd0"  # Unicode reserves this noncharacter for a program's internal use.
_MAX_CACHED_SEGMENTS = 256
_MAX_CACHED_CHARACTERS = 100_000  # A longer segment is tokenised each time.


class TemplateError(UsageError):
    """The chat template refused the messages."""


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    """Load the checkpoint's transformers tokenizer."""
    return load_tokenizer(
        checkpoint.location, revision=checkpoint.revision, trust_remote_code=checkpoint.trust_remote_code
    )


def with_text_blocks(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return copies of the messages in which a content that was a string is a list of one block."""
    copies = [dict(message) for message in messages]
    for message in copies:
        if isinstance(message.get("content"), str):
            message["content"] = [{"type": "text", "text": message["content"]}]
    return copies


class Tokenizer:
    """Wraps the transformers tokenizer `inner`. `reserved_ids` are treated as control tokens too."""

    def __init__(self, inner: Any, reserved_ids: Iterable[int] = ()) -> None:
        self.inner = inner
        self.has_template = bool(inner.chat_template)
        self._lock = threading.Lock()  # transformers changes the tokenizer's settings on each call.
        self._this_thread = threading.local()
        self._encode_segment_cached = functools.lru_cache(_MAX_CACHED_SEGMENTS)(self._encode_segment)
        self._needs_text_blocks = False
        if self.has_template and not self._shows_text("SLOT"):
            # LLaVA's template leaves out a content that is a string, and raises no error.
            self._needs_text_blocks = self._shows_text([{"type": "text", "text": "SLOT"}])

        special_ids = [i for i, token in inner.added_tokens_decoder.items() if token.special]
        control_ids = {*special_ids, *inner.all_special_ids, *self._find_turn_markers(), *reserved_ids}
        self._control_ids: dict[str, int] = {inner.convert_ids_to_tokens(i): i for i in control_ids}
        # Ordinary text may produce the unknown token, but no other control token.
        self._forbidden_tokens = {i: text for text, i in self._control_ids.items() if i != inner.unk_token_id}

        longest_first = sorted(self._control_ids, key=len, reverse=True)
        any_control = "|".join(map(re.escape, longest_first)) or "(?!)"  # "(?!)" never matches.
        self._before_control = re.compile(f"(?={any_control})")
        self._unescaped_control = re.compile(f"(?<!{_ESCAPE})({any_control})")

        self.shown_keys = self._find_shown_keys()
        self.prefix_ids, self.suffix_ids = self._find_surrounding_ids()

    def quote(self, value: Any) -> Any:
        """Escape the control tokens in a text, or in every text inside a message or a list."""
        if isinstance(value, str):
            return self._before_control.sub(_ESCAPE, value.replace(_ESCAPE, "\ufffd"))
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item) for item in value]
        return value

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """Apply the chat template and return its text. `options` go to `apply_chat_template`."""
        if self._needs_text_blocks:
            messages = with_text_blocks(messages)
        try:
            return self.inner.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception as error:  # A template is a program, so it can raise anything.
            roles = ", ".join(str(message["role"]) for message in messages)
            raise TemplateError(f"the chat template refuses a conversation of {roles}: {error}") from error

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        """Return the text's ids, never with two BOS tokens. `add_bos` adds a BOS if the tokenizer would."""
        ids = list(self.prefix_ids) if add_bos else []
        for before, segment, after in self._split(text):
            if len(segment) >= _MAX_CACHED_CHARACTERS:
                ids += self._encode_segment(before, segment.replace(_ESCAPE, ""), after)
            elif segment:
                ids += self._encode_segment_cached(before, segment.replace(_ESCAPE, ""), after)
            if after:
                ids.append(self._control_ids[after])

        bos = self.inner.bos_token_id
        while ids[:2] == [bos, bos]:
            del ids[0]
        return ids

    def encode_chat(self, messages: Sequence[Message], begun_reply: str = "", **options: Any) -> list[int]:
        """Return a conversation's ids, with all of its content quoted, and a BOS if the model takes one.

        `begun_reply` follows it unquoted, so it must be our own text.
        """
        return self.encode(self.render(self.quote(messages), **options) + begun_reply, add_bos=True)

    @contextmanager
    def pretokenized(self, texts: Iterable[str]) -> Iterator[None]:
        """Tokenise the texts in one batch, which uses every core. Inside, `encode` reuses the results."""
        segments = set()
        for text in texts:
            for before, segment, after in self._split(text):
                if 0 < len(segment) < _MAX_CACHED_CHARACTERS:
                    segments.add(before + segment.replace(_ESCAPE, "") + after)

        self._this_thread.pretokenized = {}
        if segments:
            # If one text breaks the batch, `encode` tokenises each text again, and only that one fails.
            with self._lock, suppress(Exception):
                rows = self.inner(list(segments), add_special_tokens=False, verbose=False)["input_ids"]
                self._this_thread.pretokenized = dict(zip(segments, rows, strict=True))
        try:
            yield
        finally:
            del self._this_thread.pretokenized

    def _split(self, text: str) -> Iterator[tuple[str, str, str]]:
        """Split a text at its control tokens into (token before, segment, token after).

        For example, "a<s>b" gives ("", "a", "<s>") and ("<s>", "b", ""). No token spans a control token, so
        each segment can be tokenised alone. The cache then tokenises a group's shared prompt only once.
        """
        pieces = ["", *self._unescaped_control.split(replace_surrogates(text)), ""]
        controls = pieces[::2]
        segments = pieces[1::2]
        return zip(controls[:-1], segments, controls[1:], strict=True)

    def _encode_segment(self, before: str, segment: str, after: str) -> list[int]:
        """Return the segment's ids, without the control tokens around it and with none inside it."""
        # The neighbours are tokenised too, because they can absorb white space or prevent an added space.
        text = before + segment + after
        ids = getattr(self._this_thread, "pretokenized", {}).get(text)
        if not ids:
            ids = self._tokenize(text)

        start = 1 if before else 0
        end = len(ids) - 1 if after else len(ids)
        neighbour_ids = [self._control_ids[control] for control in (before, after) if control]
        segment_ids = ids[start:end]
        if ids[:start] + ids[end:] == neighbour_ids and self._forbidden_tokens.keys().isdisjoint(segment_ids):
            return segment_ids
        return self._tokenize_as_plain_text(segment)

    def _tokenize_as_plain_text(self, text: str) -> list[int]:
        ids = []
        for token in self._tokenize(text, split_special_tokens=True):
            if token not in self._forbidden_tokens:
                ids.append(token)
                continue
            # The vocabulary also has this control token as an ordinary piece, so spell it letter by letter.
            for letter in self._forbidden_tokens[token]:
                ids += [i for i in self._tokenize(letter) if i != token]
        return ids

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        with self._lock:
            return self.inner.encode(text, add_special_tokens=False, verbose=False, **options)

    def _shows_text(self, content: Any) -> bool:
        try:
            return "SLOT" in self.render([{"role": "user", "content": content}])
        except TemplateError:
            return False

    def _find_turn_markers(self) -> list[int]:
        """Return the added tokens that mark turns. DeepSeek's templates use some that are not special."""
        if not self.has_template:
            return []
        rendered = ""
        for roles in (["user", "assistant"], ["system", "user", "assistant"]):
            with suppress(TemplateError):
                rendered += self.render([{"role": role, "content": "."} for role in roles])

        markers = []
        for token_id, token in self.inner.added_tokens_decoder.items():
            text = token.content
            if text in rendered and text.startswith(("<", "[")) and text not in TAGS:
                markers.append(token_id)
        return markers

    def _find_shown_keys(self) -> set[tuple[str, bool]]:
        """Return the keys of a reply, such as "tool_calls", that the chat template writes out.

        Each key is paired with whether the reply has tool calls, because some templates show thinking only
        beside a call.
        """
        if not self.has_template:
            return set()
        call = {"id": "a" * 9, "type": "function", "function": {"name": "SLOT_tool_calls_", "arguments": {}}}
        shown: set[tuple[str, bool]] = set()
        for reasoning_key in REASONING_KEYS:
            for has_calls in (False, True):
                fields: dict[str, Any] = {reasoning_key: f"SLOT_{reasoning_key}_"}
                if has_calls:
                    fields["tool_calls"] = [call]
                reply = {"role": "assistant", "content": "", **fields}
                try:
                    text = self.render([{"role": "user", "content": "."}, reply])
                except TemplateError:
                    continue
                shown.update((key, has_calls) for key in fields if f"SLOT_{key}_" in text)
        return shown

    def _find_surrounding_ids(self) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer adds before and after a plain text, such as BOS and EOS."""
        bare = self._tokenize("a")
        whole = self.inner.encode("a")
        for start in range(len(whole)):
            end = start + len(bare)
            if whole[start:end] == bare:
                return whole[:start], whole[end:]
        return [], whole[len(bare) :]
