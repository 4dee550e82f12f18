"""The rows as a table, and as JSON."""

import math
from collections.abc import Sequence
from typing import Any

from rl_rewards.core.check import Check
from rl_rewards.diagnostics.pages.text import plural

CHECK_VERSION = 1

_MARKS = {True: ("ok", None), False: ("FAULT", "red"), None: ("", None)}
_MARGIN = 29


def table_line(row: Check) -> tuple[str, str | None]:
    """With its style. It may quote a server, so it is for printing as plain text."""
    mark, style = _MARKS[row.passed]
    found = row.found.replace("\n", "\n" + " " * _MARGIN)
    return f"  {mark:<7}{row.name}".ljust(_MARGIN - 1) + f" {found}", style


def verdict(rows: Sequence[tuple[str, Check]]) -> tuple[str, str]:
    count = count_faults(rows)
    return (f"{plural(count, 'fault')}.", "bold red") if count else ("No faults.", "bold green")


def count_faults(rows: Sequence[tuple[str, Check]]) -> int:
    return sum(row.passed is False for _, row in rows)


def as_json(rows: Sequence[tuple[str, Check]]) -> dict[str, Any]:
    checks = [
        {
            "reward": reward,
            **vars(row),
            "figures": {key: value if math.isfinite(value) else None for key, value in row.figures.items()},
        }
        for reward, row in rows
    ]
    return {"check_version": CHECK_VERSION, "passed": not count_faults(rows), "checks": checks}
