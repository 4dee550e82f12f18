"""Instructions beside IFEval's own checker, and its CPU time on degenerate replies.

python -m benchmarks.instructions [ROWS.jsonl]

ROWS has `completion`, `instruction_id_list` and `kwargs`.
Comparing needs `lm-eval[ifeval]` and NLTK's punkt_tab.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_rewards import Instructions, Sample
from rl_rewards.rewards.instructions.ifeval import CONSTRAINTS
from tests.rewards.instructions.cases import CASES, LOOPS


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def compare(path: Path) -> None:
    from lm_eval.tasks.ifeval import utils

    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows = [row for row in rows if CONSTRAINTS.keys() >= set(row["instruction_id_list"])]

    def theirs(check: Callable[..., Any]) -> list[bool]:
        inputs = (
            (utils.InputExample(0, r["instruction_id_list"], "", r["kwargs"]), r["completion"]) for r in rows
        )
        return [verdict for given in inputs for verdict in check(*given).follow_instruction_list]

    def ours(reward: Instructions) -> list[bool]:
        scores = reward.score(Sample("", row["completion"], info=row) for row in rows)
        return [bool(part.value) for score in scores for part in score.parts.values()]

    for name in ("strict", "loose"):
        check, reward = (
            getattr(utils, f"test_instruction_following_{name}"),
            Instructions(loose=name == "loose"),
        )
        theirs(check), ours(reward)  # both load their tables
        (slow, wanted), (fast, found) = timed(theirs, check), timed(ours, reward)
        agreed = sum(map(bool.__eq__, wanted, found))
        print(
            f"{name}: {len(rows) / fast:,.0f} against {len(rows) / slow:,.0f} samples a CPU-second, "
            f"{slow / fast:.1f}x; {agreed} of {len(wanted)} verdicts agree"
        )


def degenerate() -> None:
    """Each loop fills 100 KB, between lines that make all eight loose readings differ."""
    replies = [f"*So*\nso *{loop * (100_000 // len(loop.encode(errors='replace')))}x\n*y*" for loop in LOOPS]
    for reward in (Instructions(), Instructions(loose=True)):
        costs = [
            (timed(reward.score, [Sample("", reply, {"func_name": name} | arguments)])[0], name, loop)
            for name, arguments, *_ in CASES
            for loop, reply in zip(LOOPS, replies, strict=True)
        ]
        worst = {name: f"{seconds * 1e3:.0f} ms on {loop!r}" for seconds, name, loop in sorted(costs)}
        slowest = dict.fromkeys(name for _, name, _ in sorted(costs, reverse=True))
        print(f"loose={reward.loose}:", *(f"{name} {worst[name]}" for name in list(slowest)[:5]), sep="\n  ")


if __name__ == "__main__":
    compare(Path(sys.argv[1])) if sys.argv[1:] else degenerate()
