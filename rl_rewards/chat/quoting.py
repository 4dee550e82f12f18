"""Making untrusted text fit to send to a server that will tokenise it."""

import re

MIN_CUT_CHARS = 256  # A text that is too long for a server is never cut below this many characters.
_CUT_MARK = "\n[...]\n"

# A server's tokenizer reads control tokens wherever they stand. Its vocabulary is unknown here, so the
# pattern goes by the shapes that chat models use. It matches the first character of <|im_end|>, </s>,
# <start_of_turn>, [INST] and the like.
_CONTROL_TOKEN = re.compile(
    r"""<(?= [|｜][^\s<>]{1,64}> | [^\s<>]{1,64}[|｜]>
           | /?(?: s | SYS | bos | eos | pad | unk | mask | sop | eop | tool_call | tool_response
                 | (?:start|end|begin|beginning)_of_\w{1,32} | (?:extra|SPECIAL)_\w{1,8} | seed:\w{1,32} )> )
      | \[(?= \|[^\s\[\]]{1,64}\|\]
           | /?(?: INST | SYSTEM_PROMPT | AVAILABLE_TOOLS | TOOL_[A-Z]{1,16} | UNUSED_TOKEN_\d{1,4}
                 | s?g?MASK | CLS | SEP | PAD )\] )""",
    re.VERBOSE,
)
_SURROGATE = re.compile("[\ud800-\udfff]")


def replace_surrogates(text: str, replacement: str = "\ufffd") -> str:
    """Replace lone surrogates, which no tokenizer and no UTF-8 file accepts."""
    return text if text.isascii() else _SURROGATE.sub(replacement, text)


def escape_control_tokens(text: str) -> str:
    """Put a space in whatever looks like a control token, because `< |im_end|>` is only text."""
    return _CONTROL_TOKEN.sub(r"\g<0> ", replace_surrogates(text))


def shorten(text: str, limit: int) -> str:
    """Keep `limit` characters: a quarter from the start, and the rest from the end, where the answer is."""
    if len(text) <= limit:
        return text
    head = limit // 4
    tail = limit - head
    return text[:head] + _CUT_MARK + text[-tail:]
