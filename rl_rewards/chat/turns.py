"""From the text of one assistant message to its turns.

A message may hold a whole tool loop, as it does when verl or OpenRLHF delivers a rollout as one string.
The reader goes through the message's markers once, from left to right. A marker inside code, inside a call,
inside a result or inside thinking of another format is only content.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rl_rewards.chat import results
from rl_rewards.chat.call_formats import UNTAGGED_FORMATS, UNTAGGED_START, CallFormat, is_answer_in_json
from rl_rewards.chat.calls import ToolCall
from rl_rewards.chat.channels import Header, bare_header_at
from rl_rewards.chat.clues import Clues
from rl_rewards.chat.code_blocks import CodeBlocks
from rl_rewards.chat.markers import Marker, find_markers
from rl_rewards.chat.tags import Tags
from rl_rewards.chat.thinking import ThinkingFormat

ERNIE_OPEN, ERNIE_CLOSE = "<response>", "</response>"

# A call whose strings hold tags is parsed again up to each later end. To keep the time linear, these tries
# may together read the message this many times, or this many characters.
_MAX_REREADS, _MIN_REREAD_CHARS = 4, 100_000


class Piece(NamedTuple):
    """A stretch of a turn, as the policy wrote it."""

    kind: Literal["words", "thinking", "call"]
    text: str
    calls: Sequence[ToolCall | None] = ()  # None stands for a malformed call.


@dataclass(slots=True)
class Turn:
    """One turn of the policy, taken apart."""

    text: str = ""  # This is the turn as written, with whatever a parser took out put back.
    pieces: list[Piece] = field(default_factory=list)
    reply: str = ""  # This is what follows the thinking, or else what precedes it.
    final_text: str = ""  # This is the reply without its calls.
    thinking: ThinkingFormat | None = None  # This is the format of its first thinking.
    # These are the tags that open and close its thinking, with the template's, and any that repeat one.
    thinking_tags: list[str] = field(default_factory=list)
    is_still_thinking: bool = False
    results_in_thinking: list[str] = field(default_factory=list)  # These have been cut out of `text`.
    results_after: list[str] = field(default_factory=list)

    @property
    def calls(self) -> list[ToolCall | None]:
        return [call for piece in self.pieces for call in piece.calls]

    @property
    def reply_pieces(self) -> list[Piece]:
        """What follows the last thinking. If nothing does, the model answered first and thought after."""
        bounds = [-1, *(index for index, piece in enumerate(self.pieces) if piece.kind == "thinking")]
        after = self.pieces[bounds[-1] + 1 :]
        if len(bounds) == 1 or any(piece.text.strip() for piece in after):
            return after
        return self.pieces[bounds[-2] + 1 : bounds[-1]]

    @property
    def thinks_first(self) -> bool:
        first = next((piece for piece in self.pieces if piece.kind != "words" or piece.text.strip()), None)
        return first is not None and first.kind == "thinking"

    def add_parsed_calls(self, text: str, calls: Sequence[ToolCall | None]) -> None:
        """Add the calls that a trainer or an API took out of the message."""
        if calls:
            self.pieces.append(Piece("call", text, calls))
            self.text, self.reply = with_calls(self.text, text), with_calls(self.reply, text)


def with_calls(text: str, call_text: str) -> str:
    """Return the text with the calls on a new line after it."""
    if text and call_text:
        return f"{text}\n{call_text}"
    return text or call_text


def words_of(pieces: Sequence[Piece]) -> str:
    """Return what the pieces say. A line break takes the place of each call and of any thinking."""
    runs: list[list[str]] = [[]]
    for piece in pieces:
        if piece.kind == "words":
            runs[-1].append(piece.text)
        else:
            runs.append([])
    return "\n".join(text for text in map("".join, runs) if text.strip()).strip()


class MessageReader:
    """Reads one message.

    Args:
        opened: The thinking that the template opened before the message.
        parsed_close: Where a parser found the end of the thinking, if it has been put back in the text.
    """

    def __init__(
        self, text: str, opened: ThinkingFormat | None, tags: Tags, clues: Clues, parsed_close: int = -1
    ) -> None:
        self._text, self._clues, self._parsed_close = text, clues, parsed_close
        self._markers = find_markers(text, tags, opened)
        self._code = CodeBlocks(text if self._markers else "")
        self._last_close = {m.meaning: m.start for m in self._markers if m.kind == "close"}
        self._has_results = any(marker.kind == "result" for marker in self._markers)
        self._is_bare_harmony = any(m.kind == "header" and m.meaning.is_bare for m in self._markers)
        self._reread_chars = max(_MAX_REREADS * len(text), _MIN_REREAD_CHARS)

        self._next_marker = 0
        self._position = 0  # The markers before this have been dealt with.
        self._piece_start = 0  # The text before this has been put in pieces.
        self._turns: list[Turn] = []
        self._start_turn(opened, is_certain=True)

    def _start_turn(self, opened: ThinkingFormat | None, is_certain: bool) -> None:
        self._turn = Turn()
        self._is_certain = is_certain  # The template began this turn, so it counts even if it stays empty.
        self._has_header = False
        self._texts: list[str] = []  # These are the turn's texts between the results in its thinking.
        self._text_start = self._piece_start = self._position
        self._thinking: ThinkingFormat | None = None
        if opened:
            self._open_thinking(opened)

    def read(self) -> list[Turn]:
        """Return at least one turn."""
        self._read_untagged_call()
        while self._next_marker < len(self._markers):
            marker = self._markers[self._next_marker]
            self._next_marker += 1
            if marker.kind == "header" and marker.start < self._position < marker.end:
                marker = marker._replace(start=self._position)  # Its first part came with a tool's result.
            if marker.start >= self._position and not self._skip_code_around(marker):
                self._position = marker.end
                self._read_marker(marker)
        self._end_turn(len(self._text))
        return self._turns

    def _skip_code_around(self, marker: Marker) -> bool:
        """If the marker is inside a closed code fence or a code span, move past that and return True."""
        block = self._code.around(self._position, marker.start)
        if block is None or block.start < self._parsed_close < block.end:
            return False
        # A fence that the thinking left open pairs up with one in the reply, and must not hide the end.
        may_be_thinking = self._thinking or not self._turn.thinking
        if block.is_doubtful and may_be_thinking and marker.kind in ("close", "header", "end"):
            return False
        self._position = block.end
        return True

    def _read_marker(self, marker: Marker) -> None:
        if marker.kind == "open":
            self._read_opening_tag(marker)
        elif marker.kind == "close":
            if self._thinking in (None, marker.meaning):
                self._close_thinking(marker.meaning, marker.end)
                self._read_untagged_call()
        elif marker.kind == "result":
            self._read_result(marker)
        elif marker.kind in ("header", "end"):
            # In a turn that thinks in tags, a header is only text.
            if self._turn.thinking is None or self._turn.thinking.has_channels:
                self._read_header(marker)
        elif self._thinking is None:
            if marker.kind == "wrapper":
                self._drop(marker)
            elif not marker.meaning.needs_tools or self._has_tools():
                self._read_call(marker.start, marker.end, marker.meaning)

    # Thinking.

    def _read_opening_tag(self, marker: Marker) -> None:
        form = marker.meaning
        if self._thinking:
            if form == self._thinking:
                self._turn.thinking_tags.append(form.open)
            return
        never_closes = self._last_close.get(form, -1) < marker.start
        if never_closes and self._thinking_closes_after(marker.start) and self._has_begun(marker.start):
            return  # This is a mention, in thinking of another format that the template opened.
        self._add_words(marker.start)
        self._open_thinking(form)

    def _open_thinking(self, form: ThinkingFormat) -> None:
        self._thinking = form
        self._turn.thinking = self._turn.thinking or form
        self._turn.thinking_tags.append(form.open)

    def _close_thinking(self, form: ThinkingFormat, end: int) -> None:
        pieces = self._turn.pieces
        earlier: list[str] = []
        if self._thinking is None:
            # The template must have opened it, so all since the last thinking was thinking too.
            while pieces and pieces[-1].kind != "thinking":
                earlier.append(pieces.pop().text)
        pieces.append(Piece("thinking", "".join([*reversed(earlier), self._text[self._piece_start : end]])))
        self._piece_start = end
        self._thinking = None
        self._turn.thinking = self._turn.thinking or form
        self._turn.thinking_tags.append(form.close)

    def _thinking_closes_after(self, position: int) -> bool:
        return max(self._last_close.values(), default=-1) > position

    def _read_header(self, marker: Marker) -> None:
        """Read a channel's header, or the end of the message under one."""
        header: Header | None = marker.meaning
        if self._thinking:
            self._close_thinking(self._thinking, marker.start)
        elif header and not (self._has_header or self._turn.thinking) and self._has_begun(marker.start):
            self._close_thinking(header.form, marker.start)  # The template opened what came before.
        if header is None:
            self._drop(marker)
            return
        self._has_header = True
        if header.call:
            self._read_call(marker.start, marker.end, header.call)
            return
        self._drop(marker)
        if header.is_thinking:
            self._open_thinking(header.form)
        else:
            self._turn.pieces.append(Piece("words", "\n"))

    # Calls.

    def _has_tools(self) -> bool:
        return self._has_results or self._clues.offers_tools

    def _read_untagged_call(self) -> None:
        """Read a call that has no tag, if one starts the reply here."""
        found = None if self._thinking else UNTAGGED_START.match(self._text, self._position)
        if not found or not self._has_tools():
            return
        form = UNTAGGED_FORMATS[str(found.lastgroup)]
        body = self._text[found.end() : self._next_boundary(found.end(), form)]
        if not (found["json"] and is_answer_in_json(body)):
            self._read_call(found.start(), found.end(), form)

    def _read_call(self, start: int, body_start: int, form: CallFormat) -> None:
        """Read a call up to the first end at which it parses. A malformed one stops at the next markup."""
        text, closing_tag = self._text, form.closing_tag or ""
        boundary = self._next_boundary(body_start, form)
        closed_at = text.find(closing_tag, body_start, boundary) if closing_tag else boundary
        end = closed_at + len(closing_tag) if closed_at >= 0 else boundary
        calls: Sequence[ToolCall | None] = [None]
        for body_end in self._possible_ends(body_start, closed_at, closing_tag):
            parsed = form.parse(text[body_start:body_end])
            if parsed:
                calls, rest = parsed
                end = body_end + len(closing_tag) if closing_tag else body_end - len(rest)
                break
        self._add_words(start)
        self._turn.pieces.append(Piece("call", text[start:end], calls))
        self._piece_start = self._position = end

    def _possible_ends(self, body_start: int, first_end: int, closing_tag: str) -> Iterator[int]:
        """Yield where a call's body could end. It goes on past the first end if a string in it holds tags."""
        if first_end >= 0:
            yield first_end
        text, end = self._text, max(first_end, body_start - 1)
        while end < len(text) and self._reread_chars > 0:
            end = text.find(closing_tag, end + 1) if closing_tag else len(text)
            self._reread_chars -= (len(text) if end < 0 else end) - body_start
            if end < 0:
                return
            yield end

    def _next_boundary(self, position: int, form: CallFormat) -> int:
        """Return the start of the next marker that cannot be a part of a call in this format."""
        for index in range(self._next_marker, len(self._markers)):
            marker = self._markers[index]
            is_inner = marker.kind == "wrapper" or (marker.kind == "call" and marker.meaning != form)
            if marker.start >= position and not is_inner:
                return marker.start
        return len(self._text)

    # Results and turns.

    def _read_result(self, marker: Marker) -> None:
        """A result ends the turn, unless it is inside thinking. One that never ends takes the rest."""
        text, limit = self._text, len(self._text)
        may_be_mention = self._thinking or self._thinking_closes_after(marker.start)
        if may_be_mention:
            later = (self._markers[index] for index in range(self._next_marker, len(self._markers)))
            limit = next((m.start for m in later if m.kind == "result" and m.start >= marker.end), limit)
        found = marker.meaning.search(text, marker.end, limit)
        if not found and may_be_mention:
            return
        result_end, self._position = found.span() if found else (limit, limit)
        result = text[marker.end : result_end].strip()
        turn_end = self._text_start + results.length_before_result(text[self._text_start : marker.start])

        if self._thinking:
            self._turn.results_in_thinking.append(result)
            self._texts.append(text[self._text_start : turn_end])
            self._text_start = self._position
            return
        self._is_certain = False  # Results that follow one another belong to the same turn.
        self._end_turn(turn_end)
        self._turns[-1].results_after.append(result)
        self._position, has_header = results.skip_after_result(text, self._position)
        self._start_turn(None, is_certain=has_header)
        bare_header = bare_header_at(text, self._position) if self._is_bare_harmony else None
        if bare_header:
            match, header = bare_header
            self._position = match.end()
            self._read_header(Marker(*match.span(), "header", header))
        else:
            self._read_untagged_call()

    def _end_turn(self, end: int) -> None:
        turn = self._turn
        turn.text = "\n".join([*self._texts, self._text[self._text_start : end]])
        if self._turns and not turn.text and not self._is_certain:
            return
        if self._thinking:
            turn.is_still_thinking = True
            turn.pieces.append(Piece("thinking", self._text[self._piece_start : end]))
        else:
            self._add_words(end)
        if turn.thinking and turn.pieces[-1].kind == "words":
            turn.pieces[-1] = Piece("words", self._without_ernies_wrapper(turn.pieces[-1].text))

        reply = turn.reply_pieces
        turn.reply = "".join([piece.text for piece in reply]).strip()
        turn.final_text = words_of(reply)
        self._turns.append(turn)

    def _without_ernies_wrapper(self, text: str) -> str:
        """ERNIE wraps the reply that follows its thinking. Tags that the prompt asks for are the answer's."""
        reply = text.strip()
        is_wrapped = reply.startswith(ERNIE_OPEN) and reply.endswith(ERNIE_CLOSE)
        if is_wrapped and ERNIE_OPEN not in self._clues.prompt_text:
            return reply[len(ERNIE_OPEN) : -len(ERNIE_CLOSE)]
        return text

    def _has_begun(self, position: int) -> bool:
        """Tell whether the turn has anything but white space before a position."""
        return bool(self._turn.pieces or self._text[self._piece_start : position].strip())

    def _add_words(self, end: int) -> None:
        if end > self._piece_start:
            self._turn.pieces.append(Piece("words", self._text[self._piece_start : end]))
            self._piece_start = end

    def _drop(self, marker: Marker) -> None:
        self._add_words(marker.start)
        self._piece_start = marker.end
