"""The short cut for most replies: those with no tool use and at most one `<think>` block, at the start.

Every reply comes here, so this file is written for speed. Its result agrees with that of turns.py.
"""

import re

from rl_rewards.chat import call_formats, channels, markers, results, thinking
from rl_rewards.chat.thinking import THINK, ThinkingFormat
from rl_rewards.chat.turns import ERNIE_OPEN

SimpleMessage = tuple[list[str], str]  # This is a turn's `thinking_tags` and its `reply`.

_OPEN, _CLOSE = THINK.open, THINK.close
_SIMPLE_TAGS: tuple[list[str], ...] = ([_OPEN, _CLOSE], [], [_OPEN], [_CLOSE])

# A message that has any markup has one of these. Those that start otherwise hold one that starts with "<".
CUES = (*thinking.TAGS, *call_formats.FORMATS, *markers.WRAPPERS, *results.CUES, *channels.CUES)


def _cues_starting_with(character: str) -> re.Pattern[str]:
    """`re` is many times faster with a fixed start. The lookahead quickly rejects the `<` of "x < 1"."""
    rests = [re.escape(cue[1:]) for cue in CUES if cue.startswith(character)]
    seconds = {re.escape(cue[1]) for cue in CUES if cue.startswith(character)}
    return re.compile(f"{re.escape(character)}(?=[{''.join(sorted(seconds))}])(?:{'|'.join(rests)})")


_ANGLE_CUE, _BRACKET_CUE, _TRIANGLE_CUE = map(_cues_starting_with, "<[◁")
_START_IN_WORDS = re.compile(r"analysis|final|commentary| ?to=|\s*Here(?: is|'s) my thought")
_FIRST_CHARACTERS = "{[f<"  # These start an untagged call or ERNIE's wrapper.

# `str.find` jumps to the next `<` far faster than `re` walks there, but each jump has a cost of its own.
# So a text gets one jump for this many characters, and `re` searches the rest.
_CHARS_PER_JUMP = 2000


def find_cues(text: str) -> list[str]:
    """Return the signs of markup in a text. Those that start with the same character are in order."""
    cues: list[str] = []
    if "<" in text:
        cues = _ANGLE_CUE.findall(text) if len(text) < _CHARS_PER_JUMP else _angle_cues_in_long_text(text)
    # Mathematics is full of `[`, so the text must also have some rarer characters of THINK or TOOL_.
    if "[" in text and ("K" in text or ("O" in text and "_" in text)):
        cues += _BRACKET_CUE.findall(text)
    if "◁" in text:
        cues += _TRIANGLE_CUE.findall(text)
    if "assistant" in text:
        cues += [cue for cue in channels.BARE_CUES if cue in text]
    if "}" in text and results.BARE_LLAMA_RESULT in text:
        cues.append(results.BARE_LLAMA_RESULT)
    return cues


def _angle_cues_in_long_text(text: str) -> list[str]:
    cues: list[str] = []
    position = -1
    for _ in range(len(text) // _CHARS_PER_JUMP):
        position = text.find("<", position + 1)
        if position < 0:
            return cues
        match = _ANGLE_CUE.match(text, position)
        if match:
            cues.append(match[0])
    return cues + _ANGLE_CUE.findall(text, position + 1)


def read_simple_message(text: str, cues: list[str], opened: ThinkingFormat | None) -> SimpleMessage | None:
    """Read a simple message from its `find_cues`, or return None if it is not one.

    `opened` is the thinking that the template opened before the message.
    """
    tags = [opened.open, *cues] if opened else cues
    if tags not in _SIMPLE_TAGS:
        return None
    if _OPEN in tags:
        if not opened and not text.lstrip().startswith(_OPEN):
            return None
    elif _START_IN_WORDS.match(text):
        return None

    if not tags:
        reply = text.strip()
    elif tags[-1] == _CLOSE:
        thought, _, reply = text.rpartition(_CLOSE)
        if "`" in thought or ("~" in thought and "~~~" in thought):
            return None  # The closing tag may be inside code.
        reply = reply.strip()
    else:
        return tags, ""  # The thinking never closed.

    may_start_markup = reply and reply[0] in _FIRST_CHARACTERS
    if may_start_markup and (reply.startswith(ERNIE_OPEN) or call_formats.UNTAGGED_START.match(reply)):
        return None
    return tags, reply
