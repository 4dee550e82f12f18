"""What is true of a call reaches every reward in it, by one short path."""

import ast
import asyncio
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import rl_rewards
from rl_rewards import (
    Code,
    Format,
    Gate,
    Instructions,
    Normalize,
    RemoteReward,
    Reward,
    RewardError,
    Route,
    Rubric,
    Sum,
    Tolerate,
    ToolCalls,
    Traits,
    Verifier,
    as_reward,
)
from tests.support.commands import run
from tests.support.rewards import Rank, Resource, number, samples, under_verl, values
from tests.support.server import serving

PACKAGE = Path(rl_rewards.__file__).parent
RIGHT, WRONG = "<think>Easy.</think> 4", "<think>Easy.</think> 5"


def call(reward, completions=(RIGHT, WRONG), **row):
    count = len(completions)
    with reward:
        return reward(["2 + 2?"] * count, completions, **{name: [cell] * count for name, cell in row.items()})


class Box:
    """A plain object, in which no child is looked for."""

    def __init__(self, reward):
        self.reward = reward


class Passes(Reward):
    """A user's combination that gives its child whatever `change` makes of the samples."""

    scope = "sample"

    def __init__(self, held, change=list):
        self.held, self.change = held, change

    async def evaluate(self, batch):
        child = self.held.reward if isinstance(self.held, Box) else self.held
        scores = await child.ascore(self.change(batch))
        return [*scores, *[-1] * (len(batch) - len(scores))]


def tagged(batch):
    return [replace(sample, info={**sample.info, "tag": 1}) for sample in batch]


@pytest.mark.parametrize(
    "part",
    [
        Passes(Verifier()),
        Passes(Verifier(), tagged),
        Passes(Verifier(), lambda batch: [rl_rewards.Sample(s.prompt, s.completion) for s in batch]),
        Passes(Box(Verifier())),
        Gate(as_reward(lambda _: 0), Verifier(), otherwise=0),
        Code(sandbox="none"),
        Instructions(),
        ToolCalls(),
        Rubric(as_reward(lambda _: 1)),
    ],
    ids=[
        "passed on",
        "info copied",
        "rebuilt",
        "unlisted",
        "not reached",
        "code",
        "rules",
        "calls",
        "rubric",
    ],
)
def test_a_missing_reference_column_is_never_left_to_the_other_parts(part):
    with pytest.raises(RewardError, match=r"needs a reference.*reference_column"):
        call(Tolerate(Sum([part, Format()]), fallback=0), gold="4")


@pytest.mark.parametrize(
    ("part", "column"),
    [
        (Passes(Box(Verifier()), tagged), "answer"),
        (Code(sandbox="none"), "tests"),
        (Instructions(), "instruction_id_list"),
        (ToolCalls(), "answers"),
        (Rubric(as_reward(lambda _: 1)), "rubrics"),
    ],
)
def test_a_null_cell_still_skips(part, column):
    assert call(Sum([part, Format()]), **{column: None}) == [1, 1]


def test_an_unlisted_child_finds_the_column_that_it_names_or_is_refused():
    assert call(Passes(Box(Verifier(reference_column="answer"))), answer="4") == [1, 0]
    with pytest.raises(RewardError, match="reference_column is 'gold'"):
        call(Passes(Box(Verifier(reference_column="gold"))), answer="4")


def test_a_declared_column_is_required():
    reward = Passes(number)
    reward.traits = Traits(columns=["level"])
    with pytest.raises(RewardError, match=r"needs the column 'level'. Did you mean 'levels'"):
        call(reward, levels=1)


def test_bad_input_is_refused_before_anything_loads():
    events = []
    with pytest.raises(RewardError, match="needs a reference"):
        Sum([Resource(events), Verifier()])(prompts=["p"], completions=["4"])
    assert events == []


def test_verl_has_no_other_column_to_fall_back_on():
    with pytest.raises(RewardError, match=r"reference_column is 'glod'.*Did you mean 'gold'"):
        under_verl(Verifier(reference_column="glod"))("d", "7", "7", {"gold": "4"})
    for name, right in (("gold", "4"), ("ground_truth", "7")):
        assert under_verl(Verifier(reference_column=name))("d", right, "7", {"gold": "4"})["score"] == 1


def served(reward, **row):
    async def ask():
        async with serving(reward) as client:
            remote = Tolerate(RemoteReward(client.url, protocol="native", retry_seconds=5), fallback=-9)
            return await asyncio.to_thread(call, remote, **row)

    return asyncio.run(ask())


def test_our_server_is_told_what_the_trainers_data_lacks():
    reward = Sum([Verifier(), Format()])
    assert served(reward, answer="4") == [2, 1]
    assert served(reward, answer=None) == [1, 1]
    assert served(Format(), answer="4", solution="four") == [1, 1]
    assert served(Verifier(reference_column="answer"), answer="4") == [1, 0]
    assert served(Verifier(reference_column="answer"), answer="4", solution="four") == [1, 0]
    for inside, row, problem in [
        (reward, {"gold": "4"}, "needs a reference"),
        (reward, {"answer": "4", "solution": "four"}, "several columns"),
        (Verifier(reference_column="gold"), {"answer": "4"}, "reference_column is 'gold'"),
    ]:
        with pytest.raises(RewardError, match=problem):
            served(inside, **row)


def test_a_request_by_hand_tells_a_missing_reference_from_a_null_one():
    async def ask(**fields):
        async with serving(Sum([Verifier(), Format()])) as client:
            return await client.post(
                {"samples": [{"prompt": "p", "completion": RIGHT, **fields}]}, "/v1/rewards"
            )

    assert asyncio.run(ask(reference=None))[1]["scores"][0]["score"] == 1
    status, reply = asyncio.run(ask())
    assert (status, "no sample has a 'reference'" in reply["error"]) == (400, True)


def with_own_reference(batch):
    return [replace(sample, reference="mine") for sample in batch]


@pytest.mark.parametrize("child", [Normalize(number), Rank(number), Sum([Normalize(number)])])
@pytest.mark.parametrize("change", [lambda batch: batch[:2], lambda batch: with_own_reference(batch[:2])])
def test_a_group_reward_is_refused_part_of_its_parents_group(child, change):
    with pytest.raises(RewardError, match="needs whole groups, but 'passes' passed on only some"):
        Passes(child, change).score(samples("1", "2", "3"))


def test_a_parent_may_pass_on_whole_groups_and_change_their_references():
    batch = samples("1", "3") + samples("5", "7", prompt="other")
    first_group = Passes(Normalize(number, scale=False), lambda batch: with_own_reference(batch[:2]))
    assert values(first_group, batch) == [-1, 1, -1, -1]
    with pytest.raises(RewardError, match="passed on only some"):
        Passes(Normalize(number, by="batch"), lambda batch: batch[:2]).score(batch)


def test_one_prompt_may_take_two_routes():
    batch = samples("7", "5", info={"task": "ranked"}) + samples("9", info={"task": "other"})
    assert values(Route("task", {"ranked": Rank(number)}, default=number), batch) == [1, 0, 9]


COUNT_FILES = """
import sys, threading
import rl_rewards
from rl_rewards import Reward, Sample, Sum, as_reward

class One(Reward):
    scope = "sample"
    async def evaluate(self, samples):
        return [1.0] * len(samples)

entered = set()
def note(frame, event, argument):
    if event == "call" and frame.f_code.co_filename.startswith(rl_rewards.__path__[0]):
        entered.add(frame.f_code.co_filename)

threading.setprofile(note)
sys.setprofile(note)
classes, functions = Sum([One(), One()]), Sum([as_reward(lambda _: 1), as_reward(lambda _: 1)])
batch = [Sample("p", "c")]
for call in (lambda: classes.score(batch), lambda: functions.score(batch), lambda: classes(["p"], ["c"])):
    call()
    entered.clear()
    call()
    print(len(entered))
"""


def test_a_warm_call_enters_few_files():
    counts = list(map(int, run(sys.executable, "-c", COUNT_FILES, check=True).stdout.split()))
    assert len(counts) == 3 and all(0 < count <= 10 for count in counts), counts


def test_our_combinations_import_nothing_of_the_tree_or_the_call():
    private = {"rl_rewards.core.tree", "rl_rewards.core.call", "rl_rewards.runtime.ranks"}
    imported = {
        alias.name
        for path in PACKAGE.glob("rewards/combine/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module in private
        for alias in node.names
    }
    assert imported == {"is_retry"} <= set(rl_rewards.__all__)
