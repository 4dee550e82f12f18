"""The code in a prompt: the stub that a reply may continue, and the helpers that it may use."""

import ast
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from rl_rewards.rewards.code.stored_tests import BadTests, compile_statements, parse_statements
from rl_rewards.rewards.code.text import count_defined, fenced_blocks

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# Matches a line that starts with an import, a definition, a decorator or an assignment.
_START_OF_CODE = re.compile(r"^(?:from \S+ import |import \w|def \w|class \w|@\w|\w+ = )", re.MULTILINE)


@dataclass(frozen=True)
class PromptCode:
    text: str  # This is the whole prompt.
    stub: str
    statements: list[ast.stmt]  # These come from all of the prompt's code.

    @property
    def functions(self) -> set[str]:
        """The functions that the stub defines, finished or not."""
        return _top_level_functions(self.stub)

    def helpers(self, excluded: Collection[str] = ()) -> list[ast.stmt]:
        """Return the imports, constants and finished definitions, but none that `excluded` names."""
        return [
            statement
            for statement in self.statements
            if _is_helper(statement) and not defined_names([statement]).intersection(excluded)
        ]


def read_prompt(question: str, names: Collection[str]) -> PromptCode:
    """The stub is the last block that defines one of `names`, or any function if there are no names.

    A prompt with no fences is one block.
    """
    question = question.replace("\r\n", "\n")
    blocks = [block.code for block in fenced_blocks(question)]
    if not blocks or is_code(question):  # Any fences in a prompt that is all code are in strings.
        blocks = [question]
    blocks = [code[start.start() :] if (start := _START_OF_CODE.search(code)) else code for code in blocks]
    stubs = [code for code in blocks if (count_defined(code, names) if names else _top_level_functions(code))]
    statements = [statement for code in blocks for statement in _parse_prompt_code(code)]
    return PromptCode(question, stubs[-1] if stubs else "", statements)


def is_code(text: str) -> bool:
    return bool(_parse_prompt_code(text))


def defined_names(statements: Iterable[ast.stmt]) -> set[str]:
    """Return the names of the functions and classes among the statements."""
    return {statement.name for statement in statements if isinstance(statement, DEFINITIONS)}


def _top_level_functions(code: str) -> set[str]:
    return set(re.findall(r"^def (\w+)", code, re.MULTILINE))


def _parse_prompt_code(prompt_code: str) -> list[ast.stmt]:
    """Return the code's statements, or none if it is not Python."""
    # The code may end at the signature of a function or of a method.
    for ending in ("", "\n    pass", "\n        pass"):
        with suppress(BadTests):
            return parse_statements(prompt_code.rstrip() + ending)
    return []


def _is_helper(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        methods = [member for member in statement.body if isinstance(member, DEFINITIONS)]
        has_content = statement.bases or not _is_unfinished(statement.body)
        return statement.name != "Solution" and (
            any(map(_is_helper, methods)) if methods else bool(has_content)
        )
    if isinstance(statement, DEFINITIONS):
        return not _is_unfinished(statement.body)
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        # A constant may call a library, as in `re.compile(...)`. An example of use calls something else.
        calls = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
        is_constant = ast.unparse(statement).partition("=")[0].partition(":")[0].isupper()
        return is_constant or all(getattr(function, "id", "") in ("float", "int") for function in calls)
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _is_unfinished(body: list[ast.stmt]) -> bool:
    """Tell whether a body holds only `pass` and constants, such as a docstring or `...`."""
    contents = [inner.value if isinstance(inner, ast.Expr) else inner for inner in body]
    return all(isinstance(content, ast.Constant | ast.Pass) for content in contents)


def ignore_failures(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Wrap each statement in its own `try`, so that one that raises does not stop the later ones."""
    future_imports: list[ast.stmt] = []
    others: list[ast.stmt] = []
    for statement in filter(compiles, statements):
        if is_future_import(statement):
            future_imports.append(statement)  # Python allows these only at the top, outside any block.
        else:
            handler = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [ast.Pass()])
            others.append(ast.fix_missing_locations(ast.Try([statement], [handler], [], [])))
    return [*future_imports, *others]


def compiles(statement: ast.stmt) -> bool:
    with suppress(BadTests):
        return bool(compile_statements([statement]))
    return False


def survive_failures(prompt_code: str) -> str:
    """Rewrite the prompt's code so that the definition which a reply continues is always reached."""
    statements = _parse_prompt_code(prompt_code)
    definitions = [statement for statement in statements if isinstance(statement, DEFINITIONS)]
    if not definitions or definitions[-1] is statements[0]:
        return prompt_code
    last = definitions[-1]
    earlier = ignore_failures(statements[: statements.index(last)])
    # The earlier statements are folded into one line, so that the reply's line numbers stay the same.
    first_line = [ast.unparse(statement) for statement in earlier if is_future_import(statement)]
    source = "\n".join(map(ast.unparse, earlier))
    first_line.append(f"exec({source!r})")
    start = min(node.lineno for node in (last, *last.decorator_list)) - 1
    lines = re.split(r"\r\n?|\n", prompt_code)
    return "; ".join(first_line) + "\n" * start + "\n".join(lines[start:])


def is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
