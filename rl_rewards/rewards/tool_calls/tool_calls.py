"""The reward that compares the policy's tool calls with the expected ones."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from rl_rewards.chat.thinking import left_open
from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import excerpt
from rl_rewards.rewards.tool_calls import pairing
from rl_rewards.rewards.tool_calls.cheats import audit_plan
from rl_rewards.rewards.tool_calls.matching import MATCHES, Made, Schema
from rl_rewards.rewards.tool_calls.rows import (
    CALL_COLUMNS,
    COLUMNS,
    MAX_CALLS,
    Expected,
    expected_calls,
    tool_schemas,
)
from rl_rewards.runtime.loop import in_thread


@settings
class ToolCalls(Reward):
    """Checks the policy's tool calls: 1.0 if it made the expected ones and no others, else 0.0.

    The expected calls come from the sample's reference, or else from the data set's own columns, as xLAM,
    BFCL, ToolRL or OpenAI's messages store them. An empty list means that no call is wanted. A row that does
    not say is skipped.

    Args:
        partial: Give the share of the expected calls that were made. Surplus and malformed calls lower it.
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
            instead_of_reference=CALL_COLUMNS,
            row_columns=COLUMNS,
            parts=(),
            audit=self._audit_plan,
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await in_thread(list, map(self._score, samples))

    def _score(self, sample: Sample) -> Score:
        if (expected := expected_calls(sample)) is None:
            return Score(None, "skipped", "no expected calls")
        rollout = read(sample)
        calls, malformed = rollout.tool_calls, rollout.malformed_calls
        if len(calls) > MAX_CALLS:
            return Score(0.0, reason=f"more than {MAX_CALLS} calls")
        if not (expected or calls or malformed):
            if left_open(rollout.turns[-1].tagged):
                return Score(0.0, reason="the thinking never closed")
            return Score(1.0, reason="no call, as expected")

        made, tools = list(map(Made.of, calls)), tool_schemas(sample) if self.match == "bfcl" else {}
        differences = [self._differences(made, wanted, tools) for wanted in expected]
        fits = [[call for call, difference in each.items() if difference is None] for each in differences]
        pairs = pairing.in_order(fits) if self.ordered else pairing.in_any_order(fits)
        # A wrong try at an expected call loses that call's share. Any other call dilutes the rest.
        surplus = Counter(call.name for call in made) - Counter(wanted.name for wanted in expected)
        share = len(pairs) / (len(expected) + surplus.total() + malformed)
        faults = list(_misses(expected, differences, pairs))
        faults += [f"surplus calls: {excerpt(list(surplus.elements()), 120)}"] if surplus else []
        faults += [f"malformed calls: {malformed}"] if malformed else []
        reason = "; ".join([f"{len(pairs)} of {len(expected)} expected calls", *faults[:5]])
        return Score(share if self.partial else float(share == 1), reason=reason)

    def _differences(
        self, made: list[Made], wanted: Expected, tools: Mapping[str, Schema]
    ) -> dict[int, str | None]:
        """For each call of the right tool."""
        compare, schema = MATCHES[self.match], tools.get(wanted.name, {})
        return {n: compare(call, wanted, schema) for n, call in enumerate(made) if call.name == wanted.name}

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        if (expected := expected_calls(sample)) is None:
            return None
        return audit_plan(expected, tool_schemas(sample), checks_arguments=self.match != "names")


def _misses(
    expected: list[Expected], differences: list[dict[int, str | None]], pairs: dict[int, int]
) -> Iterator[str]:
    for number in sorted(set(range(len(expected))).difference(pairs.values())):
        tries = (why or "is out of order" for call, why in differences[number].items() if call not in pairs)
        yield f"'{expected[number].name}' {next(tries, 'was not called')}"
