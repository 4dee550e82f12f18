"""The formats in which models write tool calls.

To support a new format, add an entry to `FORMATS`, with a parser if none of these fits.
A parser reads what follows an opening tag, and returns the calls and the text after them.
It takes linear time, and raises one of `MALFORMED` if it cannot read the text.
"""

import ast
import html
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rl_rewards.chat.calls import (
    CONSTANTS,
    JSON,
    MALFORMED,
    ToolCall,
    Untyped,
    checked_call,
    from_object,
    literal_value,
    raise_malformed,
    syntax_tree,
)
from rl_rewards.chat.tags import TagPair

MAX_CALL_CHARS = 1_000_000

Parsed = tuple[list[ToolCall], str]
Parser = Callable[[str], Parsed]


class CallFormat(NamedTuple):
    closing_tag: str | None  # This is None if a call ends with its JSON.
    parser: Parser
    needs_tools: bool = False  # It could be ordinary text, so it is a call only where tools are on offer.

    def parse(self, body: str) -> Parsed | None:
        """Return the calls and the text after them, or None if the body is malformed."""
        if len(body) > MAX_CALL_CHARS:
            return None
        try:
            calls, rest = self.parser(body.lstrip())
        except MALFORMED:
            return None
        return (calls, rest) if calls and not (self.closing_tag and rest.strip()) else None


_NAME = r"(?P<name>[\w.:/-]{1,200})"


def _match(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    return pattern.match(text) or raise_malformed()


# JSON.

_GAP_BEFORE_OBJECT = re.compile(r"[\s;,]*(?=\{)")


def parse_json_calls(text: str) -> Parsed:
    """Read `{"name": "f", "arguments": {"a": 1}}`, several such objects, or a list of them."""
    value, end = JSON.raw_decode(text)
    values = value if isinstance(value, list) else [value]
    while gap := _GAP_BEFORE_OBJECT.match(text, end):
        value, end = JSON.raw_decode(text, gap.end())
        values.append(value)
    return list(map(from_object, values)), text[end:]


def parse_arguments(name: str, text: str) -> Parsed:
    """Read `{"a": 1}`, for a format that gives the tool's name before it."""
    text = text.lstrip()
    arguments, end = JSON.raw_decode(text)
    return [checked_call(name, arguments)], text[end:]


def _parse_named_arguments(header: re.Pattern[str], text: str) -> Parsed:
    found = _match(header, text)
    return parse_arguments(found["name"], text[found.end() :])


_KIMI_HEADER = re.compile(rf"(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>")
_MISTRAL_HEADER = re.compile(rf"{_NAME}(?:\[CALL_ID\]\w{{1,64}})?(?:\[ARGS\]|(?=\{{))")
_DEEPSEEK_HEADER = re.compile(rf"(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\n```json)")


def _parse_mistral(text: str) -> Parsed:
    """Read `f[ARGS]{"a": 1}`, which may have `[CALL_ID]id` or lack `[ARGS]`, or a JSON list of calls."""
    return parse_json_calls(text) if text.startswith("[") else _parse_named_arguments(_MISTRAL_HEADER, text)


def _parse_deepseek(text: str) -> Parsed:
    """Read `f<｜tool▁sep｜>{"a": 1}`, or `function<｜tool▁sep｜>f` and a fenced block of JSON."""
    return _parse_named_arguments(_DEEPSEEK_HEADER, text.rstrip().removesuffix("```"))


_GEMMA_HEADER = re.compile(rf"call:{_NAME}")
_GEMMA_QUOTE = '<|"|>'
_GEMMA_WORD = re.compile(r"([^\s{}\[\],:]+)(:?)")  # This matches a key with its colon, or a bare value.


def _parse_gemma(text: str) -> Parsed:
    """Read `call:f{a:1,b:<|"|>text<|"|>}`, which is JSON with bare keys and a token for quotation marks."""

    def word_as_json(match: re.Match[str]) -> str:
        word, colon = match.groups()
        if colon:
            return json.dumps(word) + ":"
        return json.dumps(CONSTANTS[word]) if word in CONSTANTS else word

    header = _match(_GEMMA_HEADER, text)
    pieces = []
    for number, piece in enumerate(text[header.end() :].split(_GEMMA_QUOTE)):
        is_quoted = number % 2 == 1
        pieces.append(json.dumps(piece) if is_quoted else _GEMMA_WORD.sub(word_as_json, piece))
    return parse_arguments(header["name"], "".join(pieces))


# Python.


def parse_python_calls(text: str, parameters: Mapping[str, Sequence[str]] | None = None) -> Parsed:
    """Read Python calls with literal arguments, one a line or in a list. Nothing is run.

    An argument with no keyword is malformed, unless `parameters` has that tool's names in order.
    """
    calls: list[ToolCall] = []
    for statement in syntax_tree(text.rstrip(), "exec").body:
        if not isinstance(statement, ast.Expr):
            raise_malformed()
        value = statement.value
        for node in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
            if not isinstance(node, ast.Call) or not all(k.arg for k in node.keywords):
                raise_malformed()
            name = re.fullmatch(_NAME, ast.unparse(node.func)) or raise_malformed()
            by_position = dict(zip((parameters or {}).get(name[0], ()), node.args, strict=False))
            by_keyword = {str(keyword.arg): keyword.value for keyword in node.keywords}
            if len(by_position) < len(node.args) or by_position.keys() & by_keyword:
                raise_malformed()
            arguments = {key: literal_value(item) for key, item in (by_position | by_keyword).items()}
            calls.append(checked_call(name[0], arguments))
    return calls, ""


def _parse_python_list(text: str) -> Parsed:
    """Read `[f(a=1)]`, which no tag closes, up to the text's last bracket."""
    inside, bracket, rest = text.rpartition("]")
    return parse_python_calls(inside + bracket)[0], rest


def _parse_json_or_python(text: str) -> Parsed:
    return parse_json_calls(text) if text.startswith("{") else parse_python_calls(text)


# XML. Where an argument's element names no type, its value stays `Untyped`.


class _Xml(NamedTuple):
    """The elements of one format. An argument has the groups `key` and `value`, and perhaps `type`."""

    start: re.Pattern[str]
    argument: re.Pattern[str]
    end: re.Pattern[str]


def _xml(start: str, argument: str, end: str) -> _Xml:
    return _Xml(*(re.compile(rf"\s*{pattern}", re.DOTALL) for pattern in (start, argument, end)))


_KEY = r"""(?P<key>[^<>"'\n]{1,200})"""
_VALUE = r"(?P<value>.*?)"
_QUOTE = "[\"']?"
_IFM = r"(?:ifm\|)?"
_PREFIX = r"(?:｜DSML｜ ?|atem:)?"

_QWEN = _xml(rf"<function={_NAME}>", rf"<parameter={_KEY}>\n?{_VALUE}\n?</parameter>", "</function>")
_GLM = _xml(
    _NAME,
    rf"<{_IFM}arg_key>{_KEY}</{_IFM}arg_key>\s*(?:<ifm\|arg_type>(?P<type>\w+)</ifm\|arg_type>\s*)?"
    rf"<{_IFM}arg_value>{_VALUE}</{_IFM}arg_value>",
    r"\Z",
)
_INVOKE = _xml(  # MiniMax M2, DeepSeek V3.2 and Muse differ only in the prefix.
    rf"<{_PREFIX}invoke name={_QUOTE}{_NAME}{_QUOTE}>",
    rf'<{_PREFIX}parameter name={_QUOTE}{_KEY}{_QUOTE}(?: string="(?P<type>\w+)")?>'
    rf"{_VALUE}</{_PREFIX}parameter>",
    rf"</{_PREFIX}invoke>",
)
_KIMI_K3 = _xml(
    rf'<\|open\|>call tool="{_NAME}"(?: index="\d+")?<\|sep\|>',
    rf'<\|open\|>argument key="{_KEY}"(?: type="(?P<type>\w+)")?<\|sep\|>'
    rf"{_VALUE}<\|close\|>argument<\|sep\|>",
    r"<\|close\|>call<\|sep\|>",
)
_MINICPM = _xml(
    rf"{_QUOTE}{_NAME}{_QUOTE}>",
    rf"<param name={_QUOTE}{_KEY}{_QUOTE}>(?P<cdata><!\[CDATA\[)?{_VALUE}(?(cdata)\]\]>)</param>",
    r"\Z",
)


def _parse_xml(elements: _Xml, text: str) -> Parsed:
    calls, position = [], 0
    while start := elements.start.match(text, position):
        arguments, position = {}, start.end()
        while argument := elements.argument.match(text, position):
            arguments[html.unescape(argument["key"])] = _typed_value(argument)
            position = argument.end()
        position = (elements.end.match(text, position) or raise_malformed()).end()
        calls.append(checked_call(start["name"], arguments))
    return calls, text[position:]


def _typed_value(argument: re.Match[str]) -> Any:
    stated_type = argument.groupdict().get("type")
    if stated_type in ("string", "true"):  # DeepSeek writes string="true".
        return argument["value"]
    value = Untyped(argument["value"])
    return value.as_value() if stated_type else value


def _parse_json_or_xml(text: str) -> Parsed:
    """Read Hermes, Qwen3-Coder or GLM, which share one tag."""
    if text.startswith(("{", "[")):
        return parse_json_calls(text)
    return _parse_xml(_QWEN if text.startswith("<") else _GLM, text)


def _parse_python_or_xml(text: str) -> Parsed:
    return _parse_xml(_INVOKE, text) if text.startswith("<") else parse_python_calls(text)


_LLAMA_FUNCTION_HEADER = re.compile(rf"{_NAME}>(?=\s*\{{)")


def _parse_function(text: str) -> Parsed:
    """Read the inside of `<function=f>...</function>`: Llama's JSON, or Qwen3-Coder's parameters."""
    if _LLAMA_FUNCTION_HEADER.match(text):
        return _parse_named_arguments(_LLAMA_FUNCTION_HEADER, text)
    return _parse_xml(_QWEN, f"<function={text}</function>")


_MINIMAX_PREFIX = "]<]minimax[>["
_MINIMAX_ELEMENT = re.compile(
    rf"<(?:invoke name={_QUOTE}{_NAME}{_QUOTE}|(?P<closes>/)?{_KEY})>(?P<text>.*)", re.DOTALL
)


def _parse_minimax_m3(text: str) -> Parsed:
    """Read elements that are named after their arguments. They nest, and a list's members are `<item>`."""
    before, *pieces = text.split(_MINIMAX_PREFIX)
    # Each open element has its name, the text after its tag, and its children.
    stack: list[tuple[str, str, list[tuple[str, Any]]]] = [("", "", [])]
    for piece in pieces:
        tag = _match(_MINIMAX_ELEMENT, piece)
        if not tag["closes"]:
            stack.append((tag["name"] or tag["key"], tag["text"], []))
            continue
        if len(stack) == 1 or tag["text"].strip():
            raise_malformed()
        name, own_text, children = stack.pop()
        is_call = len(stack) == 1
        if tag["key"] != ("invoke" if is_call else name):
            raise_malformed()
        value: Any = dict(children)
        if not is_call and not children:
            value = Untyped(own_text)
        elif not is_call and value.keys() == {"item"}:
            value = [member for _, member in children]
        stack[-1][2].append((name, value))
    if before or len(stack) > 1:
        raise_malformed()
    return [checked_call(name, arguments) for name, arguments in stack[0][2]], ""


# The formats.

FORMATS = {
    "<tool_call>": CallFormat("</tool_call>", _parse_json_or_xml),
    "<seed:tool_call>": CallFormat("</seed:tool_call>", _parse_json_or_xml),
    "<ifm|tool_call>": CallFormat("</ifm|tool_call>", _parse_json_or_xml),
    "<TOOLCALL>": CallFormat("</TOOLCALL>", parse_json_calls),
    "<|START_ACTION|>": CallFormat("<|END_ACTION|>", parse_json_calls),
    "[TOOL_CALLS]": CallFormat(None, _parse_mistral),
    "<|tool_call>": CallFormat("<tool_call|>", _parse_gemma),
    "<|tool_call_begin|>": CallFormat("<|tool_call_end|>", partial(_parse_named_arguments, _KIMI_HEADER)),
    "<｜tool▁call▁begin｜>": CallFormat("<｜tool▁call▁end｜>", _parse_deepseek),
    "<function_calls>": CallFormat("</function_calls>", _parse_python_or_xml),
    "<|tool_call_start|>": CallFormat("<|tool_call_end|>", parse_python_calls),
    "<|python_start|>": CallFormat("<|python_end|>", parse_python_calls),
    "<|python_tag|>": CallFormat(None, _parse_json_or_python),
    "<function=": CallFormat("</function>", _parse_function),
    "<function name=": CallFormat("</function>", partial(_parse_xml, _MINICPM), needs_tools=True),
    "<|open|>tools<|sep|>": CallFormat("<|close|>tools<|sep|>", partial(_parse_xml, _KIMI_K3)),
    f"{_MINIMAX_PREFIX}<tool_call>": CallFormat(f"{_MINIMAX_PREFIX}</tool_call>", _parse_minimax_m3),
    **{
        f"<{name}>": CallFormat(f"</{name}>", partial(_parse_xml, _INVOKE))
        for name in (
            "minimax:tool_call",
            "atem:function_calls",
            "｜DSML｜function_calls",
            "｜DSML｜tool_calls",
            "｜DSML｜ calls",
        )
    },
}
# These stand inside a call, and are special tokens in some vocabularies.
INNER_TAGS = (
    "[ARGS]",
    "[CALL_ID]",
    _GEMMA_QUOTE,
    "<｜tool▁sep｜>",
    "<|tool_call_argument_begin|>",
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<param", "</param>"),
    *(f"<{slash}ifm|arg_{part}>" for slash in ("", "/") for part in ("key", "type", "value")),
)


# Calls with no tag, which start a reply: Llama 3's JSON, Llama 4's Python and Phi-4-mini's list.

UNTAGGED_START = re.compile(
    r"""\s*(?: (?=(?P<json> \[?\s*\{\s* (?:"type":\s*"function",\s*)? "name":\s*"[^"]{1,200}",
                           \s*"(?:parameters|arguments)": ))
             | (?=(?P<python> \[\s*[\w.]{1,200}\(\s*(?:\w{1,200}\s*=|\)) ))
             | (?P<phi> functools)(?=\[) )""",
    re.VERBOSE,
)
UNTAGGED_FORMATS = {  # The keys are the groups of that pattern.
    "json": CallFormat(None, parse_json_calls, needs_tools=True),
    "python": CallFormat(None, _parse_python_list, needs_tools=True),
    "phi": CallFormat(None, parse_json_calls, needs_tools=True),
}


def is_answer_in_json(text: str) -> bool:
    """Tell whether a text that starts like an untagged call has keys that no call has."""
    try:
        value, _ = JSON.raw_decode(text.lstrip())
    except MALFORMED:
        return False
    first = value[0] if isinstance(value, list) else value
    return bool(first.keys() - {"type", "id", "name", "parameters", "arguments"})


# The user's own tags.

_STARTS_LIKE_CALL = re.compile(
    r'[\[\s]{0,9}\{\s*"(?:name|type)"|<function=|<invoke |[\w.-]{1,200}\s*<arg_key>'
)


def own_format(tags: TagPair) -> CallFormat:
    """Return the format of the `call` tags. Plain text in them, such as a query, calls the tag's name."""
    name = "_".join(re.findall(r"[^\W_]+", tags.open)) or "call"

    def parse(text: str) -> Parsed:
        if text.startswith("<invoke "):
            return _parse_xml(_INVOKE, text)
        if _STARTS_LIKE_CALL.match(text):
            return _parse_json_or_xml(text)
        if tags.open in text:
            raise_malformed()  # The call never closed, and another began.
        return [ToolCall(name, {"text": text.rstrip()})], ""

    return CallFormat(tags.close, parse)
