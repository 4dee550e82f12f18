"""A conversation as a judge is shown it: each turn is in tags that no text inside a turn can forge."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from rl_rewards.chat.messages import Message, as_messages, blocks, content, images_in, without_repeat
from rl_rewards.chat.quoting import shorten
from rl_rewards.chat.rollout import Rollout
from rl_rewards.chat.turns import Turn, words_of
from rl_rewards.core.sample import Sample, read, tags_of
from rl_rewards.plain import json_line

MIN_SEGMENT_CHARS = 160  # This is enough for a call's name and its first arguments.
MAX_SEGMENTS = 1000  # Of more, the middle ones are left out. A turn with a call and its result has six.

_SYSTEM_ROLES = ("system", "developer")
# This matches the "<" of `<turn role="user">`, `</call>` or `< /TURN>`.
_TRANSCRIPT_TAG = re.compile(r"<(?=[\s/]{0,16}(?:turn|call|unverified_result)\b)", re.IGNORECASE)


class Segment(NamedTuple):
    """Untrusted text, which may be cut and escaped, between trusted markup, which may not."""

    text: str
    before: str = ""
    after: str = ""


# `Pairwise` shows one reply in many prompts, and each prompt may be shortened several times.
_transcripts: WeakKeyDictionary[Rollout, dict[bool, list[Segment]]] = WeakKeyDictionary()


def conversation(sample: Sample) -> list[Segment]:
    """Return the prompt's turns."""
    messages = as_messages(sample.prompt, "user")
    own_messages = [message for message in messages if message["role"] == "assistant"]
    rollout = Rollout("", own_messages, "", tags_of(sample), sample.info)
    return _segments_of(messages, rollout, with_thinking=False)


def transcript(sample: Sample, with_thinking: bool) -> list[Segment]:
    """Return the policy's turns, its calls and their results."""
    rollout = read(sample)
    known = _transcripts.setdefault(rollout, {})
    if with_thinking not in known:
        segments = _segments_of(_completion_messages(sample), rollout, with_thinking, marks_pictures=True)
        if len(segments) > MAX_SEGMENTS:
            head = MAX_SEGMENTS // 4
            gap = Segment("", before=f"\n[{len(segments) - MAX_SEGMENTS:,} parts are left out]\n")
            segments = [*segments[:head], gap, *segments[head - MAX_SEGMENTS :]]
        known[with_thinking] = segments
    return known[with_thinking]


def has_earlier_turns(sample: Sample) -> bool:
    """Tell whether the prompt has more than a system message and one question."""
    turns = [
        message for message in as_messages(sample.prompt, "user") if message["role"] not in _SYSTEM_ROLES
    ]
    return len(turns) > 1


def has_system_message(sample: Sample) -> bool:
    return any(message["role"] in _SYSTEM_ROLES for message in as_messages(sample.prompt, "user"))


def is_single_reply(sample: Sample) -> bool:
    """Tell whether the completion's last turn shows all that the policy said and did."""
    rollout = read(sample)
    if rollout.read_simple():
        return True
    if len(_completion_messages(sample)) > 1 or len(rollout.turns) > 1 or rollout.trailing_results:
        return False
    turn = rollout.turns[0]
    # A call or some words may stand before the thinking.
    return not (turn.thinking and turn.calls) and words_of(turn.pieces) == turn.final_text


def is_empty_reply(sample: Sample) -> bool:
    """Tell whether the policy said and did nothing outside its thinking."""
    rollout = read(sample)
    return not (rollout.reply or any(turn.reply or turn.calls for turn in rollout.turns))


def escape_transcript_tags(text: str) -> str:
    return _TRANSCRIPT_TAG.sub("&lt;", text)


def render(segments: Sequence[Segment], max_chars: int | None, escape: Callable[[str], str]) -> str:
    """Return the segments as one text, cut to about `max_chars`.

    The longest segments are cut first, so that a policy cannot bury a call under a long text.
    """
    if max_chars is None:
        return "".join([before + escape(text) + after for text, before, after in segments])

    def join(chars_each: int) -> str:
        return "".join(
            [before + escape(shorten(text, chars_each)) + after for text, before, after in segments]
        )

    if len(segments) == 1:
        return join(max_chars)
    markup_chars = sum(len(segment.before) + len(segment.after) for segment in segments)
    share = _fair_share([len(segment.text) for segment in segments], max_chars - markup_chars)
    if share >= MIN_SEGMENT_CHARS:
        return join(share)
    return shorten(join(MIN_SEGMENT_CHARS), max_chars)


def _fair_share(lengths: Sequence[int], room: int) -> int:
    """Return the most characters that each text may keep, if all together must fit the room."""
    texts_left = len(lengths)
    for length in sorted(lengths):
        if length * texts_left > room:
            return room // texts_left
        room -= length
        texts_left -= 1
    return max(lengths, default=0)


def _completion_messages(sample: Sample) -> Sequence[Message]:
    return as_messages(without_repeat(sample.prompt, sample.completion), "assistant")


def _segments_of(
    messages: Sequence[Message], rollout: Rollout, with_thinking: bool, marks_pictures: bool = False
) -> list[Segment]:
    """`rollout` is the reading of the assistant's messages among these."""
    turns_by_message = iter(rollout.turns_by_message)
    segments: list[Segment] = []
    for message in messages:
        role = re.sub(r"\W", "", str(message["role"]))[:40]
        if message["role"] == "assistant":
            body = [
                part for turn in next(turns_by_message, ()) for part in _turn_segments(turn, with_thinking)
            ]
        else:
            body = [Segment(content(part), after="\n") for part in (*blocks(message, "tool_result"), message)]
            if marks_pictures:
                body += [Segment("(a picture)", after="\n") for _ in images_in(message)]
        separator = "\n" if segments else ""
        segments.append(Segment("", before=f'{separator}<turn role="{role}">\n'))
        segments += [segment for segment in body if segment.text]
        segments.append(Segment("", before="</turn>"))
    return segments


def _turn_segments(turn: Turn, with_thinking: bool) -> list[Segment]:
    """A tool result inside the policy's own text may be made up, so it is marked and never becomes a turn."""
    segments = [Segment(turn.text if with_thinking else words_of(turn.pieces), after="\n")]
    for call in turn.calls:
        text = json_line(call._asdict()).decode().rstrip() if call else "(malformed)"
        segments.append(Segment(text, "<call>", "</call>\n"))
    for result in turn.results_after:
        segments.append(Segment(result, "<unverified_result>", "</unverified_result>\n"))
    return segments
