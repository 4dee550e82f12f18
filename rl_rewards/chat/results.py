"""Tool results in a flat string, where a real one cannot be told from one that the policy made up."""

import re
from dataclasses import dataclass, field

import regex

from rl_rewards.chat.harmony import as_tags
from rl_rewards.chat.markers import Markers
from rl_rewards.chat.thinking import FORMATS, Thinking, left_open

_HARMONY_TOOL = r"(?:functions\.|browser\.|python)[\w.-]{0,200} to=assistant"
_AFTER_CALL = "(?:(?<=</tool_call>)|(?<=</function_calls>))"
_NEXT_CHANNEL = "assistant(?=analysis|commentary|final| to=)"

# What starts a result, and what ends it.
_RESULTS = {
    "<tool_response>": "</tool_response>",
    "<tool_result>": "</tool_result>",
    r"\[TOOL_RESULTS\]": r"\[/TOOL_RESULTS\]",
    r"<\|tool_response>": r"<tool_response\|>",
    "<｜tool▁output▁begin｜>": "<｜tool▁output▁end｜>",
    r"<\|im_start\|>(?:tool|environment)\n(?:<tool_response>)?": r"(?:</tool_response>\s?)?<\|im_end\|>",
    r"<\|start_header_id\|>(?:ipython|tool)<\|end_header_id\|>": r"<\|eot_id\|>",
    rf"<\|start\|>{_HARMONY_TOOL}<\|channel\|>\w{{1,20}}<\|message\|>": r"<\|end\|>",
    # The last three again, without their special tokens, as verl decodes them.
    rf"{_AFTER_CALL}\n{{0,2}}(?:tool|environment)\n(?!<tool_)": r"(?=\nassistant\n)",
    r"(?<=\})ipython\n\n": r"(?=assistant\n\n)",
    rf"{_HARMONY_TOOL}(?:commentary|analysis)": f"(?={_NEXT_CHANNEL})",
}
# A text with none of these has no result.
HINTS = (
    *("<tool_res", "[TOOL_RESULTS]", "<|tool_res", "<｜tool▁output", "<|im_start|>", "<|start_header_id|>"),
    *("</tool_call>", "</function_calls>", "}ipython", "=assistant"),
)
_HINT = Markers(HINTS)
_START = re.compile("|".join(f"({start})" for start in _RESULTS))
_ENDS = [re.compile(end) for end in _RESULTS.values()]

# The template's own text on either side of a result.
_END_OF_TURN = r"(?:(?:<\|(?:im_end|eot_id|eom_id|call)\|>|</s>|<｜end▁of▁sentence｜>)\s*)?"
_BEFORE = regex.compile(
    rf"(?r)\s*{_END_OF_TURN}"
    r"(?:(?:<\|im_start\|>|(?<=\A|[>\n]))(?:user|tool)\n|<\|observation\|>\n?|<｜tool▁outputs▁begin｜>)?"
)
_AFTER = re.compile(
    rf"\s*(?:<｜tool▁outputs▁end｜>)?{_END_OF_TURN}"
    r"(?P<header>(?:<\|im_start\|>)?assistant\n|<\|start_header_id\|>assistant<\|end_header_id\|>"
    rf"|<\|assistant\|>|<｜Assistant｜>|<\|start\|>assistant|{_NEXT_CHANNEL})?\s*"
)


@dataclass
class FlatTurn:
    text: str
    results: list[str] = field(default_factory=list)  # those that follow it
    thought_results: list[str] = field(default_factory=list)  # those cut out of its thinking


def split_results(text: str, opened: Thinking | None) -> list[FlatTurn]:
    """The turns of a text that starts in the thinking `opened`. A result with no end takes the rest."""
    starts = list(_START.finditer(text)) if any(_HINT.found_in(text)) else ()
    if not starts:
        return [FlatTurn(text)]
    last_thought = max(text.rfind(form.close) for form in FORMATS)
    turns: list[FlatTurn] = []
    turn, pieces = FlatTurn(""), []
    taken = scanned = 0
    has_header = False
    for start, limit in zip(starts, [*(s.start() for s in starts[1:]), len(text)], strict=True):
        if start.start() < taken:
            continue
        opened = left_open(as_tags((opened.open if opened else "") + text[scanned : start.start()]))
        scanned = start.start()
        # In thinking, a start with no end of its own is only a mention of the tag.
        may_be_thought = opened is not None or start.start() < last_thought
        end = _ENDS[(start.lastindex or 1) - 1].search(
            text, start.end(), limit if may_be_thought else len(text)
        )
        if may_be_thought and not end:
            continue
        result = text[start.end() : end.start() if end else None].strip()
        before = text[taken : start.start()]
        pieces.append(before[: _BEFORE.match(before).start()])  # type: ignore[union-attr]
        taken = scanned = end.end() if end else len(text)
        if opened:
            turn.thought_results.append(result)
            continue
        turn.text = "\n".join(pieces)
        if turn.text or not turns:
            turns.append(turn)
        turns[-1].results.append(result)
        turn, pieces = FlatTurn(""), []
        if after := _AFTER.match(text, taken):
            taken = scanned = after.end()
            has_header = bool(after["header"])
    turn.text = "\n".join([*pieces, text[taken:]])
    return [*turns, turn] if turn.text or has_header or not turns else turns
