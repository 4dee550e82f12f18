"""A user's combination gets all that ours get."""

import multiprocessing
import os
import pickle
import sys
from collections import namedtuple
from dataclasses import dataclass, replace
from functools import cached_property

import pytest

from rl_rewards import (
    Judge,
    Length,
    Normalize,
    Reward,
    RewardError,
    RewardModel,
    Route,
    Sample,
    Score,
    Sum,
    Tolerate,
    Traits,
    Verifier,
    as_reward,
)
from rl_rewards.core.groups import digest, group_key
from rl_rewards.core.tree import Tree
from rl_rewards.diagnostics.unwrap import unwrap
from rl_rewards.trainers import openrlhf_reward_func, verl_compute_score
from tests.support.commands import run
from tests.support.rewards import Best, Resource, Slow, number, samples, values
from tests.support.server import rollouts

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Term:
    reward: Reward
    weight: float


class Holder(Reward):
    def __init__(self, held):
        self.held = held

    async def evaluate(self, batch):
        return [0.0] * len(batch)


@pytest.mark.parametrize(
    "hold",
    [
        lambda child: child,
        lambda child: [child],
        lambda child: {"a": (child, 0.5)},
        lambda child: {"tasks": [{"reward": child}]},
        lambda child: Pair(None, child),
        lambda child: {child},
        lambda child: [Term(child, 2)],
        lambda child: [*(Holder(None) for _ in range(40)), child],
    ],
)
def test_children_are_started_and_closed_wherever_they_are_held(hold):
    events = []
    with Holder(hold(Resource(events))):
        assert events == ["setup"]
    assert events == ["setup", "teardown"]


def test_a_child_may_be_a_class_attribute_or_made_in_setup_or_know_its_parent():
    events = []

    class Parent(Holder):
        shared = Resource(events)

        def setup(self):
            self.late = Resource(events)

    parent = Parent(Resource(events))
    parent.held.parent = parent
    with parent:
        assert values(parent, samples("a")) == [0]
    assert events == ["setup"] * 3 + ["teardown"] * 3


def test_a_parent_may_start_a_child_that_knows_it_and_is_set_up_before_it():
    events = []

    class Parent(Holder):
        def setup(self):
            events.append("parent")
            self.held.start()

    for use in (Parent.start, lambda parent: parent.score(samples("a"))):
        parent = Parent(Resource(events))
        parent.held.parent = parent
        use(parent)
    assert events == ["parent", "setup"] * 2


def test_a_list_of_all_instances_makes_no_children():
    everyone = []
    everyone += [Holder(everyone) for _ in range(12)]
    assert Tree(everyone[0]).children == []


def test_a_childs_column_is_its_own_and_its_parent_may_supply_it():
    class Own(Holder):
        async def evaluate(self, batch):
            supplied = [replace(s, info={"gold": s.reference}) for s in batch]
            return await self.held.ascore(supplied)

    reward = Own(Verifier(reference_column="gold"))
    for other in ({}, {"gold": ["5", "5"]}):
        assert reward(prompts=["p"] * 2, completions=["4", "5"], answer=["4"] * 2, **other) == [1, 0]
    with pytest.raises(RewardError, match="reference_column is 'gold'"):
        Best([reward.held])(prompts=["p"], completions=["4"], answer=["4"])


def test_it_pickles_after_use():
    reward = Best([Verifier(), number])
    assert reward(prompts=["p"], completions=["3"], answer=["4"]) == [3]
    assert pickle.loads(pickle.dumps(reward))(prompts=["p"], completions=["0"], answer=["0"]) == [1]


def test_a_forked_child_loads_for_itself_and_leaves_its_parents_alone():
    class Loaded(Reward):
        @cached_property
        def process(self):
            return os.getpid()

        async def evaluate(self, batch):
            return [self.process == os.getpid()] * len(batch)

    reward = Best([Loaded()])
    compute_score = verl_compute_score(reward)
    assert compute_score("d", "a")["score"] == 1
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(7 * int(compute_score("d", "a")["score"]))
    )
    child.start()
    child.join(60)
    assert (child.exitcode, values(reward, samples("a"))) == (7, [1])


def test_a_missing_reference_or_prompt_is_an_error():
    reward = Tolerate(Best([Verifier()]))
    with pytest.raises(RewardError, match="needs a reference, but no column"):
        reward(prompts=["p"], completions=["4"])
    with pytest.raises(RewardError, match="several columns could be the reference"):
        reward(prompts=["p"], completions=["4"], answer=["4"], label=["4"])
    with pytest.raises(RewardError, match="`labels` is missing"):
        openrlhf_reward_func(reward)(*rollouts(("q", "4")).values())
    with pytest.raises(RewardError, match="needs the prompt"):
        verl_compute_score(Best([Judge("any", url="http://127.0.0.1:9")]))("d", "4", "4")


def test_a_combination_may_supply_the_reference_itself():
    class AgreesWithFirst(Reward):
        verifier = Verifier()

        async def evaluate(self, batch):
            first = batch[0].completion
            return await self.verifier.ascore(
                Sample(s.prompt, s.completion, first, info=s.info) for s in batch
            )

    assert AgreesWithFirst()(prompts=["p"] * 3, completions=["4", "4.0", "5"]) == [1, 1, 0]


@pytest.mark.parametrize(
    ("inside", "reason"),
    [(Normalize(number), "Normalize needs whole groups"), (RewardModel("any", colocate=True), "colocate")],
)
def test_the_trainers_guards_see_inside_it(inside, reason):
    with pytest.raises(RewardError, match=reason):
        verl_compute_score(Best([inside]))


def test_a_normalize_that_setup_makes_is_refused_at_the_first_call():
    class Late(Reward):
        def setup(self):
            self.inner = Normalize(number)

        async def evaluate(self, batch):
            return await self.inner.ascore(batch)

    with pytest.raises(RewardError, match="Normalize needs whole groups, and verl"):
        verl_compute_score(Late())("d", "1")


def test_a_normalize_that_cannot_be_found_is_refused_a_lone_sample():
    hidden = Normalize(number)

    @as_reward
    async def closure(sample):
        return (await hidden.ascore([sample]))[0]

    with pytest.raises(RewardError, match="Normalize needs whole groups, and verl"):
        verl_compute_score(closure)("d", "1")


def test_a_users_gate_can_declare_that_it_divides():
    class Some(Holder):
        traits = Traits(divides="groups")

    with pytest.raises(RewardError, match="cannot sit inside Some"):
        Some(Normalize(number)).start()


def test_an_audit_looks_through_what_a_user_declares():
    class Clipped(Holder):
        @property
        def traits(self):
            return Traits(audited_as=self.held)

    reward = Best(Pair(Clipped(number), Normalize(number)))
    assert values(unwrap(Tree(reward)), samples("-7", "-5")) == [-7, -5]
    assert values(reward, samples("-7")) == [0]


def test_attributes_that_meant_something_else_keep_working():
    reward = Holder(list(range(10**6)))
    reward.traits, reward.prefill, reward.scope = ["kind", "brief"], 3, "everything"
    with pytest.warns(UserWarning, match="taken as 'call'"):
        assert values(reward, samples("a")) == [0]
    reward.scope = "groups"
    with pytest.raises(RewardError, match="Did you mean 'group'"):
        reward.start()


@pytest.mark.parametrize(
    "wrong", [{"parts": "style"}, {"columns": "task"}, {"group_size": 0}, {"divides": 1}]
)
def test_a_wrong_trait_is_named(wrong):
    with pytest.raises(RewardError, match=next(iter(wrong))):
        Traits(**wrong)


def test_prefill_goes_to_the_rewards_inside_unless_the_caller_showed_one():
    outer, inner = Slow(lambda _: 0), Slow(lambda _: 0)
    reward = Sum([Best([outer]), Sum([inner], prefill="[THINK]")], prefill="<think>")
    reward.score([Sample("p", "c"), Sample("p", "c", prefill="")])
    assert [[sample.prefill for sample in part.seen] for part in (outer, inner)] == [
        ["<think>", ""],
        ["[THINK]", ""],
    ]


@as_reward
def with_parts(sample):
    return Score(1, parts={name: Score(len(name)) for name in sample.completion.split()})


def test_a_users_parts_reach_trl_and_their_keys_stay():
    reward, metrics = Sum({"mine": as_reward(with_parts.function)}, name="r"), [{}, {}]
    reward(prompts=["p", "p"], completions=["a bb", "a"], log_metric=metrics[0].__setitem__)
    reward(prompts=["p"], completions=["a"], log_metric=metrics[1].__setitem__)
    assert (metrics[0]["rewards/r/parts/mine/a"], metrics[0]["rewards/r/parts/mine/bb"]) == (1, 2)
    assert list(metrics[0]) == list(metrics[1])


def test_the_first_reply_fixes_the_keys_of_undeclared_parts(caplog):
    compute_score = verl_compute_score(with_parts)
    assert compute_score("d", "a score") == {"score": 1, "a": 1, "parts/score": 5}
    assert compute_score("d", "a late") == {"score": 1, "a": 1, "parts/score": 0}
    assert "not logged: late" in caplog.text
    reply = openrlhf_reward_func(Best([with_parts]))(*rollouts(("q", "a"), ("q", "bb")).values())
    assert reply["extra_logs"] == {"a": [1, 0], "bb": [0, 2]}


def test_declared_parts_are_there_from_the_start():
    reward = Sum({"mine": as_reward(with_parts.function, parts=["a", "bb"])})
    reward_func = openrlhf_reward_func(reward, scores_from="mine/bb")
    assert reward_func(*rollouts(("q", "a")).values())["extra_logs"] == {
        "mine": [1],
        "mine/a": [1],
        "mine/bb": [0],
    }
    assert reward_func(*rollouts(("q", "bb")).values())["scores"] == [2]


def test_the_raw_value_is_the_trees_without_normalize():
    batch = samples("1", "3")
    nested = Tolerate(Sum({"n": Normalize(number), "x": number}, {"n": 2}))
    assert [score.raw_value for score in Best([nested]).score(batch)] == [3, 9]
    assert [score.raw_value for score in Sum({"raw": number}, {"raw": 10}).score(batch)] == [10, 30]


def test_a_dotted_name_works_wherever_a_column_is_named():
    by_level = Route("extra_info.level", {1: Verifier(reference_column="reward_model.ground_truth")}, number)
    columns = {"extra_info": [{"level": 1}, {"level": 2}], "reward_model": [{"ground_truth": "4"}, None]}
    assert by_level(prompts=["a", "b"], completions=["4", "7"], **columns) == [1, 7]
    compute_score = verl_compute_score(by_level)
    assert compute_score("d", "4", "4", {"level": 1}) == {"score": 1, "1": 1, "default": 0}
    rows = [{"prompt": "q", "extra_info": {"level": 1}, "reward_model": {"ground_truth": "4"}}]
    assert openrlhf_reward_func(by_level, references=rows)(*rollouts(("q", "4")).values())["rewards"] == [1]
    with pytest.raises(RewardError, match=r"reference_column is 'reward_model\.ground_truth'"):
        by_level(prompts=["a"], completions=["4"], extra_info=[{"level": 1}], reward_model=[{}])


def test_a_child_of_a_users_combination_is_told_when_it_lacks_token_ids():
    with pytest.raises(RewardError, match="set `tokenizer`"):
        Best([Length(10)]).score(samples("a"))


KEYS = """
import dataclasses
from rl_rewards import Sample
from rl_rewards.core.groups import group_key

@dataclasses.dataclass
class Task:
    tags: set

class Plain:
    def __init__(self):
        self.words, self.me = {"x", "y", "z"}, self

for reference in ({"a", "b", "c", 1}, {1: 2, "a": {("b", "c")}}, Task({"a", "b", "c"}), Plain(), group_key):
    print(group_key(Sample("p", "c", reference)))
"""


def test_group_keys_are_the_same_in_every_process():
    printed = {
        run(sys.executable, "-c", KEYS, env={"PYTHONHASHSEED": seed}, check=True).stdout for seed in "123"
    }
    assert len(printed) == 1
    assert len(set(printed.pop().split())) == 5


def test_group_keys_tell_contents_apart():
    @dataclass(repr=False)
    class Task:
        level: int

    assert digest(Task(1)) == digest(Task(1)) != digest(Task(2))
    assert group_key(Sample("p", "a", {1, 2})) != group_key(Sample("p", "a", {1, 3}))
