"""Tool calls as values, and the calls of a message that a trainer or an API has parsed."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from rl_rewards.chat.messages import Message, blocks
from rl_rewards.plain import json_line
from rl_rewards.runtime.parsing import parse_python

MAX_DEPTH = 64
_MAX_MESSAGE_DEPTH = MAX_DEPTH + 16  # This leaves room for the levels around a call's arguments.
MAX_OPERATORS = 10_000  # Python's parser can overflow the stack on a longer chain.
# A parser may raise these.
MALFORMED = (ValueError, TypeError, SyntaxError, ArithmeticError, RecursionError, MemoryError)
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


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
            return _check_depth(JSON.decode(self))
        text = self.strip()
        if text in CONSTANTS or text.startswith(("[", "{", "(")):  # Parsing prose can print warnings.
            with suppress(*MALFORMED):
                return _check_depth(literal_value(syntax_tree(text, "eval").body))
        return str(self)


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
            texts.append(_hermes_text(truncate_depth(entry)))
        else:
            calls.append(call)
            texts.append(_hermes_text(call._asdict()))
    return "\n".join(texts), calls


def from_object(call: Any) -> ToolCall:
    """Read `{name, arguments}` in any of its usual spellings, and raise if malformed."""
    call = _unwrap_function(call)
    if not isinstance(call, Mapping):
        raise_malformed()
    keys = ("arguments", "parameters", "input", "args")
    arguments: Any = next((call[key] for key in keys if call.get(key) is not None), {})
    if isinstance(arguments, str):
        arguments = JSON.decode(arguments.strip() or "{}")
    return checked_call(call.get("name", call.get("tool_name")), arguments)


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


def truncate_depth(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Replace what is nested too deep with "...".

    Logs and requests cut further down, so a call has the same text after passing through one.
    """
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth == 0:
        return "..."
    if isinstance(value, Mapping):
        return {key: truncate_depth(member, depth - 1) for key, member in value.items()}
    return [truncate_depth(member, depth - 1) for member in value]


def without_deep_calls(completion: Sequence[Message]) -> Sequence[Message]:
    """Cut a call that is nested too deep for pickle. It is malformed both before and after."""
    for message in completion:
        if len(message) > 2 or not isinstance(message.get("content"), str):
            try:
                _check_depth(message, _MAX_MESSAGE_DEPTH)
            except ValueError:
                return [truncate_depth(message, _MAX_MESSAGE_DEPTH) for message in completion]
    return completion


# Values.

_BACKSLASH = re.compile(r"""(\\[\n\\'"abfnrtvxuUN0-7])|\\""")  # The group holds a valid escape, such as \n.


def syntax_tree(text: str, mode: str) -> Any:
    if sum(map(text.count, "+-*/%@&|^<>.([{,;'\"\n")) > MAX_OPERATORS:
        raise_malformed()
    # Python would warn of an invalid escape such as "\d", so its backslash is doubled.
    source = _BACKSLASH.sub(lambda match: match[1] or r"\\", text)
    return parse_python(source, mode=mode)


def literal_value(node: ast.expr) -> Any:
    """Return a literal's value as JSON would hold it: tuples become lists, and sets are refused."""
    value = ast.literal_eval(_JsonConstants().visit(node))
    return JSON.decode(json.dumps(value))


class _JsonConstants(ast.NodeTransformer):
    """Reads `true`, `false` and `null` as constants, because OLMo's template writes values as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(CONSTANTS[node.id]) if node.id in CONSTANTS else node


def checked_call(name: Any, arguments: Any) -> ToolCall:
    if not (name and isinstance(name, str) and isinstance(arguments, Mapping)):
        raise_malformed()
    return ToolCall(name, {key: _check_depth(value) for key, value in arguments.items()})


def _check_depth(argument: Any, depth: int = MAX_DEPTH) -> Any:
    """Return the argument, or raise if it is nested too deep."""
    level = [argument]
    for _ in range(depth):
        containers = [value for value in level if isinstance(value, Mapping | list | tuple)]
        if not containers:
            return argument
        level = []
        for container in containers:
            level += container.values() if isinstance(container, Mapping) else container
    raise_malformed()


def raise_malformed(*_: object) -> NoReturn:
    raise ValueError("a malformed tool call")


JSON = json.JSONDecoder(parse_constant=raise_malformed, strict=False)  # It refuses NaN and Infinity.
