"""Finding code in text: the program in a reply, and the starter code and helpers in a prompt.

A reply is searched only with regular expressions. It is never parsed as Python outside the sandbox.
"""

import ast
import re
import textwrap
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.rewards.code.formats import BadTests, compile_statements, parse_statements

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# Matches a line such as "```python", "  ~~~" or "Here it is: ```c++ main.cpp".
_OPENING_FENCE = re.compile(r"(?P<before>[^`~]*)(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)[^`]*")
_MAX_FENCE_LINE_LENGTH = 300
_ANSWER_TAG = re.compile(r"^<(?:answer|code|solution)>|</(?:answer|code|solution)>$", re.MULTILINE)
# Matches "input()", "sys.stdin.read()" and "open(0)", but not prose such as "input: 3" or "the input is".
_READS_INPUT = re.compile(r"\b(?:input|stdin|fileinput|open ?\( ?0|os\.read)\b(?![ \t]*[:\w])")
_PRINTS = re.compile(r"\b(?:print ?\(|stdout\b)")
_RETURNS = re.compile(r"(?:^|[ \t:])(?:return|yield)\b", re.MULTILINE)
# Matches "def f", "class F", "f = lambda" and "f = other.name". It does not match "f = g(1)", because usage
# examples contain such lines.
_DEFINED_NAME = re.compile(
    r"^[ \t]*(?:(?:async )?def|class)[ \t]+(\w+)|^(\w+)[ \t]*=[ \t]*(?:lambda\b|[\w.]+$)", re.MULTILINE
)
# Matches a line that starts with an import, a definition, a decorator or an assignment.
_START_OF_CODE = re.compile(r"^(?:from \S+ import |import \w|def \w|class \w|@\w|\w+ = )", re.MULTILINE)
_LANGUAGE_ALIASES = {
    "python": ("py", "python3", "py3", "python2", "pypy", "pypy3"),
    "cpp": ("c++", "cc", "cxx"),
    "csharp": ("cs", "c#"),
    "nodejs": ("js", "javascript"),
    "typescript": ("ts",),
    "go": ("golang",),
    "rust": ("rs",),
    "bash": ("sh", "shell"),
}


class Block(NamedTuple):
    language: str
    code: str


# The program in a reply


def find_program(sample: Sample, language: str, tested_names: Collection[str], prompt_code: str) -> str:
    """Return the program in the sample's reply. A script has no `tested_names`."""
    reply = _reply_text(sample)
    language_names = (language, *_LANGUAGE_ALIASES.get(language, ()))
    blocks = []  # The blocks that are labelled with the language, or not labelled at all.
    labelled = []
    for block in (*_block_before_stray_fence(reply), *_fenced_blocks(reply)):
        is_interactive_session = block.code.lstrip().startswith(">>>")
        if is_interactive_session or not block.code.strip():
            continue
        if block.language in language_names:
            labelled.append(block.code)
        if block.language in language_names or not block.language:
            blocks.append(block.code)
    # Without a block, the program is the text in the last pair of answer tags, or else the whole reply.
    pieces = _ANSWER_TAG.split(reply)
    unfenced = pieces[-2] if len(pieces) > 2 else reply

    if language == "python" and tested_names:
        return _find_functions(blocks, unfenced, tested_names, prompt_code)
    preferred = labelled or blocks or [unfenced]
    if language != "python":
        return _last_match(preferred, lambda code: "main" in code) or preferred[-1]
    script = (
        _last_match(labelled, _READS_INPUT.search)
        or _last_match(blocks, _READS_INPUT.search)
        or _last_match(blocks, _PRINTS.search)
        or preferred[-1]
    )
    return textwrap.dedent(script)


def _reply_text(sample: Sample) -> str:
    """Return the reply's final text, with its first indent, and with the prompt's fence if one is open."""
    reply = sample.final_text
    if reply:
        # `final_text` is stripped, but a function's body needs the indent of its first line.
        text_before = sample.text.rpartition(reply)[0]
        indent = text_before.rpartition("\n")[2]
        if indent.isspace() and indent != " ":
            reply = indent + reply
    reply = reply.replace("\r\n", "\n")
    prompt = sample.question + (sample.prefill or "")
    if _has_unpaired_fence(prompt) and _has_unpaired_fence(reply) and not reply.lstrip().startswith("```"):
        return f"```\n{reply}"  # The reply's first fence closes the block that the prompt opened.
    return reply


def _find_functions(blocks: list[str], unfenced: str, tested_names: Collection[str], prompt_code: str) -> str:
    """Return the code that defines the tested names, or else the prompt's code with the reply as its body."""
    best_count = max((_count_defined(code, tested_names) for code in blocks), default=0)
    if best_count:
        best = _last_match(blocks, lambda code: _count_defined(code, tested_names) == best_count)
        return textwrap.dedent(best)

    if _count_defined(unfenced, tested_names):  # Any fences in the reply are inside its docstrings.
        program = textwrap.dedent(unfenced).lstrip("\n")
        starts_with_body = program[0].isspace() and _count_defined(prompt_code, tested_names)
        return _append_body(prompt_code, unfenced) if starts_with_body else program

    body = unfenced
    if blocks:
        body = _last_match(blocks, _RETURNS.search) or blocks[-1]
    if prompt_code and body.strip():
        return _append_body(prompt_code, body)
    return textwrap.dedent(body)


def _append_body(prompt_code: str, body: str) -> str:
    """Return the prompt's code followed by the body of its last function, indented to fit."""
    body = body.strip("\n")
    if not body[0].isspace():
        if re.match(r"(?:def|class) ", body):
            return body  # This is a whole program that uses the wrong names.
        def_indents = re.findall(r"^([ \t]*)def ", prompt_code, re.MULTILINE)
        indent = def_indents[-1] if def_indents else ""
        indent += "    "
        # If the reply was stripped, only its first line lacks the indent. The second line shows that.
        first_line, _, rest = body.partition("\n")
        second_indent = f"{indent} " if first_line.rstrip().endswith(":") else indent
        was_stripped = rest.lstrip("\n").startswith(second_indent)
        body = indent + body if was_stripped else textwrap.indent(body, indent)
    return f"{_ignore_failures_before_last_definition(prompt_code).rstrip()}\n{body}\n"


def _count_defined(code: str, names: Collection[str]) -> int:
    """Return how many of `names` the code defines."""
    defined = {definition or assignment for definition, assignment in _DEFINED_NAME.findall(code)}
    return len(defined.intersection(names))


def _last_match(blocks: list[str], test: Callable[[str], object]) -> str:
    """Return the last block that passes the test, or an empty string."""
    return next(filter(test, reversed(blocks)), "")


# Markdown fences


def _fenced_blocks(text: str) -> Iterator[Block]:
    """Yield the text's fenced blocks. A block that is never closed runs to the end of the text."""
    opening: re.Match[str] | None = None
    lines: list[str] = []
    for line in text.split("\n"):
        if opening is None:
            opening = _match_opening_fence(line)
            lines = []
            continue
        before, fence, after = line.partition(opening["fence"])
        starts_line = not before.strip()
        ends_line = not after.strip("`~ \t") or after.startswith("</")
        in_docstring = before.isspace() and len(before) >= len(opening["before"]) + 4
        if fence and (starts_line or ends_line) and not in_docstring:
            yield _make_block(opening, [*lines, before])
            # A fence that names a language opens a new block: the previous block was left open.
            opening = _match_opening_fence(line) if after[:1].isalpha() else None
            lines = []
        else:
            lines.append(line)
    if opening:
        yield _make_block(opening, lines)


def _match_opening_fence(line: str) -> re.Match[str] | None:
    has_fence = "```" in line or line.startswith("~~~")
    if has_fence and len(line) < _MAX_FENCE_LINE_LENGTH:
        return _OPENING_FENCE.fullmatch(line)
    return None


def _make_block(opening: re.Match[str], lines: list[str]) -> Block:
    """Return a block without the indent of its opening fence, which it has inside a Markdown list."""
    indent = opening["before"] if opening["before"].isspace() else ""
    code = "\n".join(line.removeprefix(indent) for line in lines)
    return Block(opening["language"].lower(), code)


def _block_before_stray_fence(reply: str) -> Iterator[Block]:
    """Yield the text before a first, bare and unpaired fence. The chat template may have opened a block."""
    before, fence, _ = f"{reply}\n".partition("\n```\n")
    if fence and "```" not in before and _has_unpaired_fence(reply):
        yield Block("", before)


def _has_unpaired_fence(text: str) -> bool:
    return text.count("```") % 2 == 1


# The code in a prompt


def find_prompt_code(question: str, names: Collection[str]) -> str:
    """Return the prompt's code that defines one of `names`, or any function if there are no names.

    The code is the last such fenced block. If the prompt has no fences, it is the prompt itself.
    """
    question = question.replace("\r\n", "\n")
    blocks = [block.code for block in _fenced_blocks(question)] or [question]
    for code in reversed(blocks):
        is_wanted = _count_defined(code, names) if names else top_level_functions(code)
        if is_wanted:
            start = _START_OF_CODE.search(code)
            return code[start.start() :] if start else code
    return ""


def top_level_functions(code: str) -> set[str]:
    return set(re.findall(r"^def (\w+)", code, re.MULTILINE))


def prompt_helpers(prompt_code: str, excluded: Collection[str]) -> list[ast.stmt]:
    """Return the prompt's imports, constants and finished definitions, but none that `excluded` names."""
    return [
        statement
        for statement in _parse_prompt_code(prompt_code)
        if _is_helper(statement) and getattr(statement, "name", None) not in excluded
    ]


def _parse_prompt_code(prompt_code: str) -> list[ast.stmt]:
    """Return the code's statements, or none if it is not Python."""
    # The code may end at the signature of a function or of a method.
    for ending in ("", "\n    pass", "\n        pass"):
        with suppress(BadTests):
            return parse_statements(prompt_code.rstrip() + ending)
    return []


def _is_helper(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        return statement.name != "Solution" and any(map(_is_helper, statement.body))
    if isinstance(statement, ast.FunctionDef):
        # A function is unfinished if it holds only `pass` and constants, such as a docstring or `...`.
        contents = [getattr(inner, "value", inner) for inner in statement.body]
        return not all(isinstance(content, ast.Constant | ast.Pass) for content in contents)
    if isinstance(statement, ast.Assign):
        return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return isinstance(statement, ast.Import | ast.ImportFrom)


def ignore_failures(statements: list[ast.stmt], essential: Collection[ast.stmt] = ()) -> list[ast.stmt]:
    """Wrap each statement in its own `try`, so that one that raises does not stop the later ones.

    The `essential` statements are left to raise. Any other statement that does not compile is dropped.
    """
    future_imports, others = [], []
    for statement in statements:
        if statement not in essential:
            try:
                compile_statements([statement])
            except BadTests:
                continue
        if _is_future_import(statement):
            future_imports.append(statement)  # Python allows these only at the top, outside any block.
        elif statement in essential:
            others.append(statement)
        else:
            handler = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [ast.Pass()])
            others.append(ast.fix_missing_locations(ast.Try([statement], [handler], [], [])))
    return [*future_imports, *others]


def _ignore_failures_before_last_definition(prompt_code: str) -> str:
    """Rewrite the prompt's code so that the definition which a reply continues is always reached."""
    statements = _parse_prompt_code(prompt_code)
    definitions = [statement for statement in statements if isinstance(statement, DEFINITIONS)]
    if not definitions or definitions[-1] is statements[0]:
        return prompt_code
    last = definitions[-1]
    earlier = ignore_failures(statements[: statements.index(last)])
    # The earlier statements are folded into one line, so that the reply's line numbers stay the same.
    first_line = [ast.unparse(statement) for statement in earlier if _is_future_import(statement)]
    source = "\n".join(map(ast.unparse, earlier))
    first_line.append(f"exec({source!r})")
    start = min(node.lineno for node in (last, *last.decorator_list)) - 1
    lines = re.split(r"\r\n?|\n", prompt_code)
    return "; ".join(first_line) + "\n" * start + "\n".join(lines[start:])


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
