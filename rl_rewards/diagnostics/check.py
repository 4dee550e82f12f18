"""Starting a reward and running the `self_check` of each reward in its tree, to find faults before a job."""

import asyncio
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from rl_rewards.core.check import Check
from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import Node, current_tree
from rl_rewards.diagnostics.pages.text import Line, plural
from rl_rewards.errors import RewardError, describe, excerpt

CHECK_VERSION = 1

NamedCheck = tuple[str, Check]  # The name is that of the reward which made the check.

_MARK_AND_STYLE = {True: ("ok", None), False: ("FAULT", "red"), None: ("", None)}
_FOUND_COLUMN = 29  # In the table, what a check found starts this many characters from the left.


def check_tree(reward: Reward, timeout: float) -> Generator[NamedCheck, None, None]:
    """Start the reward, yield the checks of its whole tree, and close it. Each may take `timeout` seconds."""
    started = time.perf_counter()
    try:
        reward.start()
    except RewardError as error:
        yield reward.__name__, Check("start", describe(error), passed=False)
        return
    try:
        seconds = time.perf_counter() - started
        yield reward.__name__, Check("start", f"{seconds:.1f} s", passed=True, figures={"seconds": seconds})

        name_counts: Counter[str] = Counter()
        for node in current_tree(reward).walk_local():
            for position, check in enumerate(_run_self_check(node, timeout)):
                if position == 0:  # Only the rewards that have checks are numbered.
                    name_counts[node.name] += 1
                count = name_counts[node.name]
                name = node.name if count == 1 else f"{node.name} {count}"
                yield name, check
    finally:
        reward.close()


def _run_self_check(node: Node, timeout: float) -> Iterator[Check]:
    """Yield one reward's checks. They run in a thread, so that a hang is reported as a fault."""
    checks: queue.SimpleQueue[Check | None] = queue.SimpleQueue()  # None marks the end.

    def produce() -> None:
        try:
            for check in node.reward.self_check():
                if not isinstance(check, Check):
                    raise RewardError(f"it gave {excerpt(check, 80)}, not a Check")
                checks.put(check)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            checks.put(Check("self_check", describe(error), passed=False))
        checks.put(None)

    threading.Thread(target=produce, daemon=True).start()
    try:
        while (check := checks.get(timeout=timeout)) is not None:
            yield check
    except queue.Empty:
        message = f"no result in {timeout:g} s. It hangs, or needs a longer --timeout"
        yield Check("self_check", message, passed=False)
    if node.traits.remote_children:
        names = ", ".join(child.name for child in node.children)
        yield Check("inside", f"not checked, since it runs in other processes: {names}")


# Showing the checks.


def count_faults(checks: Sequence[NamedCheck]) -> int:
    return sum(check.passed is False for _, check in checks)


def table_line(check: Check) -> Line:
    mark, style = _MARK_AND_STYLE[check.passed]
    label = f"  {mark:<7}{check.name}".ljust(_FOUND_COLUMN - 1)
    found = check.found.replace("\n", "\n" + " " * _FOUND_COLUMN)
    return f"{label} {found}", style


def summary_line(checks: Sequence[NamedCheck]) -> Line:
    faults = count_faults(checks)
    if faults:
        return f"{plural(faults, 'fault')}.", "bold red"
    return "No faults.", "bold green"


def as_json(checks: Sequence[NamedCheck]) -> dict[str, Any]:
    entries = []
    for name, check in checks:
        # JSON has no NaN or infinity.
        figures = {key: value if math.isfinite(value) else None for key, value in check.figures.items()}
        entries.append({"reward": name, **vars(check), "figures": figures})
    return {"check_version": CHECK_VERSION, "passed": count_faults(checks) == 0, "checks": entries}
