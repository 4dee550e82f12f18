"""A conversation as a judge is shown it: each turn in tags that nothing inside a turn can write."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rl_rewards.chat.call_syntax import ToolCall
from rl_rewards.chat.messages import Message, as_messages, blocks, content, without_repeat
from rl_rewards.chat.quoting import shorten
from rl_rewards.chat.rollout import Rollout, Turn
from rl_rewards.core.sample import Sample, read
from rl_rewards.plain import json_line

SHORTEST_PIECE = 160  # characters; enough for a call's name and its first arguments

_SYSTEM = ("system", "developer")
_OWN_TAG = re.compile(r"<(?=[\s/]{0,16}(?:turn|call|unverified_result)\b)", re.IGNORECASE)


class Piece(NamedTuple):
    """Untrusted text, between our own words."""

    text: str
    before: str = ""
    after: str = ""


Passage = Sequence[Piece]


def conversation(sample: Sample) -> Passage:
    """The prompt's turns."""
    return _turns(as_messages(sample.prompt, "user"), "", thinking=False)


def transcript(sample: Sample, thinking: bool) -> Passage:
    """The policy's turns, its calls and their results."""
    messages = as_messages(without_repeat(sample.prompt, sample.completion), "assistant")
    return _turns(messages, read(sample).prefill, thinking)


def has_earlier_turns(sample: Sample) -> bool:
    return sum(message["role"] not in _SYSTEM for message in as_messages(sample.prompt, "user")) > 1


def has_system(sample: Sample) -> bool:
    return any(message["role"] in _SYSTEM for message in as_messages(sample.prompt, "user"))


def is_one_reply(sample: Sample) -> bool:
    """Whether its last turn is all there is to see of it."""
    rollout = read(sample)
    messages = as_messages(without_repeat(sample.prompt, sample.completion), "assistant")
    if len(messages) > 1 or len(rollout.turns) > 1 or rollout.trailing_results:
        return False
    turn = rollout.turns[0]
    return not (turn.thinks and turn.calls)  # a call may stand before the thinking


def is_silent(sample: Sample) -> bool:
    """Whether the policy said and did nothing outside its thinking."""
    return not any(turn.reply or turn.calls for turn in read(sample).turns)


def escape_turns(text: str) -> str:
    return _OWN_TAG.sub("&lt;", text)


def size_of(passage: Passage) -> int:
    return sum(len(text) for piece in passage for text in piece)


def render(passage: Passage, limit: int | None, quote: Callable[[str], str]) -> str:
    """The longest pieces are cut first, so that a policy cannot bury a call under a long text."""
    if limit is None or len(passage) == 1:
        return "".join(p.before + quote(shorten(p.text, limit or len(p.text))) + p.after for p in passage)
    room = limit - sum(len(piece.before) + len(piece.after) for piece in passage)
    share = _fair_share([len(piece.text) for piece in passage], room)
    text = "".join(p.before + quote(shorten(p.text, max(share, SHORTEST_PIECE))) + p.after for p in passage)
    return text if share >= SHORTEST_PIECE else shorten(text, limit)


def _fair_share(lengths: Sequence[int], room: int) -> int:
    """The most that each may keep, if together they have this room."""
    for cut, length in zip(range(len(lengths), 0, -1), sorted(lengths), strict=True):
        if length * cut > room:
            return room // cut
        room -= length
    return max(lengths, default=0)


def _turns(messages: Sequence[Message], prefill: str | None, thinking: bool) -> Passage:
    pieces: list[Piece] = []
    for message in messages:
        role = re.sub(r"\W", "", str(message["role"]))[:40]
        if role == "assistant":
            inside, prefill = list(_assistant_pieces(message, prefill, thinking)), ""
        else:
            inside = [Piece(content(part), after="\n") for part in (*blocks(message, "tool_result"), message)]
        opening = "\n" * bool(pieces) + f'<turn role="{role}">\n'
        pieces += [Piece("", opening), *(piece for piece in inside if piece.text), Piece("", "</turn>")]
    return pieces


def _assistant_pieces(message: Message, prefill: str | None, thinking: bool) -> Iterator[Piece]:
    """A result inside the policy's own text may be made up, so it never becomes a turn."""
    rollout = Rollout("", [message], prefill)
    turns = iter(rollout.turns)
    for part in rollout.messages[1:]:
        if part["role"] == "assistant":
            yield from _turn_pieces(next(turns), thinking)
        else:
            yield Piece(content(part), "<unverified_result>", "</unverified_result>\n")
    for turn in turns:
        yield from _turn_pieces(turn, thinking)


def _turn_pieces(turn: Turn, thinking: bool) -> Iterator[Piece]:
    yield Piece(turn.text if thinking else turn.final_text, after="\n")
    yield from (Piece(_call_text(call), "<call>", "</call>\n") for call in turn.calls)


def _call_text(call: ToolCall | None) -> str:
    return json_line(call._asdict()).decode().rstrip() if call else "(malformed)"
