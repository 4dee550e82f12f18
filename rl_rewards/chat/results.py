"""Tool results inside a message, where a real result cannot be told from one that the policy made up."""

import re
from collections.abc import Iterator

import regex

from rl_rewards.chat.tags import TagPair

_HARMONY_TOOL = r"(?:functions\.|browser\.|python)[\w.-]{0,200} to=assistant"
_NEXT_BARE_HEADER = "assistant(?=analysis|commentary|final| to=)"
BARE_LLAMA_RESULT = "}ipython\n\n"

# Each format has a cue, which a text must hold, and the patterns that start and end a result.
_FORMATS = (
    ("<tool_response>", "<tool_response>", "</tool_response>"),
    ("<tool_result>", "<tool_result>", "</tool_result>"),
    ("[TOOL_RESULTS]", r"\[TOOL_RESULTS\]", r"\[/TOOL_RESULTS\]"),
    ("<|tool_response>", r"<\|tool_response>", r"<tool_response\|>"),
    ("<｜tool▁output▁begin｜>", "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
    # These give a result a message of its own.
    (
        "<|im_start|>",
        r"<\|im_start\|>(?:tool|environment)\n(?:<tool_response>|<\|tool_response_start\|>)?",
        r"(?:</tool_response>\s?|<\|tool_response_end\|>)?<\|im_end\|>",
    ),
    ("<|start_header_id|>", r"<\|start_header_id\|>(?:ipython|tool)<\|end_header_id\|>", r"<\|eot_id\|>"),
    ("<|turn>", r"<\|turn>tool\n", r"<turn\|>"),
    ("<|tool|>", r"<\|tool\|>", r"<\|end\|>"),
    ("<|start|>", rf"<\|start\|>{_HARMONY_TOOL}<\|channel\|>\w{{1,20}}<\|message\|>", r"<\|end\|>"),
    ("<|start|>", r"<\|start\|>tool [\w.-]{1,200}<\|message\|>", r"<\|eot\|>"),
    ("<|message_tool|>", r"<\|message_tool\|>[\w.-]{0,200}<\|content_text\|>", r"<\|end_message\|>"),
    # These are ChatML, Llama and harmony without their special tokens, as verl decodes them.
    ("</tool_call>", r"(?<=</tool_call>)\n{0,2}tool\n(?!<tool_)", r"(?=\nassistant\n)"),
    ("</function_calls>", r"(?<=</function_calls>)\n{0,2}environment\n", r"(?=\nassistant\n)"),
    (BARE_LLAMA_RESULT, r"(?<=\})ipython\n\n", r"(?=assistant\n\n)"),
    ("to=assistant", rf"{_HARMONY_TOOL}(?:commentary|analysis)", f"(?={_NEXT_BARE_HEADER})"),
)
_PATTERNS = [(cue, re.compile(start), re.compile(end)) for cue, start, end in _FORMATS]
CUES = tuple(dict.fromkeys(cue for cue, _, _ in _FORMATS))


def find_results(text: str, own: TagPair | None) -> Iterator[tuple[re.Match[str], re.Pattern[str]]]:
    """Yield each start of a result, with the pattern that ends it. `own` are the user's tags."""
    patterns = _PATTERNS
    if own:
        patterns = [(own.open, re.compile(re.escape(own.open)), re.compile(re.escape(own.close))), *patterns]
    for cue, start, end in patterns:
        if cue in text:
            for match in start.finditer(text):
                yield match, end


# The template writes its own text around a result, such as "<|im_end|>\n<|im_start|>user\n" before it and
# "<|im_end|>\n<|im_start|>assistant\n" after it. With `(?r)`, the first pattern matches backwards.
_END_OF_TURN = (
    r"(?:(?:<\|(?:im_end|eot_id|eom_id|eot|end|call|content_model_end_sampling)\|>"
    r"|</s>|<turn\|>|</assistant>|<｜end▁of▁sentence｜>)\s*)?"
)
_BEFORE_RESULT: regex.Pattern = regex.compile(
    rf"(?r)\s*{_END_OF_TURN}(?:(?:<\|im_start\|>|(?<=\A|[>\n]))(?:user|tool)\n"
    r"|<\|observation\|>\n?|<｜tool▁outputs▁begin｜>|<｜User｜>)?"
)
_AFTER_RESULT = re.compile(
    rf"\s*(?:<｜tool▁outputs▁end｜>)?{_END_OF_TURN}"
    r"(?P<header>(?:<\|im_start\|>)?assistant\n|<\|start_header_id\|>assistant<\|end_header_id\|>"
    r"|<\|assistant\|>|<assistant>|<｜Assistant｜>|<\|start\|>assistant|<\|turn>model\n|<\|message_model\|>"
    rf"|{_NEXT_BARE_HEADER})?\s*"
)


def length_before_result(text: str) -> int:
    """Return the length of the text before a result, without what the template wrote at its end."""
    return _BEFORE_RESULT.match(text).start()  # type: ignore[union-attr]


def skip_after_result(text: str, position: int) -> tuple[int, bool]:
    """Return where the policy's text goes on after a result, and whether the template starts a turn there."""
    found = _AFTER_RESULT.match(text, position)
    assert found  # Every part of the pattern is optional.
    return found.end(), bool(found["header"])
