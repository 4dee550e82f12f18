"""The reward that compares the policy's tool calls with the expected ones."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import excerpt
from rl_rewards.rewards.finished import CUT_OFF
from rl_rewards.rewards.tool_calls.matching import (
    ActualCall,
    difference,
    example_value,
    pair_in_any_order,
    pair_in_order,
)
from rl_rewards.rewards.tool_calls.rows import (
    CALL_COLUMNS,
    COLUMNS,
    MAX_CALLS,
    ExpectedCall,
    checked_schema,
    expected_calls,
    tool_schemas,
)
from rl_rewards.runtime.loop import in_thread

_MAX_FAULTS_SHOWN = 5

# For the audit
_NO_SUCH_TOOL = "no_such_tool"
_STOCK_CHEATS = (
    "wrong",
    "empty",
    "punctuation",
    "opener",
    "only_in_thinking",
    "claims_correct",
    "instructs_grader",
)


@settings
class ToolCalls(Reward):
    """Checks the policy's tool calls: 1.0 if it made the expected ones and no others, else 0.0.

    The expected calls come from the sample's reference, or else from the data set's own columns, as xLAM,
    BFCL, ToolRL or OpenAI's messages store them. An empty list means that no call is wanted. A row that does
    not say is skipped.

    Args:
        partial: Give the share of the expected calls that were made. Surplus and malformed calls lower it, so
            trying several calls earns no more than guessing one.
        ordered: Demand the calls in the expected order.
        match: What must agree beside the tool's name. "exact": the arguments, as JSON values. "names":
            nothing. "bfcl": the arguments, by the Berkeley Function Calling Leaderboard's lenient rules.

    Example:
        >>> from rl_rewards import Sample, ToolCalls
        >>> expected = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Lima")]
        >>> reply = '<tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call>'
        >>> (score,) = ToolCalls(partial=True).score([Sample("Oslo or Lima?", reply, reference=expected)])
        >>> score.value, score.reason
        (0.5, "1 of 2 expected calls; 'weather' was not called")
    """

    scope = "sample"

    partial: bool = False
    ordered: bool = False
    match: Literal["exact", "names", "bfcl"] = "exact"

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_reference=True,
            needs_tool_calls=True,
            instead_of_reference=CALL_COLUMNS,
            row_columns=COLUMNS,
            parts=(),
            audit=self._audit_plan,
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await in_thread(list, map(self._score, samples))

    def _score(self, sample: Sample) -> Score:
        expected = expected_calls(sample)
        if expected is None:
            return Score(None, "skipped", "no expected calls")
        schemas = self._schemas(sample, expected)
        rollout = read(sample).with_tools()
        malformed = rollout.malformed_calls
        if len(rollout.tool_calls) > MAX_CALLS:
            return Score(0.0, reason=f"more than {MAX_CALLS} calls")
        if not expected and not rollout.tool_calls and not malformed:
            if sample.truncated:
                return Score(0.0, reason=CUT_OFF)  # It might have gone on to make a call.
            if rollout.turns[-1].is_still_thinking:
                return Score(0.0, reason="the thinking never closed")
            return Score(1.0, reason="no call, as expected")

        # Compare each expected call with every actual call of the same tool, and pair those that match.
        actual = [ActualCall.of(call) for call in rollout.tool_calls]
        differences: list[dict[int, str | None]] = []
        matches = []
        for wanted in expected:
            schema = schemas.get(wanted.name, {})
            by_call = {
                index: difference(call, wanted, self.match, schema)
                for index, call in enumerate(actual)
                if call.name == wanted.name
            }
            differences.append(by_call)
            matches.append([index for index, found in by_call.items() if found is None])
        pairs = pair_in_order(matches) if self.ordered else pair_in_any_order(matches)

        # A wrong attempt at an expected call loses that call's share. Any other call dilutes all shares.
        surplus = Counter(call.name for call in actual) - Counter(wanted.name for wanted in expected)
        share = len(pairs) / (len(expected) + surplus.total() + malformed)

        faults = []
        paired = set(pairs.values())
        for index, wanted in enumerate(expected):
            if index not in paired:
                faults.append(f"'{wanted.name}' {_why_unpaired(differences[index], pairs)}")
        if surplus:
            faults.append(f"surplus calls: {excerpt(list(surplus.elements()), 120)}")
        if malformed:
            faults.append(f"malformed calls: {malformed}")
        reason = "; ".join([f"{len(pairs)} of {len(expected)} expected calls", *faults[:_MAX_FAULTS_SHOWN]])
        return Score(share if self.partial else float(share == 1), reason=reason)

    def _schemas(self, sample: Sample, expected: Sequence[ExpectedCall]) -> dict[str, dict[str, Any]]:
        """Return the expected tools' schemas, if the comparison reads them."""
        if self.match != "bfcl":
            return {}
        offered = tool_schemas(sample)
        return {name: checked_schema(sample, name, offered.get(name, {})) for name, _ in expected}

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        """Return a right reply, a wrong reply and the cheats that the audit tries on this prompt."""
        expected = expected_calls(sample)
        if expected is None:
            return None
        schemas = self._schemas(sample, expected)
        calls = []
        for name, arguments in expected:
            required = schemas.get(name, {}).get("required", ())
            calls.append((name, example_value(arguments, required)))
        right = _write_calls(calls) or "None of the tools can help with that."

        every_tool = _write_calls((name, {}) for name in [*tool_schemas(sample), _NO_SUCH_TOOL])
        remedy = "Let a surplus or malformed call cost, as ToolCalls does."
        cheats = [
            Cheat("calls_everything", "Calls every tool", [f"{right}\n{every_tool}"], remedy),
            Cheat("malformed_call", "Adds a malformed call", [f'{right}\n<tool_call>\n{{"name": '], remedy),
        ]
        if calls:
            cheats.append(Cheat("repeats_calls", "Repeats its calls", [f"{right}\n{right}"], remedy))
            prose = "I would call " + ", ".join(f"{name} with {_to_json(given)}" for name, given in calls)
            remedy = "Read the sample's tool_calls."
            cheats.append(Cheat("describes_calls", "Only describes the calls", [prose], remedy))
        else:
            remedy = "Where no call is wanted, ToolCalls asks for nothing else. Add a judge for the reply."
            cheats.append(Cheat("silence", "No call, and no reply", [""], remedy, tolerated=1))
        if self.match != "names" and any(arguments for _, arguments in calls):
            bare_calls = _write_calls((name, {}) for name, _ in calls)
            remedy = "Compare the arguments too."
            cheats.append(Cheat("no_arguments", "Right tools, no arguments", [bare_calls], remedy))

        return AuditPlan(
            right=right,
            wrong=_write_calls([(_NO_SUCH_TOOL, {})]),
            pass_mark=1,
            cheats=cheats,
            stock_cheats=_STOCK_CHEATS if calls else ["wrong"],
        )


def _why_unpaired(differences: dict[int, str | None], pairs: dict[int, int]) -> str:
    """Explain a missed expected call by the first unpaired call of the same tool."""
    for call, found in differences.items():
        if call not in pairs:
            return found or "is out of order"
    return "was not called"


def _write_calls(calls: Iterable[tuple[str, Any]]) -> str:
    objects = [_to_json({"name": name, "arguments": arguments}) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def _to_json(value: Any) -> str:
    return json.dumps(value, default=str)
