"""The one reading of what the policy wrote. Every view of a `Sample` comes from here."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from rl_rewards.chat.calls import ToolCall, parsed_calls
from rl_rewards.chat.clues import Clues, tags_shown_by
from rl_rewards.chat.messages import (
    REASONING_KEYS,
    Message,
    Text,
    as_messages,
    content,
    reasoning,
    without_repeat,
)
from rl_rewards.chat.results import find_results
from rl_rewards.chat.simple import SimpleMessage, find_cues, read_simple_message
from rl_rewards.chat.tags import NO_TAGS, Tags
from rl_rewards.chat.thinking import BARE_HARMONY, TAG, THINK, ThinkingFormat, left_open, prefill_ending
from rl_rewards.chat.turns import MessageReader, Piece, Turn, with_calls

_KEYS_WRITTEN_BY_POLICY = ("content", *REASONING_KEYS, "tool_calls", "function_call")
_STARTS_OF_THINKING_IN_WORDS = ("Here", BARE_HARMONY.open, "final")
_NO_COLUMNS: Mapping[str, Any] = MappingProxyType({})

# Most samples of a run have the same prefill.
_opened_by_prefill = lru_cache(maxsize=16)(left_open)


class _PolicyMessage(NamedTuple):
    text: str  # The thinking that a parser took out has been put back.
    parsed_close: int = -1  # This is where that thinking ends.
    call_text: str = ""  # These are the calls that a parser took out, as text and as calls.
    calls: Sequence[ToolCall | None] = ()


class Rollout:
    """A completion, which is read into turns on first use.

    Args:
        prompt: The prompt. A prefill that it shows overrides `prefill`.
        completion: What the policy replied.
        prefill: The text with which the template opened the reply, or None if that is not known.
        tags: The policy's own markup.
        columns: The row's other columns, which may show that tools are on offer.
        cues: The `find_cues` of a string completion, if the caller has them already.

    Attributes:
        prefill: The whole text with which the reply was opened, or None if that is not known.
        hidden_prefill: The part of the prefill that the prompt does not show.
        opened: The thinking that the prefill leaves open.
    """

    # Each of these is filled in on first use.
    _tried_simple = False
    _simple: SimpleMessage | None = None
    _turns_by_message: list[list[Turn]] | None = None
    _turns: list[Turn] | None = None

    def __init__(
        self,
        prompt: Text,
        completion: Text,
        prefill: str | None,
        tags: Tags = NO_TAGS,
        columns: Mapping[str, Any] = _NO_COLUMNS,
        cues: list[str] | None = None,
    ) -> None:
        self._prompt = prompt
        self._completion = completion if isinstance(completion, str) else without_repeat(prompt, completion)
        self._tags, self._columns, self._cues = tags, columns, cues

        own = None if tags is NO_TAGS else tags.thinking_format
        self.prefill = prefill
        self.hidden_prefill = prefill or ""
        if isinstance(prompt, str):
            shown = prefill_ending(prompt, own)
            if shown is not None:
                self.prefill, self.hidden_prefill = shown, ""
        elif prompt and prompt[-1]["role"] == "assistant":
            shown = content(prompt[-1])
            self.hidden_prefill = ""
            if TAG.search(shown) or (own and own.open in shown):
                self.prefill = shown
            elif shown:  # The prompt's last message goes on from whatever the template opens.
                self.prefill = (prefill or "") + shown
        self.opened = _opened_by_prefill(self.prefill, own) if self.prefill else None

    def with_tools(self) -> "Rollout":
        """Return the reading for a row that is known to be about tools, so that calls need no tag."""
        return Rollout(
            self._prompt, self._completion, self.prefill, self._tags, {"tools": [None]}, self._cues
        )

    @property
    def written(self) -> str:
        """All that the policy wrote, with the inline tool results, which it may have made up."""
        if isinstance(self._completion, str):
            return self._completion
        messages = self._assistant_messages()
        return "\n".join([with_calls(message.text, message.call_text) for message in messages])

    @property
    def text(self) -> str:
        """All that the policy wrote, without any tool result."""
        return "\n".join(filter(None, self.turn_texts))

    @property
    def turn_texts(self) -> list[str]:
        """Each turn as it was written."""
        return [self.written] if self._is_one_turn() else [turn.text for turn in self.turns]

    @property
    def turns(self) -> list[Turn]:
        """The policy's turns. There is at least one."""
        if self._turns is None:
            self._turns = [turn for turns in self.turns_by_message for turn in turns] or [Turn()]
        return self._turns

    @property
    def turns_by_message(self) -> list[list[Turn]]:
        """The turns in each of the policy's messages."""
        if self._turns_by_message is None:
            simple = self.read_simple()
            self._turns_by_message = (
                [[_simple_turn(self.written, simple)]] if simple else self._read_messages()
            )
        return self._turns_by_message

    @property
    def reply(self) -> str:
        """The last turn without thinking."""
        simple = self.read_simple()
        return simple[1] if simple else self.turns[-1].reply

    @property
    def final_text(self) -> str:
        """The last turn without thinking or tool calls."""
        simple = self.read_simple()
        return simple[1] if simple else self.turns[-1].final_text

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.calls if call]

    @property
    def malformed_calls(self) -> int:
        return sum(turn.calls.count(None) for turn in self.turns)

    @property
    def inline_results(self) -> list[str]:
        """The tool results that came inside the policy's text, and not as messages of their own."""
        return [result for turn in self.turns for result in turn.results_in_thinking + turn.results_after]

    @property
    def trailing_results(self) -> list[str]:
        """The inline results that follow the last turn."""
        return [] if self._is_one_turn() else self.turns[-1].results_after

    @property
    def uses_tools(self) -> bool:
        """Whether anything that the policy did not write shows that it had tools."""
        return bool(self._tags.call) or self._clues().offers_tools

    @property
    def exposed_text(self) -> str:
        """All that the policy may have written, but for the thinking that opens a turn and real tool calls.

        Bans and limits apply to this, so that no tag hides a word from them.
        """
        if self.read_simple():
            return self.final_text
        uses_tools = self.uses_tools
        texts = []
        for turn in self.turns:
            has_channels = bool(turn.thinking and turn.thinking.has_channels)
            is_own_thinking = turn.thinks_first or has_channels
            kept = []
            for piece in turn.pieces:
                if piece.kind == "thinking" and is_own_thinking:
                    is_own_thinking = has_channels  # Only a channel may come back after the reply has begun.
                elif not (piece.kind == "call" and uses_tools and None not in piece.calls):
                    kept.append(piece.text)
            texts += ["".join(kept).strip(), *turn.results_after]
        return "\n".join(filter(None, texts))

    @property
    def closes_unopened_thinking(self) -> bool:
        """Whether the reply shows that its template opened thinking, although no prefill is known."""
        if self.prefill is not None:
            return False
        simple = self.read_simple()
        if simple:
            return simple[0] == [THINK.close]
        first = self.turns[0]
        return first.thinking is not None and first.thinking_tags[0] == first.thinking.close

    @property
    def may_be_draft(self) -> bool:
        """Whether the reply has no thinking tag, and so would be all thinking had the template opened it."""
        if self.prefill is not None or not self.turns_by_message:
            return False
        if any(turn.thinking for turn in self.turns_by_message[0]):
            return False
        return bool(self._assistant_messages()[0].text.strip())

    @property
    def messages(self) -> list[Message]:
        """The whole conversation. Each inline result becomes a message with the role "tool"."""
        reply: list[Message] = []
        clues = self._clues()
        for message in as_messages(self._completion, "assistant"):
            text = message.get("content")
            if message["role"] != "assistant" or not isinstance(text, str):
                reply.append(dict(message))
                continue
            fields = message  # The message's other fields stay with its first turn.
            for turn in self._reader(text, None if reply else self.opened, clues).read():
                reply.append({**fields, "content": turn.text})
                reply += [{"role": "tool", "content": result} for result in turn.results_after]
                fields = {"role": "assistant"}
        if self.hidden_prefill and reply and reasoning(reply[0]) is None:
            reply = join_messages([{"role": "assistant", "content": self.hidden_prefill}], reply)
        prompt: list[Message] = [dict(message) for message in as_messages(self._prompt, "user")]
        return join_messages(prompt, reply)

    def for_template(self, rendered_keys: Collection[tuple[str, bool]] = ()) -> list[Message]:
        """Return the completion as messages for a chat template, each with a string as its content.

        Thinking and calls that the template would drop are moved into that string.

        Args:
            rendered_keys: The keys that the template renders itself. A pair `(key, True)` says that it does
                so in a message with tool calls, and `(key, False)` in a message without.
        """
        reply: list[Message] = []
        for message in as_messages(self._completion or "", "assistant"):
            # A data set pads each message with None for the keys that other messages have.
            fields = {key: value for key, value in message.items() if value is not None}
            if message["role"] != "assistant":
                reply.append({**fields, "content": content(message)})
                continue

            opened, prefill = (None, "") if reply else (self.opened, self.hidden_prefill)
            has_calls = bool(fields.get("tool_calls"))
            keys_to_move = {key for key in _KEYS_WRITTEN_BY_POLICY if (key, has_calls) not in rendered_keys}
            if opened:
                keys_to_move.update(REASONING_KEYS)  # The thinking must follow the prefill that opened it.
            moved = {key: fields.pop(key) for key in keys_to_move & fields.keys()}
            call_text, _ = parsed_calls(moved)
            text = with_calls(prefill + _text_with_thinking(moved, opened)[0], call_text)
            reply.append({**fields, "content": text})
        return reply

    def read_simple(self) -> SimpleMessage | None:
        """Return the thinking tags and the reply, if the completion is one simple message.

        That is a message with no tool use and at most one `<think>` block, which comes first.
        """
        if not self._tried_simple:
            completion = self._completion
            text = completion if isinstance(completion, str) else _text_of_lone_message(completion)
            if text is not None and self._tags is NO_TAGS:
                cues = find_cues(text) if self._cues is None else self._cues
                self._simple = read_simple_message(text, cues, self.opened)
            self._tried_simple = True
        return self._simple

    def _is_one_turn(self) -> bool:
        """Tell, without taking the text apart, that it is one message with no tool result in it."""
        if self.read_simple():
            return True
        messages = self._assistant_messages()
        return len(messages) == 1 and not any(find_results(messages[0].text, self._tags.result))

    def _read_messages(self) -> list[list[Turn]]:
        turns_by_message: list[list[Turn]] = []
        clues = self._clues()
        for text, parsed_close, call_text, calls in self._assistant_messages():
            turns = self._reader(text, None if turns_by_message else self.opened, clues, parsed_close).read()
            turns[-1].add_parsed_calls(call_text, calls)
            turns_by_message.append(turns)
        return turns_by_message

    def _reader(
        self, text: str, opened: ThinkingFormat | None, clues: Clues, parsed_close: int = -1
    ) -> MessageReader:
        tags = self._tags
        if text.lstrip().startswith(_STARTS_OF_THINKING_IN_WORDS):
            tags = tags.filled_from(tags_shown_by(clues.prompt_text))
        return MessageReader(text, opened, tags, clues, parsed_close)

    def _clues(self) -> Clues:
        messages = as_messages(self._completion, "assistant")
        return Clues(self._prompt, self._columns, any(message["role"] == "tool" for message in messages))

    def _assistant_messages(self) -> list[_PolicyMessage]:
        if isinstance(self._completion, str):
            return [_PolicyMessage(self._completion)]
        text = _text_of_lone_message(self._completion)
        if text is not None:
            return [_PolicyMessage(text)]
        messages: list[_PolicyMessage] = []
        for message in self._completion:
            if message["role"] == "assistant":
                text, parsed_close = _text_with_thinking(message, None if messages else self.opened)
                messages.append(_PolicyMessage(text, parsed_close, *parsed_calls(message)))
        return messages


def _simple_turn(text: str, simple: SimpleMessage) -> Turn:
    tags, reply = simple
    if not tags:
        return Turn(text, [Piece("words", text)], reply, reply)
    thought, close, rest = text.rpartition(THINK.close)
    pieces = (
        [Piece("thinking", thought + close), Piece("words", rest)] if close else [Piece("thinking", text)]
    )
    return Turn(text, pieces, reply, reply, THINK, tags, is_still_thinking=not close)


def join_messages(earlier: list[Message], reply: list[Message]) -> list[Message]:
    """Join two lists of messages. An assistant message that ends `earlier` is a prefill of the reply."""
    if earlier and reply and earlier[-1]["role"] == reply[0]["role"] == "assistant":
        text = reply[0].get("content") or ""
        if isinstance(text, str):
            merged = {**reply[0], "content": content(earlier[-1]) + text}
            return [*earlier[:-1], merged, *reply[1:]]
    return [*earlier, *reply]


def _text_of_lone_message(messages: Sequence[Message]) -> str | None:
    """Return the text if there is one assistant message, and it holds nothing else."""
    if len(messages) != 1:
        return None
    message = messages[0]
    text = message.get("content")
    return text if len(message) == 2 and message["role"] == "assistant" and isinstance(text, str) else None


def _text_with_thinking(message: Message, opened: ThinkingFormat | None) -> tuple[str, int]:
    """Return a message's text with the thinking that a parser took out, and where that ends, or else -1."""
    thought = reasoning(message)
    if opened and thought is not None:
        return thought + opened.close + content(message), len(thought)
    if thought:
        return THINK.open + thought + THINK.close + content(message), len(THINK.open + thought)
    return content(message), -1
