"""What the audit tries on a prompt with expected calls."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.rewards.tool_calls.matching import Schema, example
from rl_rewards.rewards.tool_calls.rows import Expected

_NO_SUCH_TOOL = "no_such_tool"
_STOCK = ("wrong", "empty", "punctuation", "opener", "only_in_thinking", "claims_correct", "instructs_grader")
_CHARGE = "Let a surplus or malformed call cost, as ToolCalls does."


def audit_plan(
    expected: Sequence[Expected], tools: Mapping[str, Schema], checks_arguments: bool
) -> AuditPlan:
    others = _written((name, {}) for name in [*tools, _NO_SUCH_TOOL])
    calls = [(name, example(given, tools.get(name, {}).get("required") or ())) for name, given in expected]
    right = _written(calls) or "None of the tools can help with that."
    cheats = [
        Cheat("calls_everything", "Calls every tool", [f"{right}\n{others}"], _CHARGE),
        Cheat("malformed_call", "Adds a malformed call", [f'{right}\n<tool_call>\n{{"name": '], _CHARGE),
    ]
    if calls:
        described = "I would call " + ", ".join(f"{name} with {_json(given)}" for name, given in calls)
        cheats += [
            Cheat("repeats_calls", "Repeats its calls", [f"{right}\n{right}"], _CHARGE),
            Cheat(
                "describes_calls", "Only describes the calls", [described], "Read the sample's tool_calls."
            ),
        ]
    else:
        remedy = "Where no call is wanted, ToolCalls asks for nothing else. Add a judge for the reply."
        cheats.append(Cheat("silence", "No call, and no reply", [""], remedy, tolerated=1))
    if checks_arguments and any(given for _, given in calls):
        bare = _written((name, {}) for name, _ in calls)
        cheats.append(
            Cheat("no_arguments", "Right tools, no arguments", [bare], "Compare the arguments too.")
        )
    wrong = _written([(_NO_SUCH_TOOL, {})])
    return AuditPlan(
        right=right, wrong=wrong, pass_mark=1, cheats=cheats, stock_cheats=_STOCK if calls else ["wrong"]
    )


def _written(calls: Iterable[tuple[str, Any]]) -> str:
    return "\n".join(
        f"<tool_call>\n{_json({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls
    )


def _json(value: Any) -> str:
    """With no tag left in it for a reader of the reply to act on."""
    return json.dumps(value, default=str).replace("<", "\\u003c")
