"""The expressions that a scorer may hand to SymPy's `parse_expr`, which runs its text as Python."""

import ast
import operator
import re
from collections.abc import Callable, Collection
from fractions import Fraction
from typing import Any

# `Integral` and `integrate` are left out, since with either SymPy would do the task.
FUNCTIONS = frozenset(
    """sqrt cbrt exp log ln Abs abs Rational sin cos tan cot sec csc asin acos atan acot asec acsc
    sinh cosh tanh asinh acosh atanh""".split()  # noqa: SIM905
)

# The tree does not show a comment, and Python folds other alphabets' letters into ASCII.
_CHARACTERS = re.compile(r"[A-Za-z0-9\s.,+\-*/()]+", re.ASCII)
_SYMBOL = re.compile(r"[A-Za-z]\d?|pi")
_ARITHMETIC: dict[type, Callable[[Any, Any], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_STRUCTURE = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.UAdd, ast.USub, ast.Pow, ast.Load, *_ARITHMETIC)


def is_formula(text: str, functions: Collection[str] = FUNCTIONS) -> bool:
    """Return whether the text has only numbers, one-letter symbols, arithmetic and calls of `functions`."""
    if not _CHARACTERS.fullmatch(text):
        return False
    try:
        tree = ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    called = set()
    for node in ast.walk(tree):  # It gives a call before the name that is called.
        match node:
            case ast.Call(ast.Name(name), _, []) if name in functions:
                called.add(node.func)
            case ast.Name(name) if node in called or _SYMBOL.fullmatch(name):
                pass
            case ast.Constant(value) if type(value) in (int, float):
                pass
            case _ if not isinstance(node, _STRUCTURE):
                return False
    return True


def exact_value(node: ast.expr) -> Fraction:
    """Work out an expression of integers and + - * /. Raise `ValueError` for any other."""
    match node:
        case ast.Constant(int(value)):
            return Fraction(value)
        case ast.UnaryOp(ast.UAdd(), operand):
            return exact_value(operand)
        case ast.UnaryOp(ast.USub(), operand):
            return -exact_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            return _ARITHMETIC[type(sign)](exact_value(left), exact_value(right))
    raise ValueError("not arithmetic")
