"""Each reward gets what its scope promises, whoever else is calling."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_rewards import Cascade, Gate, RayPool, Reward, RewardError, Route, Sample, Sum, Traits
from rl_rewards.trainers import openrlhf_reward_func, ppo_reward_model, verl_compute_score
from tests.support.docs import examples
from tests.support.rewards import Rank, characters, number, samples, under_verl, values
from tests.support.server import Echo, rollouts, serving


def from_the_docs(name):
    names = {"Reward": Reward}
    exec(
        next(example.code for example in examples("reference/custom.md") if f"class {name}" in example.code),
        names,
    )
    return names[name]


@pytest.fixture(scope="module")
def unique():
    """The docs' `Unique`, with the scope that a class gets by default."""
    return type("Unique", (from_the_docs("Unique"),), {"scope": "call"})


def test_the_docs_best_passes_on_each_outcome_and_fails_no_batch_mate():
    scores = from_the_docs("Best")([number, characters]).score(
        Sample(f"prompt {n}", text) for n, text in enumerate(["7", "skip", "boom"])
    )
    assert [(score.status, score.value) for score in scores] == [("ok", 7), ("ok", 4), ("failed", None)]


def test_a_call_is_not_merged_with_other_callers(unique):
    compute_score = under_verl(unique())
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: compute_score("d", "same")["score"], range(4))) == [1.0] * 4


def test_nor_is_one_that_setup_makes(unique):
    class Late(Reward):
        scope = "sample"

        def setup(self):
            self.inner = unique()

        async def evaluate(self, batch):
            return await self.inner.ascore(batch)

    compute_score = under_verl(Sum([Late()]), asynchronous=True)

    async def call():
        return await asyncio.gather(*(compute_score("d", "same") for _ in range(4)))

    assert [result["score"] for result in asyncio.run(call())] == [1.0] * 4


@pytest.mark.parametrize("parent", [Rank, lambda inner: Route("task", {"a": inner})])
def test_what_needs_the_whole_batch_is_refused_a_share_of_it(parent):
    inner = Rank(number)
    inner.traits = Traits(group_size="batch")
    with pytest.raises(RewardError, match="cannot sit inside"):
        parent(inner).start()


def test_its_neighbour_in_a_sum_is_still_merged(unique):
    echo = Echo()
    compute_score = under_verl(Sum([unique(), echo]), asynchronous=True)

    async def call():
        return await asyncio.gather(*(compute_score("d", "2") for _ in range(100)))

    assert [result["score"] for result in asyncio.run(call())] == [3.0] * 100
    assert len(echo.batches) < 20


def test_the_server_keeps_each_request_whole_and_says_so(unique):
    async def call():
        async with serving(unique()) as client:
            bodies = [rollouts(("q", "a"), ("q", "a")), rollouts(("q", "a"))]
            rewards = await asyncio.gather(*map(client.rewards, bodies))
            return rewards, (await client.post({"samples": []}, "/v1/rewards"))[1]["whole_batch"]

    assert asyncio.run(call()) == ([[0.5, 0.5], [1.0]], True)


def mixed(completions="312546", prompts="ababab"):
    return [Sample(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]


def test_each_group_is_given_whole_and_once_and_its_child_gets_them_together():
    reward = Rank(echo := Echo())
    assert values(reward, mixed()) == [1, 0, 0, 1, 2, 2]
    assert reward.groups == [["3", "2", "4"], ["1", "5", "6"]]
    assert len(echo.batches) == 1


def test_a_group_that_fails_leaves_the_others():
    scores = Rank(Echo()).score(mixed("31x546"))
    assert [score.status for score in scores] == ["failed", "ok"] * 3


@pytest.mark.parametrize(("size", "ranks"), [(2, [1, 0, 0, 1, 0, 0]), ("batch", [2, 0, 1, 4, 3, 5])])
def test_group_size_splits_or_joins_groups(size, ranks):
    reward = Rank(number)
    reward.traits = Traits(group_size=size)
    assert values(reward, mixed()) == ranks


def test_a_route_may_hold_it():
    reward = Route("task", {"ranked": Rank(number)}, default=number)
    batch = samples("7", "5", info={"task": "ranked"}) + samples("9", prompt="other", info={"task": "x"})
    assert values(reward, batch) == [1, 0, 9]


@pytest.mark.parametrize(
    "caller",
    [
        lambda reward: Gate(number, reward, 0),
        lambda reward: Cascade([number, reward]),
        lambda reward: RayPool(reward, 2),
        lambda reward: ppo_reward_model(reward, None),
        verl_compute_score,
        openrlhf_reward_func,
    ],
)
def test_it_is_refused_where_a_group_cannot_be_had(caller):
    with pytest.raises(RewardError, match="Rank needs whole groups"):
        caller(Sum([Rank(number)]))


def test_the_server_gives_it_a_requests_groups_and_refuses_a_lone_sample():
    async def call():
        async with serving(Rank(number)) as client:
            whole = await client.rewards(rollouts(("a", 5), ("a", 2), ("b", 1), ("b", 3)))
            return whole, await client.post(rollouts(("a", 5)))

    whole, (status, reply) = asyncio.run(call())
    assert (whole, status) == ([1, 0, 0, 1], 400)
    assert "Rank needs whole groups in one request" in reply["error"]
