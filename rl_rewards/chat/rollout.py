"""The one reading of what the policy wrote."""

from collections.abc import Collection
from typing import NamedTuple

from rl_rewards.chat.call_syntax import ToolCall
from rl_rewards.chat.calls import LLAMA, MARKERS, Calls, parsed_calls, split_calls
from rl_rewards.chat.harmony import as_tags
from rl_rewards.chat.markers import Markers
from rl_rewards.chat.messages import (
    REASONING_KEYS,
    Message,
    Text,
    as_messages,
    content,
    reasoning,
    without_repeat,
)
from rl_rewards.chat.results import HINTS, FlatTurn, split_results
from rl_rewards.chat.thinking import (
    TAGS,
    THINK,
    Thinking,
    closes_unopened,
    formats_in,
    left_open,
    outside_thinking,
    prefill_ending,
)

_POLICYS_KEYS = ("content", *REASONING_KEYS, "tool_calls", "function_call")
_MARKERS = Markers((*TAGS, *MARKERS, *HINTS))
_Unread = tuple[FlatTurn, str, Calls]  # a turn, and its parsed calls as text and as calls


class Turn(NamedTuple):
    text: str  # as written, with what a parser took out put back
    tagged: str  # with the tag that the template opened in front, and harmony's channels as tags
    thinks: bool  # whether that has any thinking tag
    reply: str  # without thinking
    final_text: str  # without calls either
    calls: Calls


class Rollout:
    """A completion, read into turns on first use.

    The argument `prefill` is what the template opened the reply with, or None; what the prompt shows
    outranks it. The attribute `prefill` is the whole opening, and `unshown` the part that the prompt lacks.
    """

    def __init__(self, prompt: Text, completion: Text, prefill: str | None) -> None:
        self._prompt, self._completion = prompt, without_repeat(prompt, completion)
        self.unshown, self.prefill = _prefill(prompt, prefill)
        self._opened = left_open(self.prefill) if self.prefill else None
        self._turns: list[Turn] | None = None
        self._split: list[_Unread] | None = None

    @property
    def written(self) -> str:
        """As `text`, but with the results that came in a flat string: the policy may have made them up."""
        return "\n".join([_joined(text, call_text) for text, call_text, _ in self._written()])

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [_joined(turn.text, call_text) for turn, call_text, _ in self._flat]))

    @property
    def turns(self) -> list[Turn]:
        """At least one."""
        if self._turns is None:
            self._turns = [_read(None if n else self._opened, *turn) for n, turn in enumerate(self._flat)]
        return self._turns

    @property
    def final_text(self) -> str:
        if self._turns is None and not self._opened and (text := _plain_text(self._completion)) is not None:
            return text.strip()  # a short cut for the most common kind of reply
        return self.turns[-1].final_text

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.calls if call]

    @property
    def malformed_calls(self) -> int:
        return sum(turn.calls.count(None) for turn in self.turns)

    @property
    def flat_results(self) -> list[str]:
        """The tool results that came inside the policy's text."""
        return [result for turn, *_ in self._flat for result in (*turn.thought_results, *turn.results)]

    @property
    def trailing_results(self) -> list[str]:
        """Those of them that follow the last turn."""
        return self._flat[-1][0].results

    @property
    def closes_unopened_thinking(self) -> bool:
        """Whether the reply shows that its template opened thinking, although no prefill is known."""
        first_turn = self._first_turn_if_prefill_is_unknown()
        return first_turn is not None and closes_unopened(first_turn)

    @property
    def may_be_draft(self) -> bool:
        """Whether the reply has no thinking tag, and so would be all thinking had the template opened it."""
        first_turn = self._first_turn_if_prefill_is_unknown()
        return first_turn is not None and bool(first_turn.strip()) and not formats_in(first_turn)

    def _first_turn_if_prefill_is_unknown(self) -> str | None:
        written = self._written() if self.prefill is None else []
        return as_tags(written[0][0]) if written else None

    @property
    def _flat(self) -> list[_Unread]:
        if self._split is None:
            split: list[_Unread] = []
            for text, call_text, calls in self._written() or [("", "", [])]:
                split += [(turn, "", []) for turn in split_results(text, None if split else self._opened)]
                split[-1] = (split[-1][0], call_text, calls)
            self._split = split
        return self._split

    @property
    def messages(self) -> list[Message]:
        reply: list[Message] = []
        for message in as_messages(self._completion, "assistant"):
            text, opened = message.get("content"), None if reply else self._opened
            if message["role"] != "assistant" or not isinstance(text, str):
                reply.append(dict(message))
                continue
            for number, turn in enumerate(split_results(text, opened)):
                reply.append({**({"role": "assistant"} if number else message), "content": turn.text})
                reply += ({"role": "tool", "content": result} for result in turn.results)
        if reply and reasoning(reply[0]) is None:
            reply = continued([{"role": "assistant", "content": self.unshown}] if self.unshown else [], reply)
        return continued([dict(message) for message in as_messages(self._prompt, "user")], reply)

    def for_template(self, shown: Collection[tuple[str, bool]] = ()) -> list[Message]:
        """The completion as messages for a chat template, each with a string as its content.

        Thinking and calls that the template would drop are moved into that string. `shown` has the keys that
        the template writes itself, each paired with whether that holds for a turn with calls.
        """
        reply: list[Message] = []
        for message in as_messages(self._completion or "", "assistant"):
            # A data set pads each message with None for the keys that other messages have.
            given = {key: value for key, value in message.items() if value is not None}
            text = content(message)
            if message["role"] == "assistant":
                opened, prefill = (None, "") if reply else (self._opened, self.unshown)
                has_calls = bool(given.get("tool_calls"))
                moved = {key for key in _POLICYS_KEYS if (key, has_calls) not in shown}
                moved.update(REASONING_KEYS if opened else ())
                taken = {key: given.pop(key) for key in moved & given.keys()}
                text = _joined(prefill + _with_thinking(taken, opened), parsed_calls(taken)[0])
            reply.append({**given, "content": text})
        return reply

    def _written(self) -> list[tuple[str, str, Calls]]:
        """The text of each of the policy's messages, then its parsed calls."""
        if (text := _lone_text(self._completion)) is not None:
            return [(text, "", [])]
        own = enumerate(m for m in as_messages(self._completion, "assistant") if m["role"] == "assistant")
        return [(_with_thinking(m, None if n else self._opened), *parsed_calls(m)) for n, m in own]


def continued(earlier: list[Message], reply: list[Message]) -> list[Message]:
    """Two lists as one conversation. An assistant's turn at the end of the first is a prefill."""
    text = reply[0].get("content") or "" if reply else None
    if earlier and isinstance(text, str) and earlier[-1]["role"] == reply[0]["role"] == "assistant":
        return [*earlier[:-1], {**reply[0], "content": content(earlier[-1]) + text}, *reply[1:]]
    return [*earlier, *reply]


def _prefill(prompt: Text, given: str | None) -> tuple[str, str | None]:
    """The part of the reply's opening that the prompt lacks, and the whole of that opening."""
    if isinstance(prompt, str):
        shown = prefill_ending(prompt)
    else:
        shown = content(prompt[-1]) if prompt and prompt[-1]["role"] == "assistant" else None
        if shown is not None and not formats_in(shown):
            return "", (given or "") + shown or given
    return (given or "", given) if shown is None else ("", shown)


def _lone_text(completion: Text) -> str | None:
    """Its text, if it is a string or one message that holds nothing else."""
    if isinstance(completion, str):
        return completion
    is_lone = len(completion) == 1 and len(completion[0]) == 2 and completion[0]["role"] == "assistant"
    return text if is_lone and isinstance(text := completion[0].get("content"), str) else None


def _plain_text(completion: Text) -> str | None:
    """Its text, if it is one turn with no thinking, calls or results."""
    text = _lone_text(completion)
    if text is None or any(_MARKERS.found_in(text)) or LLAMA.match(text) or as_tags(text) is not text:
        return None
    return text


def _with_thinking(message: Message, opened: Thinking | None) -> str:
    thought = reasoning(message)
    if opened and thought is not None:
        return thought + opened.close + content(message)
    return THINK.open + thought + THINK.close + content(message) if thought else content(message)


def _read(opened: Thinking | None, turn: FlatTurn, call_text: str, parsed: Calls) -> Turn:
    tagged = as_tags(opened.open + turn.text if opened else turn.text)
    stretches = outside_thinking(tagged)
    calls: Calls = []
    for stretch in stretches:
        said, found = split_calls(stretch)
        calls += found
    text, reply = _joined(turn.text, call_text), _joined(stretch.strip(), call_text)
    return Turn(text, tagged, stretches != [tagged], reply, said.strip(), calls + parsed)


def _joined(text: str, calls: str) -> str:
    return f"{text}\n{calls}" if text and calls else text or calls
