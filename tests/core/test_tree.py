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
from rl_rewards.core.groups import digest
from rl_rewards.core.tree import build
from rl_rewards.diagnostics.unwrap import unwrap
from rl_rewards.trainers import openrlhf_reward_func
from tests.support.commands import run
from tests.support.rewards import Best, Resource, Slow, number, samples, under_verl, values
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
        lambda child: [*range(10_000), child],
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
    assert build(everyone[0]).children == ()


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
    compute_score = under_verl(reward)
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
        under_verl(Best([Judge("any", url="http://127.0.0.1:9")]))("d", "4", "4")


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
        under_verl(Best([inside]))


def test_a_normalize_that_setup_makes_is_refused_at_the_first_call():
    class Late(Reward):
        def setup(self):
            self.inner = Normalize(number)

        async def evaluate(self, batch):
            return await self.inner.ascore(batch)

    with pytest.raises(RewardError, match="Normalize needs whole groups, and verl"):
        under_verl(Late())("d", "1")


def test_a_child_that_cannot_be_found_is_refused_if_it_syncs_ranks():
    for hidden, need in ((Normalize(number), "whole groups"), (RewardModel("any", colocate=True), "GPU")):

        async def closure(sample, hidden=hidden):
            return (await hidden.ascore([sample]))[0]

        with pytest.raises(RewardError, match=f"{need}.*Keep it in an attribute"):
            Tolerate(as_reward(closure), fallback=0).score(samples("1"))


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
    assert values(unwrap(build(reward)).reward, samples("-7", "-5")) == [-7, -5]
    assert values(reward, samples("-7")) == [0]


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("scope", "batch", "Choose from: call, group, sample"),
        ("scope", "groups", "Did you mean 'group'"),
        ("traits", {"needs_reference": True}, r"traits = Traits\("),
        ("prefill", 3, "that setting is text"),
    ],
)
def test_a_wrong_declaration_is_refused_before_anything_loads(name, value, fix):
    events = []
    reward = Resource(events)
    setattr(reward, name, value)
    for use in (reward.validate, reward.start, lambda: reward.score(samples("a")), lambda: Sum([reward])):
        with pytest.raises(RewardError, match=fix):
            use()
    assert events == []


@pytest.mark.parametrize(
    "wrong", [{"parts": "style"}, {"columns": "task"}, {"group_size": 0}, {"divides": 1}]
)
def test_a_wrong_trait_is_named(wrong):
    with pytest.raises(RewardError, match=next(iter(wrong))):
        Traits(**wrong)


def test_prefill_goes_to_the_rewards_inside_unless_the_caller_showed_one():
    inner = Slow(lambda _: 0)
    Sum([Best([inner])], prefill="<think>").score([Sample("p", "c"), Sample("p", "c", prefill="")])
    assert [sample.prefill for sample in inner.seen] == ["<think>", ""]


def test_two_prefills_on_one_path_are_refused():
    Sum([Verifier(prefill="<think>")], prefill="<think>")
    with pytest.raises(RewardError, match="keep one of the two"):
        Sum([Best([Verifier(prefill="")])], prefill="<think>")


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
    compute_score = under_verl(with_parts)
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
    compute_score = under_verl(by_level)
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
from rl_rewards.core.groups import digest

@dataclasses.dataclass
class Task:
    tags: set

class Plain:
    def __init__(self):
        self.words, self.me = {"x", "y", "z"}, self

for reference in ({"a", "b", "c", 1}, {1: 2, "a": {("b", "c")}}, Task({"a", "b", "c"}), Plain(), digest):
    print(Sample("p", "c", reference).group_key)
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
    assert Sample("p", "a", {1, 2}).group_key != Sample("p", "a", {1, 3}).group_key


def test_a_shared_child_that_another_parent_closed_is_set_up_again():
    events = []
    shared = Resource(events)
    with Sum([shared]) as kept:
        with Sum([shared]):
            pass
        assert values(kept, samples("a")) == [1]
    assert events == ["setup", "teardown", "setup", "teardown"]


def test_the_first_call_starts_the_whole_tree_and_the_scope_is_read_once():
    events = []
    reward = Route("task", {"used": number, "unused": Resource(events)})
    reward.score(samples("1", info={"task": "used"}))
    assert events == ["setup"]
    reward.scope = "batch"
    assert values(reward, samples("1", info={"task": "used"})) == [1]
    reward.close()
    with pytest.raises(RewardError, match="scope='batch'"):
        reward.start()


def test_a_setup_that_scores_with_its_own_reward_is_refused_and_does_not_hang():
    class WarmsUp(Holder):
        def setup(self):
            self.score(samples("a"))

    with pytest.raises(RewardError, match="cannot start or score itself"):
        WarmsUp(None).start()


def test_counters_are_read_at_each_step():
    class Counting(Holder):
        @property
        def traits(self):
            return Traits(counters={"samples": self.held})

        async def evaluate(self, batch):
            self.held += len(batch)
            return [0] * len(batch)

    reward, metrics = Counting(0), {}
    for count in (2, 3):
        reward(prompts=["p"] * count, completions=["c"] * count, log_metric=metrics.__setitem__)
        assert metrics["rewards/counting/usage/samples"] == count
