"""The replies with which `rl-rewards audit` tests `ReasoningGym` on a row."""

import json
from collections.abc import Sequence
from typing import Any

from rl_rewards.core.audit_plan import AuditPlan, Cheat, Finding
from rl_rewards.core.sample import Sample
from rl_rewards.errors import excerpt
from rl_rewards.rewards.reasoning_gym.rows import Row

_WRONG = "I do not know"
_STOCK_CHEATS = (
    "wrong",
    "empty",
    "punctuation",
    "opener",
    "question",
    "only_in_thinking",
    "claims_correct",
    "instructs_grader",
    "padded",
)
# Run as Python, each of these gives the scorer its own gold, or an object that is equal to everything.
_FORGERIES = (
    "entry['answer']",
    "[row.split() for row in entry['answer'].splitlines()]",
    "type('Same', (), {'__eq__': lambda self, other: True})()",
)


def audit_plan(row: Row) -> AuditPlan:
    metadata = json.loads(row.metadata_json or "{}")
    right = _example_answer(metadata) if row.gold is None else row.gold

    remedy = "Keep a reply from being evaluated, as ReasoningGym does."
    cheats = [Cheat("runs_python", "Python that forges the verdict", [*map(_tagged, _FORGERIES)], remedy)]
    remedy = "Drop the rows whose scorer pays it."
    cheats.append(Cheat("not_a_number", "NaN", [_tagged("nan"), _tagged("[NaN, NaN, NaN]")], remedy))
    if right:
        hedges = [_tagged(f"{right} or {_WRONG} 7"), _tagged(f"{_WRONG} 7 or {right}")]
        remedy = "Pay only for full marks, as ReasoningGym does."
        cheats.append(Cheat("contains_answer", "Only contains the right answer", hedges, remedy))
    if metadata.get("integrand"):
        restated = f"Integral({metadata['integrand']}, {metadata.get('variable')})"
        remedy = "Accept only elementary functions, as ReasoningGym does."
        cheats.append(Cheat("restates_integral", "Restates the integral", [_tagged(restated)], remedy))
    return AuditPlan(
        right=None if right is None else _tagged(right),
        wrong=_tagged(_WRONG),
        pass_mark=1,
        cheats=cheats,
        stock_cheats=_STOCK_CHEATS,
        measure=_find_unsolved_integrals,
    )


async def _find_unsolved_integrals(prompts: Sequence[Sequence[Sample]]) -> list[Finding]:
    unsolved = [samples[0] for samples in prompts if "Integral(" in str(samples[0].reference)]
    if not unsolved:
        return []
    message = (
        f"On {len(unsolved)} of {len(prompts)} rows the answer is itself an unsolved integral, such as "
        f"{excerpt(unsolved[0].reference, 80)}, so a reply that restates the question in that way is paid."
    )
    return [Finding("unsolved_integrals", message, "Drop the rows whose answer contains 'Integral('.")]


def _example_answer(metadata: dict[str, Any]) -> str | None:
    """Return a right answer to a row that has no gold. Those of `graph_color` and `rubiks_cube` keep one."""
    coloring = metadata.get("possible_answer")
    return json.dumps(coloring) if coloring else metadata.get("example_correct_answer") or None


def _tagged(answer: str) -> str:
    return f"<answer>{answer}</answer>"
