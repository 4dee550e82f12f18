"""The one reading of what the policy wrote. Every view of a `Sample` comes from here."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from rl_rewards.chat.call_syntax import Calls, ToolCall, parsed_calls
from rl_rewards.chat.messages import (
    REASONING_KEYS,
    Message,
    Text,
    as_messages,
    content,
    reasoning,
    without_repeat,
)
from rl_rewards.chat.thinking import (
    THINK,
    ThinkingFormat,
    find_markup,
    first_tag_closes,
    left_open,
    prefill_ending,
    thinking_tags,
)
from rl_rewards.chat.turns import (
    RawTurn,
    SimpleMessage,
    Turn,
    harmony_as_tags,
    read_simple_message,
    read_turn,
    split_results,
    with_calls,
)

_KEYS_WRITTEN_BY_POLICY = ("content", *REASONING_KEYS, "tool_calls", "function_call")

# Most samples of a run have the same prefill.
_opened_by_prefill = lru_cache(maxsize=16)(left_open)


class Rollout:
    """A completion, which is read into turns on first use.

    Args:
        prompt: The prompt. A prefill that it shows overrides `prefill`.
        completion: What the policy replied.
        prefill: The text with which the template opened the reply, or None if that is not known.
        markup: The `find_markup` of a string completion, if the caller has it already.

    Attributes:
        prefill: The whole text with which the reply was opened, or None if that is not known.
        hidden_prefill: The part of the prefill that the prompt does not show.
    """

    def __init__(
        self, prompt: Text, completion: Text, prefill: str | None, markup: list[str] | None = None
    ) -> None:
        self._prompt = prompt
        self._completion = completion if isinstance(completion, str) else without_repeat(prompt, completion)
        self._markup = markup

        self.prefill = prefill
        self.hidden_prefill = prefill or ""
        if isinstance(prompt, str):
            shown = prefill_ending(prompt)
            if shown is not None:
                self.prefill, self.hidden_prefill = shown, ""
        elif prompt and prompt[-1]["role"] == "assistant":
            shown = content(prompt[-1])
            self.hidden_prefill = ""
            if thinking_tags(shown):
                self.prefill = shown
            elif shown:  # The prompt's last message goes on from whatever the template opens.
                self.prefill = (prefill or "") + shown
        self._opened = _opened_by_prefill(self.prefill) if self.prefill else None

        self._tried_simple = False
        self._simple: SimpleMessage | None = None
        self._turns: list[Turn] | None = None
        self._raw_turns: list[RawTurn] | None = None

    @property
    def written(self) -> str:
        """All that the policy wrote, with the inline tool results, which it may have made up."""
        return "\n".join([with_calls(text, call_text) for text, call_text, _ in self._assistant_messages()])

    @property
    def text(self) -> str:
        """All that the policy wrote, without any tool result."""
        return "\n".join(filter(None, self.turn_texts))

    @property
    def turn_texts(self) -> list[str]:
        """Each turn as it was written. This costs less than taking the turns apart."""
        return [with_calls(turn.text, turn.parsed_call_text) for turn in self._split_into_turns()]

    @property
    def turns(self) -> list[Turn]:
        """The policy's turns. There is at least one."""
        if self._turns is not None:
            return self._turns
        simple = self.read_simple()
        if simple:
            tags, reply = simple
            text = self.written
            tagged = self._opened.open + text if self._opened else text
            self._turns = [Turn(text, tagged, tags, reply, reply, [])]
        else:
            first, *later = self._split_into_turns()
            self._turns = [read_turn(first, self._opened), *(read_turn(turn, None) for turn in later)]
        return self._turns

    @property
    def final_text(self) -> str:
        """The last turn without thinking or tool calls."""
        simple = self.read_simple()
        if simple is None:
            return self.turns[-1].final_text
        _, reply = simple
        return reply

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.calls if call]

    @property
    def malformed_calls(self) -> int:
        return sum(turn.calls.count(None) for turn in self.turns)

    @property
    def inline_results(self) -> list[str]:
        """The tool results that came inside the policy's text, and not as messages of their own."""
        results = []
        for turn in self._split_into_turns():
            results += turn.results_in_thinking + turn.results_after
        return results

    @property
    def trailing_results(self) -> list[str]:
        """The inline results that follow the last turn."""
        return self._split_into_turns()[-1].results_after

    @property
    def closes_unopened_thinking(self) -> bool:
        """Whether the reply shows that its template opened thinking, although no prefill is known."""
        return self.prefill is None and first_tag_closes(self._tags_in_first_message())

    @property
    def may_be_draft(self) -> bool:
        """Whether the reply has no thinking tag, and so would be all thinking had the template opened it."""
        if self.prefill is not None or self._tags_in_first_message():
            return False
        return bool(self._first_message().strip())

    @property
    def messages(self) -> list[Message]:
        """The whole conversation. Each inline result becomes a message with the role "tool"."""
        reply: list[Message] = []
        for message in as_messages(self._completion, "assistant"):
            text = message.get("content")
            if message["role"] != "assistant" or not isinstance(text, str):
                reply.append(dict(message))
                continue
            fields = message  # The message's other fields stay with its first turn.
            for turn in split_results(text, None if reply else self._opened):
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

            opened, prefill = (None, "") if reply else (self._opened, self.hidden_prefill)
            has_calls = bool(fields.get("tool_calls"))
            keys_to_move = {key for key in _KEYS_WRITTEN_BY_POLICY if (key, has_calls) not in rendered_keys}
            if opened:
                keys_to_move.update(REASONING_KEYS)  # The thinking must follow the prefill that opened it.
            moved = {key: fields.pop(key) for key in keys_to_move & fields.keys()}
            call_text, _ = parsed_calls(moved)
            text = with_calls(prefill + _text_with_thinking(moved, opened), call_text)
            reply.append({**fields, "content": text})
        return reply

    def read_simple(self) -> SimpleMessage | None:
        """Return the thinking tags and the reply, if the completion is one simple message.

        That is a message with no tool use and at most one `<think>` block, which comes first.
        """
        if not self._tried_simple:
            completion = self._completion
            text = completion if isinstance(completion, str) else _text_of_lone_message(completion)
            if text is not None:
                markup = find_markup(text) if self._markup is None else self._markup
                self._simple = read_simple_message(text, markup, self._opened)
            self._tried_simple = True
        return self._simple

    def _tags_in_first_message(self) -> list[str]:
        simple = self.read_simple()
        if simple is None:
            return thinking_tags(self._first_message())
        tags, _ = simple
        return tags

    def _first_message(self) -> str:
        """Return the text of the policy's first message, with harmony's channels as tags."""
        messages = self._assistant_messages()
        if not messages:
            return ""
        text, _, _ = messages[0]
        return text if self.read_simple() else harmony_as_tags(text)

    def _split_into_turns(self) -> list[RawTurn]:
        if self._raw_turns is None:
            turns: list[RawTurn] = []
            for text, call_text, calls in self._assistant_messages():
                opened = None if turns else self._opened
                turns += [RawTurn(text)] if self._simple else split_results(text, opened)
                turns[-1].parsed_call_text, turns[-1].parsed_calls = call_text, calls
            self._raw_turns = turns or [RawTurn("")]
        return self._raw_turns

    def _assistant_messages(self) -> list[tuple[str, str, Calls]]:
        """Return each of the policy's messages as its text, the text of its parsed calls, and those calls."""
        if isinstance(self._completion, str):
            return [(self._completion, "", [])]
        text = _text_of_lone_message(self._completion)
        if text is not None:
            return [(text, "", [])]
        messages: list[tuple[str, str, Calls]] = []
        for message in self._completion:
            if message["role"] == "assistant":
                text = _text_with_thinking(message, None if messages else self._opened)
                messages.append((text, *parsed_calls(message)))
        return messages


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


def _text_with_thinking(message: Message, opened: ThinkingFormat | None) -> str:
    """Return a message's text, with the thinking that a parser took out put back."""
    thought = reasoning(message)
    if opened and thought is not None:
        return thought + opened.close + content(message)
    if thought:
        return THINK.open + thought + THINK.close + content(message)
    return content(message)
