"""What stands between a tool call's markers. Each parser takes linear time, and raises if it is malformed."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from rl_rewards.runtime.parsing import parse_python

MAX_DEPTH = 64
MAX_OPERATORS = 10_000  # Python's parser can overflow the stack on a longer chain
MALFORMED = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

_GEMMA_QUOTE = '<|"|>'
MARKERS = ("[ARGS]", "[CALL_ID]", _GEMMA_QUOTE, "<｜tool▁sep｜>")


class ToolCall(NamedTuple):
    """One call that the policy made: the tool's name, and its arguments by name."""

    name: str
    arguments: dict[str, Any]


class Untyped(str):
    """An argument from a format with no types: "5" may be the number or the text."""

    __slots__ = ()

    def as_value(self) -> Any:
        """What it spells in JSON or in Python, or else the text."""
        with suppress(*MALFORMED):
            return _within_limits(_JSON.decode(self))
        text = self.strip()
        with suppress(*MALFORMED):
            if text in _CONSTANTS or text.startswith(("[", "{", "(")):  # parsing prose can print warnings
                return _within_limits(_literal(_parse(text, "eval").body))
        return str(self)


Parsed = tuple[list[ToolCall], str]  # the calls, and the text that follows them

_NAME = r"([\w.:/-]{1,200})"
_QWEN = re.compile(rf"<function={_NAME}>(.*)</function>", re.DOTALL)
_QWEN_ARGUMENT = re.compile(r"\s*<parameter=([^<>\n]{1,200})>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_NAME = re.compile(_NAME)
_GLM = re.compile(rf"{_NAME}(.*)", re.DOTALL)
_GLM_ARGUMENT = re.compile(r"\s*<arg_key>([^<>]{1,200})</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_MISTRAL = re.compile(rf"{_NAME}(?:\[CALL_ID\]\w{{1,64}})?\[ARGS\](.*)", re.DOTALL)
_DEEPSEEK = re.compile(rf"(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\n```json)(.*)", re.DOTALL)
_GEMMA = re.compile(rf"call:{_NAME}(.*)", re.DOTALL)
_GEMMA_WORD = re.compile(r"([^\s{}\[\],:]+)(:?)")
_BETWEEN_VALUES = re.compile(r"[\s;,]*(?=\{)")
_ESCAPE = re.compile(r"""(\\[\n\\'"abfnrtvxuUN0-7])|\\""")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


def from_object(call: Any) -> ToolCall:
    """From `{name, arguments}`, in Hermes's, Llama's, OpenAI's or Anthropic's spelling."""
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        call = call["function"]
    if not isinstance(call, Mapping):
        _malformed()
    keys = ("arguments", "parameters", "input")
    arguments: Any = next((call[key] for key in keys if call.get(key) is not None), {})
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments.strip() or "{}")
    return _call(call.get("name"), arguments)


def json_values(text: str) -> tuple[list[Any], str]:
    """The JSON value that starts a text, any objects that follow it, and the rest."""
    value, end = _JSON.raw_decode(text, len(text) - len(text.lstrip()))
    values = [value]
    while gap := _BETWEEN_VALUES.match(text, end):
        value, end = _JSON.raw_decode(text, gap.end())
        values.append(value)
    return values, text[end:]


def json_calls(text: str) -> Parsed:
    values, rest = json_values(text)
    return [from_object(call) for v in values for call in (v if isinstance(v, list) else [v])], rest


def json_or_xml(text: str) -> Parsed:
    """Hermes, Qwen3-Coder and GLM share one tag. XML has no types, so its values stay strings."""
    if text.startswith(("{", "[")):
        return json_calls(text)
    whole, argument = (_QWEN, _QWEN_ARGUMENT) if text.startswith("<") else (_GLM, _GLM_ARGUMENT)
    name, body = _fields(whole, text)
    arguments, end = {}, 0
    while match := argument.match(body, end):
        arguments[match[1]], end = Untyped(match[2]), match.end()
    return [_call(name, arguments)], body[end:]


def mistral(text: str) -> Parsed:
    if text.startswith("["):
        return json_calls(text)
    name, body = _fields(_MISTRAL, text)
    body = body.lstrip()
    arguments, end = _JSON.raw_decode(body)
    return [_call(name, arguments)], body[end:]


def deepseek(text: str) -> Parsed:
    name, body = _fields(_DEEPSEEK, text)
    return [_call(name, _JSON.decode(body.removesuffix("```")))], ""


def gemma(text: str) -> Parsed:
    """JSON with bare keys, and a special token for a quotation mark."""

    def as_json(word: re.Match[str]) -> str:
        if word[2]:
            return json.dumps(word[1]) + ":"
        return json.dumps(_CONSTANTS[word[1]]) if word[1] in _CONSTANTS else word[1]

    name, body = _fields(_GEMMA, text)
    pieces = enumerate(body.split(_GEMMA_QUOTE))
    spelt = "".join(json.dumps(piece) if i % 2 else _GEMMA_WORD.sub(as_json, piece) for i, piece in pieces)
    return [_call(name, _JSON.decode(spelt))], ""


def python(text: str) -> Parsed:
    """Calls with literal keyword arguments, one a line or in a list. Nothing is run."""
    calls: list[ToolCall] = []
    for statement in _parse(text.rstrip(), "exec").body:
        if not isinstance(statement, ast.Expr):
            _malformed()
        value = statement.value
        calls += map(_python_call, value.elts if isinstance(value, ast.List | ast.Tuple) else [value])
    return calls, ""


def _python_call(node: ast.expr) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        _malformed()
    (name,) = _fields(_PYTHON_NAME, ast.unparse(node.func))
    return _call(name, {keyword.arg: _literal(keyword.value) for keyword in node.keywords})


def _parse(text: str, mode: str) -> Any:
    if sum(map(text.count, "+-*/%@&|^<>.([{,;'\"\n")) > MAX_OPERATORS:
        _malformed()
    source = _ESCAPE.sub(lambda match: match[1] or r"\\", text)  # Python would warn of "\d"
    return parse_python(source, mode=mode)


def _literal(node: ast.expr) -> Any:
    """Tuples become lists, and sets are refused."""
    return _JSON.decode(json.dumps(ast.literal_eval(_Constants().visit(node))))


class _Constants(ast.NodeTransformer):
    """OLMo's template writes its values as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _fields(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    match = pattern.fullmatch(text.rstrip())
    return match.groups() if match else _malformed()


def _call(name: Any, arguments: Any) -> ToolCall:
    if not (name and isinstance(name, str) and isinstance(arguments, Mapping)):
        _malformed()
    return ToolCall(name, {key: _within_limits(value) for key, value in arguments.items()})


def _within_limits(argument: Any) -> Any:
    """The argument, unless it is nested too deep."""
    members = [argument]
    for _ in range(MAX_DEPTH):
        if not (level := [member for member in members if isinstance(member, Mapping | list | tuple)]):
            return argument
        members = [m for value in level for m in (value.values() if isinstance(value, Mapping) else value)]
    _malformed()


def _malformed(*_: object) -> NoReturn:
    raise ValueError("a malformed tool call")


_JSON = json.JSONDecoder(parse_constant=_malformed, strict=False)
