"""What the trainer sends to the test runner for each sample."""

from typing import Any, TypedDict


class Job(TypedDict, total=False):
    """One sample's program, tests and settings."""

    kind: str  # One of "stdio", "calls", "asserts" and "pytest".
    side_effect_free: bool  # The tests cannot change the test runner, so it may be reused.
    source: str
    prelude: str  # The prompt's imports and helpers, which run before the program. A script has none.
    epilogue: tuple[tuple[str, str], ...]  # A name that the program may lack, and the import that defines it.
    timeout: float
    total_timeout: float
    partial: bool
    tolerance: float
    has_checker: bool  # The user's checker decides, so the trainer must be asked.

    # For stdio and calls:
    cases: Any  # Each test's input, and the answers that are accepted.
    function: str
    files: tuple[str, str]  # The files that stand in for standard input and output, if any.
    ignore_case: bool
    row_checker: bytes  # The row's own checker as marshalled code, or else empty.

    # For asserts and pytest:
    steps: bytes  # A marshalled list of pairs: code, and whether it is a test or only sets up later ones.
    helpers: bytes  # Marshalled code that defines the tests' own helpers.
    names: list[str]  # The tests take these names from the program, if it has them.
    required: list[str]  # The program must define these names.
    twins: list[str]  # The prompt defines these classes, so the tests and the program each have their own.
    features: list[str]  # These name what the tests use that takes special care, such as "mock".
    submodules: list[str]  # Those of these dotted names that are modules are imported for the tests.
    asserting_lines: list[int]  # These lines are in a `with` block that checks something.
