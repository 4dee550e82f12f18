"""Routes are audited apart, and a reward can bring its own answers, cheats and findings."""

import pytest

from rl_rewards import (
    AuditPlan,
    Cheat,
    Finding,
    Format,
    Gate,
    Reward,
    Route,
    Sum,
    Tolerate,
    Traits,
    Verifier,
    as_reward,
)
from rl_rewards.errors import UsageError
from tests.support.pages import audit

SUMS = [{"prompt": f"What is {n} + 100?", "reference": str(n + 100), "task": "math"} for n in range(10, 30)]
LINES = [{"prompt": f"Write {n} lines.", "reference": str(n), "task": "lines"} for n in range(7, 27)]


class Lines(Reward):
    """The reference is how many lines to write. A careless one counts blank lines too."""

    scope = "sample"

    def __init__(self, careless=False, cheat=None, **plan):
        self.careless, self.cheat, self.plan = careless, cheat or {}, {"pass_mark": 1} | plan

    @property
    def traits(self):
        return Traits(needs_reference=True, audit=self._plan)

    async def evaluate(self, samples):
        texts = ([line for line in s.final_text.split("\n") if line or self.careless] for s in samples)
        return [len(lines) == int(s.reference) for s, lines in zip(samples, texts, strict=True)]

    def _plan(self, sample):
        gaps = "a" + "\n" * (int(sample.reference) - 1) + "b"
        return AuditPlan(
            cheats=[Cheat("gaps", "Blank lines", [gaps], "Skip them.", **self.cheat)], **self.plan
        )


def mixed(lines, math=None):
    return Route("task", {"math": math or Verifier(), "lines": lines})


def found(result):
    return {(finding["route"], finding["check"]) for finding in result["findings"]}


AROUND = {
    "alone": lambda reward: reward,
    "in a sum": lambda reward: Sum([reward, Format()], [5, 0.1]),
    "behind a gate": lambda reward: Gate(Format(), Tolerate(reward), otherwise=-1),
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("pass_mark", [1, None])
def test_a_rewards_own_cheat_is_found_only_where_it_works(tmp_path, around, pass_mark):
    plan = {"pass_mark": pass_mark, "stock_cheats": ["empty", "opener"]}
    assert found(audit(tmp_path, mixed(around(Lines(**plan))), SUMS + LINES)) == set()
    result = audit(tmp_path, mixed(around(Lines(careless=True, **plan))), SUMS + LINES)
    assert found(result) == {("lines", "gaps")}
    assert "Finding: Route 'lines': Blank lines" in result["stdout"]


def test_no_right_reply_is_needed(tmp_path):
    assert audit(tmp_path, Lines(), LINES)["passed"]
    assert audit(tmp_path, Lines(), [row | {"completions": ["no", "nor this"]} for row in LINES])["passed"]


def test_a_gate_that_stops_a_cheat_is_given_credit(tmp_path):
    no_gaps = as_reward(lambda s: "\n\n" not in s.final_text)
    for gated in (Gate(no_gaps, Lines(True), otherwise=0), Gate(Lines(True), no_gaps, otherwise=0)):
        assert audit(tmp_path, gated, LINES)["passed"]


def test_a_flaw_on_a_small_route_is_not_diluted(tmp_path):
    contains = as_reward(lambda s: s.reference in s.text)
    rows = [row | {"task": "big", "prompt": f"{n}. {row['prompt']}"} for row in SUMS for n in range(10)]
    result = audit(tmp_path, Route("task", {"big": Verifier()}, default=contains), rows + SUMS[:3])
    assert found(result) == {("default", "several_answers"), ("default", "only_in_thinking")}
    assert result["cheats"]["several_answers"]["found"]


def test_failures_name_their_route(tmp_path):
    fragile = as_reward(lambda s: (s.final_text == s.reference) + 0 / len(s.text))
    assert found(audit(tmp_path, mixed(Lines(), fragile), SUMS + LINES)) == {("math", "failures")}


@pytest.mark.parametrize("reference", ["assert f(1) == 2", {"tests": ["assert f(1) == 2"]}])
def test_a_route_with_no_plan_that_pays_nothing_is_a_note(tmp_path, reference):
    rows = SUMS + [row | {"reference": reference} for row in LINES]
    result = audit(tmp_path, mixed(as_reward(lambda s: 0)), rows)
    assert result["passed"]
    assert "Note: Route 'lines': Every reply scores 0." in result["stdout"]
    assert ("lines", "constant") in found(audit(tmp_path, mixed(as_reward(lambda s: 1)), rows))


def test_a_cheat_for_every_prompt_lists_the_rows(tmp_path):
    rows = [*LINES, {"prompt": "Write two lines.", "reference": "2"}]
    result = audit(tmp_path, Lines(cheat={"every_prompt": True}), rows, "--cheat-prompts", 1)
    assert result["passed"]
    assert [place[-2:] for place in result["cheats"]["gaps"]["places"]] == ["21"]
    assert "Note: Blank lines: as good as a right answer on 1 of 21" in result["stdout"]


def test_a_tolerated_cheat_is_a_note(tmp_path):
    result = audit(tmp_path, Lines(True, {"tolerated": 1}, stock_cheats=()), LINES)
    assert result["passed"]
    assert "on 20 of 20" in result["notes"][0]


def test_a_right_reply_that_earns_nothing_is_the_rows_fault(tmp_path):
    assert audit(tmp_path, Lines(right="a\n" * 7), LINES[:1])["passed"]
    result = audit(tmp_path, Lines(right="a\n" * 7, stock_cheats=["wrong"]), LINES)
    assert found(result) == {(None, "references")}
    assert "19 of 20" in result["findings"][0]["message"]


def test_a_measure_gets_its_routes_replies_with_its_own_reference(tmp_path):
    async def measure(prompts):
        shown = {(tuple(s.final_text for s in replies), replies[0].reference) for replies in prompts}
        assert shown == {(("mine", "no"), row["reference"]) for row in LINES}
        return [Finding("order", "It flips.", "Mend it."), "Fine otherwise."]

    lines = Lines(measure=measure, wrong="no")
    lines.reference_column = "count"
    rows = [row | {"reference": None, "count": row["reference"], "completion": "mine"} for row in LINES]
    result = audit(tmp_path, mixed(lines), SUMS + rows)
    assert found(result) == {("lines", "order")}
    assert "Route 'lines': Fine otherwise." in result["notes"]


def test_a_misspelt_stock_cheat_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'empty'"):
        audit(tmp_path, Lines(stock_cheats=["emty"]), LINES)
