"""A row's tests, in the few shapes that all the data sets' forms come down to."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["stdio", "calls", "asserts", "pytest"]


class BadTests(Exception):
    """Says what is wrong with a row's tests."""


@dataclass(frozen=True, kw_only=True)
class Suite:
    kind: Kind
    language: str = "python"

    # For stdio and calls: each test's input (text, or arguments), and the answers that are accepted.
    cases: tuple[tuple[Any, list[Any]], ...] = ()
    function: str = ""  # the one that is called, or a `check` function's entry point
    files: tuple[str, str] = ("", "")  # that stand in for standard input and output
    checker: str = ""  # the row's own script
    ignore_case: bool = False
    tolerance: float = 1e-6

    # For asserts and pytest: source code.
    setup: str = ""
    sources: tuple[str, ...] = ()
