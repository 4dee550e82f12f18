"""Reading tool calls, from a turn's text or from a message that a trainer or an API has parsed.

To support a new format, write a parser and add an entry to `_FORMATS`.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from rl_rewards.chat.messages import Message, blocks
from rl_rewards.chat.thinking import find_tags
from rl_rewards.plain import json_line
from rl_rewards.runtime.parsing import parse_python

MAX_CALL_CHARS = 1_000_000
MAX_DEPTH = 64
MAX_OPERATORS = 10_000  # Python's parser can overflow the stack on a longer chain.
MALFORMED = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)  # A parser may raise these.


class ToolCall(NamedTuple):
    """One call that the policy made: the tool's name, and its arguments by name."""

    name: str
    arguments: dict[str, Any]


Calls = list[ToolCall | None]  # None stands for a malformed call.


class Untyped(str):
    """An argument from a format that has no types, where "5" may be the number or the text."""

    __slots__ = ()

    def as_value(self) -> Any:
        """Return the value that the argument spells in JSON or in Python, or else its text."""
        with suppress(*MALFORMED):
            return _check_depth(_JSON.decode(self))
        text = self.strip()
        if text in _CONSTANTS or text.startswith(("[", "{", "(")):  # Parsing prose can print warnings.
            with suppress(*MALFORMED):
                return _check_depth(_literal_value(_syntax_tree(text, "eval").body))
        return str(self)


# Calls in a turn's text.

# Llama's call has no tag. It is a turn that starts like {"name": "f", "parameters":
LLAMA_CALL_START = re.compile(
    r'\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]{1,200}",\s*"parameters":'
)


def split_calls(text: str) -> tuple[str, Calls]:
    """Return the text without its calls, and the calls. A call whose tag never closes is malformed."""
    if SPLIT_TAGS.isdisjoint(find_tags(text)):
        return _split_llama_calls(text)
    for tag in _IGNORED_TAGS:
        text = text.replace(tag, "")
    first_piece, *tags_and_pieces = _OPENING_TAG.split(text)
    words, calls = _split_llama_calls(first_piece)
    kept = [words]
    for opening_tag, piece in zip(tags_and_pieces[::2], tags_and_pieces[1::2], strict=True):
        closing_tag, parser = _FORMATS[opening_tag]
        if closing_tag is None:
            found, rest = _try_parser(parser, piece)
        else:
            body, closed, rest = piece.partition(closing_tag)
            found, surplus = _try_parser(parser, body)
            if not closed or surplus.strip():
                found = [None]
        calls += found
        kept.append(rest)
    if not calls:
        return words, []
    return "\n".join(piece for piece in kept if piece.strip()), calls


def _split_llama_calls(text: str) -> tuple[str, Calls]:
    if not LLAMA_CALL_START.match(text):
        return text, []
    with suppress(*MALFORMED):
        values, _ = _leading_json_values(text)
        if values[0].keys() - {"type", "name", "parameters"}:
            return text, []  # An object with other keys is an answer in JSON.
    calls, rest = _try_parser(_parse_json_calls, text)
    return rest, calls


def _try_parser(parser: "_Parser", body: str) -> tuple[Calls, str]:
    """Return the calls and the text after them. A body that cannot be parsed is one malformed call."""
    if len(body) > MAX_CALL_CHARS:
        return [None], ""
    try:
        calls, rest = parser(body.lstrip())
    except MALFORMED:
        return [None], ""
    if not calls:
        return [None], rest
    return list(calls), rest


# Calls that have been parsed already.


def parsed_calls(message: Message) -> tuple[str, Calls]:
    """Return the calls that a trainer or an API took out of a message, as Hermes text and as calls."""
    given = message.get("tool_calls")
    entries = list(given) if isinstance(given, list | tuple) else []
    if message.get("function_call"):
        entries.append(message["function_call"])
    entries += blocks(message, "tool_use")

    texts = []
    calls: Calls = []
    for entry in entries:
        try:
            call = from_object(entry)
        except MALFORMED:
            calls.append(None)
            texts.append(_hermes_text(_truncate_depth(entry)))
        else:
            calls.append(call)
            texts.append(_hermes_text(call._asdict()))
    return "\n".join(texts), calls


def call_as_text(name: str, arguments: str) -> str:
    """Return Hermes text for a call whose name and JSON came apart. A malformed call stays malformed."""
    if arguments.strip():
        with suppress(*MALFORMED):
            return _hermes_text(from_object({"name": name, "arguments": arguments})._asdict())
    return f"<tool_call>\nto={name} {arguments}\n</tool_call>"


def from_object(call: Any) -> ToolCall:
    """Read `{name, arguments}` as Hermes, Llama, OpenAI or Anthropic spells it, and raise if malformed."""
    call = _unwrap_function(call)
    if not isinstance(call, Mapping):
        _raise_malformed()
    keys = ("arguments", "parameters", "input")
    arguments: Any = next((call[key] for key in keys if call.get(key) is not None), {})
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments.strip() or "{}")
    return _checked_call(call.get("name"), arguments)


def _unwrap_function(call: Any) -> Any:
    """Return the call itself from OpenAI's `{"type": "function", "function": {...}}`."""
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        return call["function"]
    return call


def _hermes_text(call: Any) -> str:
    try:
        body = json_line(_unwrap_function(call)).decode().rstrip()
    except MALFORMED:
        body = "..."
    return f"<tool_call>\n{body}\n</tool_call>"


def _truncate_depth(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Replace what is nested too deep with "...".

    Logs and requests cut further down, so a call has the same text after passing through one.
    """
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth == 0:
        return "..."
    if isinstance(value, Mapping):
        return {key: _truncate_depth(member, depth - 1) for key, member in value.items()}
    return [_truncate_depth(member, depth - 1) for member in value]


# The parsers. Each reads what follows an opening tag, and returns the calls and the text after them.
# Each takes linear time, and raises one of `MALFORMED` if it cannot read the text.

_Parsed = tuple[list[ToolCall], str]
_Parser = Callable[[str], _Parsed]

_NAME = r"([\w.:/-]{1,200})"
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}

_GAP_BEFORE_OBJECT = re.compile(r"[\s;,]*(?=\{)")


def _parse_json_calls(text: str) -> _Parsed:
    """Read `{"name": "f", "arguments": {"a": 1}}`, several such objects, or a list of them."""
    values, rest = _leading_json_values(text)
    calls: list[ToolCall] = []
    for value in values:
        calls += map(from_object, value if isinstance(value, list) else [value])
    return calls, rest


def _leading_json_values(text: str) -> tuple[list[Any], str]:
    """Return the JSON value that starts the text with any objects that follow it, and the rest."""
    value, end = _JSON.raw_decode(text, len(text) - len(text.lstrip()))
    values = [value]
    while gap := _GAP_BEFORE_OBJECT.match(text, end):
        value, end = _JSON.raw_decode(text, gap.end())
        values.append(value)
    return values, text[end:]


# Qwen3-Coder writes <function=f><parameter=a>1</parameter></function>.
_QWEN_CALL = re.compile(rf"<function={_NAME}>(.*)</function>", re.DOTALL)
_QWEN_ARGUMENT = re.compile(r"\s*<parameter=([^<>\n]{1,200})>\n?(.*?)\n?</parameter>", re.DOTALL)
# GLM writes f<arg_key>a</arg_key><arg_value>1</arg_value>.
_GLM_CALL = re.compile(rf"{_NAME}(.*)", re.DOTALL)
_GLM_ARGUMENT = re.compile(r"\s*<arg_key>([^<>]{1,200})</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)


def _parse_json_or_xml(text: str) -> _Parsed:
    """Read Hermes, Qwen3-Coder or GLM, which share one tag. XML has no types, so its values stay strings."""
    if text.startswith(("{", "[")):
        return _parse_json_calls(text)
    if text.startswith("<"):
        call_pattern, argument_pattern = _QWEN_CALL, _QWEN_ARGUMENT
    else:
        call_pattern, argument_pattern = _GLM_CALL, _GLM_ARGUMENT
    name, body = _match_groups(call_pattern, text)
    arguments, end = {}, 0
    while argument := argument_pattern.match(body, end):
        arguments[argument[1]] = Untyped(argument[2])
        end = argument.end()
    return [_checked_call(name, arguments)], body[end:]


_MISTRAL_CALL = re.compile(rf"{_NAME}(?:\[CALL_ID\]\w{{1,64}})?\[ARGS\](.*)", re.DOTALL)


def _parse_mistral(text: str) -> _Parsed:
    """Read `f[ARGS]{"a": 1}`, which may have `[CALL_ID]id` after the name, or a JSON list of calls."""
    if text.startswith("["):
        return _parse_json_calls(text)
    name, body = _match_groups(_MISTRAL_CALL, text)
    body = body.lstrip()
    arguments, end = _JSON.raw_decode(body)
    return [_checked_call(name, arguments)], body[end:]


_DEEPSEEK_CALL = re.compile(rf"(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\n```json)(.*)", re.DOTALL)


def _parse_deepseek(text: str) -> _Parsed:
    """Read `f<｜tool▁sep｜>{"a": 1}`, or `function<｜tool▁sep｜>f` and a fenced block of JSON."""
    name, body = _match_groups(_DEEPSEEK_CALL, text)
    return [_checked_call(name, _JSON.decode(body.removesuffix("```")))], ""


_GEMMA_CALL = re.compile(rf"call:{_NAME}(.*)", re.DOTALL)
_GEMMA_QUOTE = '<|"|>'
_GEMMA_WORD = re.compile(r"([^\s{}\[\],:]+)(:?)")  # This matches a key with its colon, or a bare value.


def _parse_gemma(text: str) -> _Parsed:
    """Read `call:f{a:1,b:<|"|>text<|"|>}`, which is JSON with bare keys and a token for quotation marks."""

    def word_as_json(match: re.Match[str]) -> str:
        word, colon = match.groups()
        if colon:
            return json.dumps(word) + ":"
        return json.dumps(_CONSTANTS[word]) if word in _CONSTANTS else word

    name, body = _match_groups(_GEMMA_CALL, text)
    pieces = []
    for number, piece in enumerate(body.split(_GEMMA_QUOTE)):
        is_quoted = number % 2 == 1
        pieces.append(json.dumps(piece) if is_quoted else _GEMMA_WORD.sub(word_as_json, piece))
    return [_checked_call(name, _JSON.decode("".join(pieces)))], ""


_PYTHON_NAME = re.compile(_NAME)
_BACKSLASH = re.compile(r"""(\\[\n\\'"abfnrtvxuUN0-7])|\\""")  # The group holds a valid escape, such as \n.


def parse_python_calls(text: str) -> _Parsed:
    """Read Python calls with literal keyword arguments, one a line or in a list. Nothing is run."""
    calls: list[ToolCall] = []
    for statement in _syntax_tree(text.rstrip(), "exec").body:
        if not isinstance(statement, ast.Expr):
            _raise_malformed()
        value = statement.value
        nodes = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
        for node in nodes:
            if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
                _raise_malformed()
            (name,) = _match_groups(_PYTHON_NAME, ast.unparse(node.func))
            arguments = {keyword.arg: _literal_value(keyword.value) for keyword in node.keywords}
            calls.append(_checked_call(name, arguments))
    return calls, ""


def _syntax_tree(text: str, mode: str) -> Any:
    if sum(map(text.count, "+-*/%@&|^<>.([{,;'\"\n")) > MAX_OPERATORS:
        _raise_malformed()
    # Python would warn of an invalid escape such as "\d", so its backslash is doubled.
    source = _BACKSLASH.sub(lambda match: match[1] or r"\\", text)
    return parse_python(source, mode=mode)


def _literal_value(node: ast.expr) -> Any:
    """Return a literal's value as JSON would hold it: tuples become lists, and sets are refused."""
    value = ast.literal_eval(_JsonConstants().visit(node))
    return _JSON.decode(json.dumps(value))


class _JsonConstants(ast.NodeTransformer):
    """Reads `true`, `false` and `null` as constants, because OLMo's template writes values as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _match_groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    match = pattern.fullmatch(text.rstrip())
    if not match:
        _raise_malformed()
    return match.groups()


def _checked_call(name: Any, arguments: Any) -> ToolCall:
    if not (name and isinstance(name, str) and isinstance(arguments, Mapping)):
        _raise_malformed()
    return ToolCall(name, {key: _check_depth(value) for key, value in arguments.items()})


def _check_depth(argument: Any) -> Any:
    """Return the argument, or raise if it is nested too deep."""
    level = [argument]
    for _ in range(MAX_DEPTH):
        containers = [value for value in level if isinstance(value, Mapping | list | tuple)]
        if not containers:
            return argument
        level = []
        for container in containers:
            level += container.values() if isinstance(container, Mapping) else container
    _raise_malformed()


def _raise_malformed(*_: object) -> NoReturn:
    raise ValueError("a malformed tool call")


_JSON = json.JSONDecoder(parse_constant=_raise_malformed, strict=False)  # It refuses NaN and Infinity.


# The formats.


class _CallFormat(NamedTuple):
    closing_tag: str | None  # This is None if a call ends with its JSON.
    parser: _Parser


_FORMATS = {
    "<tool_call>": _CallFormat("</tool_call>", _parse_json_or_xml),
    "[TOOL_CALLS]": _CallFormat(None, _parse_mistral),
    "<function_calls>": _CallFormat("</function_calls>", parse_python_calls),
    "<|tool_call_start|>": _CallFormat("<|tool_call_end|>", parse_python_calls),
    "<|tool_call>": _CallFormat("<tool_call|>", _parse_gemma),
    "<｜tool▁call▁begin｜>": _CallFormat("<｜tool▁call▁end｜>", _parse_deepseek),
}
OPENING_TAGS = tuple(_FORMATS)
_OPENING_TAG = re.compile(f"({'|'.join(map(re.escape, OPENING_TAGS))})")
_CLOSING_TAGS = tuple(form.closing_tag for form in _FORMATS.values() if form.closing_tag)
_IGNORED_TAGS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<|python_tag|>")  # These surround calls.
_INNER_TAGS = ("[ARGS]", "[CALL_ID]", _GEMMA_QUOTE, "<｜tool▁sep｜>")

SPLIT_TAGS = frozenset((*OPENING_TAGS, *_IGNORED_TAGS))  # `split_calls` takes these tags out of a text.
ALL_TAGS = (*OPENING_TAGS, *_CLOSING_TAGS, *_IGNORED_TAGS, *_INNER_TAGS)
