"""Parsing Python, and values as Python prints them, while other threads may be doing the same."""

import ast
import math
import re
from contextlib import suppress
from typing import Any

from rl_rewards.errors import UsageError, excerpt

_TRIES = 10
# This matches a quoted string, a word or a closing bracket. The group `gap` is the white space after it,
# if another entry follows with no comma between. In ['a' 'b', 3], only 'a' has a gap.
_LIST_ENTRY = re.compile(
    r"""(?:'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[\w.]+|[]})])(?P<gap>\s+(?=['"{[\w]|-\d|\.\.\.))?"""
)
# NumPy prints a nested value inside one of these, as in array(['a'], dtype=object) or np.int64(3).
_WRAPPER = re.compile(r"array|list|np\.\w+")


def parse_python(source: str, filename: str = "<unknown>", mode: str = "exec") -> Any:
    """Call `ast.parse`, and retry. Some releases of Python 3.11 raise `SystemError` if two parses overlap.

    A lock would not do, since the other parse may be any library's, or that of a traceback being printed.
    """
    for _ in range(_TRIES - 1):
        with suppress(SystemError):
            return ast.parse(source, filename, mode)
    return ast.parse(source, filename, mode)


def parse_literal(text: str) -> Any:
    """Do as `ast.literal_eval` does, safely beside other threads."""
    return ast.literal_eval(parse_python(text.lstrip(" \t"), mode="eval"))


def parse_printed(text: str) -> Any:
    """Read a list or an object as Python or NumPy prints it, which is how pandas writes one into a table."""
    # NumPy leaves out the commas, and Python would then read ['a' 'b'] as ['ab'].
    with_commas = _LIST_ENTRY.sub(lambda entry: entry[0] + "," if entry["gap"] else entry[0], text.strip())
    tree = _WithoutNumpy().visit(parse_python(with_commas, mode="eval"))
    value = ast.literal_eval(tree)
    if any(isinstance(node, ast.Constant) and node.value is ... for node in ast.walk(tree)):
        raise shortened_list(text)
    return value


def shortened_list(text: str) -> UsageError:
    return UsageError(
        f"the list {excerpt(text, 80)} was printed with '...' in place of some entries, as NumPy does "
        "beyond 1,000. Save the data as JSON Lines or Parquet."
    )


class _WithoutNumpy(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_wrapper = len(node.args) == 1 and _WRAPPER.fullmatch(ast.unparse(node.func))
        return self.visit(node.args[0]) if is_wrapper else node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(math.nan) if node.id == "nan" else node
