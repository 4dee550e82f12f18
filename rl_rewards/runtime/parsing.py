"""Parsing Python while other threads may be doing the same."""

import ast
from contextlib import suppress
from typing import Any

_TRIES = 10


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
