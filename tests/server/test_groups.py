"""`--group-size`: whole groups from one-sample requests."""

import asyncio
import json
import random
from statistics import mean, stdev

import pytest

from rl_rewards import Log, Normalize, RemoteReward, Reward, Route, Sum, as_reward
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.server import groups
from rl_rewards.server.options import Options
from rl_rewards.server.service import Service
from tests.support.rewards import under_verl
from tests.support.server import Echo, asynchronous, rollouts, serving, until


def centred(echo):
    return Normalize(echo, scale=False)


async def send(client, question, *completions):
    """A request for each completion, in order, once the server has them all or has answered."""
    posts = []
    for completion in completions:
        before = client.service._awaited_samples
        posts.append(asyncio.create_task(client.post(rollouts((question, completion)))))
        await until(lambda: client.service._awaited_samples != before or posts[-1].done())  # noqa: B023
    return posts


async def hang_up(client, post):
    before = client.service._awaited_samples
    post.cancel()
    await until(lambda: client.service._awaited_samples < before)


async def rewards(posts):
    return [reply["rewards"][0] for _, reply in await asyncio.gather(*posts)]


def is_empty(client):
    return not any(s._filling or s._disconnected or s._scoring for s in client.service._collectors.values())


@asynchronous
async def test_shuffled_samples_get_their_groups_z_scores_and_one_record_each(tmp_path):
    choices = random.Random(0)
    groups = {f"q{n}": [0, 3, *choices.choices(range(4), k=2)] for n in range(30)}
    rows = [(question, value) for question, group in groups.items() for value in group]
    choices.shuffle(rows)
    async with serving(Log(Normalize(Echo()), tmp_path / "log.jsonl"), group_size=4) as client:
        replies = await asyncio.gather(*(client.post(rollouts(row)) for row in rows))
        assert is_empty(client)
    expected = [(value - mean(groups[question])) / stdev(groups[question]) for question, value in rows]
    assert [reply["rewards"][0] for _, reply in replies] == pytest.approx(expected)
    assert [reply["scores"][0] for _, reply in replies] == [value for _, value in rows]
    records = [json.loads(line) for file in tmp_path.glob("*.jsonl") for line in file.open()]
    assert (len(records), len({record["group"] for record in records})) == (120, 30)


@asynchronous
async def test_a_score_does_not_depend_on_the_order_of_arrival():
    class Place(Reward):
        scope = "group"

        async def evaluate(self, samples):
            return range(len(samples))

    async with serving(Place(), group_size=3) as client:
        forwards = await rewards(await send(client, "q", 1, 2, 3))
        assert await rewards(await send(client, "q", 3, 2, 1)) == forwards[::-1]


@asynchronous
async def test_a_request_may_bring_parts_of_several_groups():
    async with serving(centred(Echo()), group_size=2) as client:
        bodies = rollouts(("a", 1), ("b", 10), ("c", 2), ("c", 8)), rollouts(("b", 30), ("a", 5)), rollouts()
        assert await asyncio.gather(*map(client.rewards, bodies)) == [[-2, -10, -3, 3], [10, 2], []]


@asynchronous
async def test_one_prompt_with_two_references_or_routes_is_two_groups():
    def request(value, reference, task):
        sample = {"prompt": "q", "completion": str(value), "reference": reference, "info": {"task": task}}
        return client.post({"samples": [sample]}, "/v1/rewards")

    rows = [(1, "x", "a"), (10, "y", "a"), (100, "x", "b"), (3, "x", "a"), (30, "y", "a"), (300, "x", "b")]
    async with serving(centred(Route("task", {"a": Echo(), "b": Echo()})), group_size=2) as client:
        replies = await asyncio.gather(*(request(*row) for row in rows))
    assert [reply["scores"][0]["score"] for _, reply in replies] == [-1, -10, -100, 1, 10, 100]


@asynchronous
async def test_a_retry_is_no_further_sibling_but_equal_text_is():
    echo = Echo()
    async with serving(centred(echo), group_size=4) as client:
        first, twin = await send(client, "q", 1, 1)
        for _ in range(3):
            await hang_up(client, first)
            (first,) = await send(client, "q", 1)
        (third,) = await send(client, "q", 2)
        assert not echo.seen
        assert await rewards([first, twin, third, *await send(client, "q", 8)]) == [-2, -2, -1, 5]
        assert is_empty(client)


@pytest.mark.parametrize("finished_meanwhile", [False, True])
@asynchronous
async def test_retries_of_a_whole_group_get_its_one_scoring(finished_meanwhile):
    echo = Echo()
    echo.gate.clear()
    async with serving(centred(echo), group_size=3) as client:
        *twins, last = await send(client, "q", 1, 1, 7)
        for twin in twins:
            await hang_up(client, twin)
        if finished_meanwhile:
            echo.gate.set()
            await last
        twins = await send(client, "q", 1, 1)
        echo.gate.set()
        assert await rewards([*twins, last]) == [-2, -2, 4]
        assert (len(echo.seen), is_empty(client)) == (3, True)


@asynchronous
async def test_siblings_do_not_wait_long_for_a_closed_connection(monkeypatch):
    monkeypatch.setattr(groups, "_KEEP_WHILE_FILLING_SECONDS", 1)
    async with serving(centred(Echo()), group_size=2) as client:
        await hang_up(client, *await send(client, "q", 1))
        assert await client.rewards(rollouts(("q", 5))) == [2]
        assert await client.rewards(rollouts(("q", 1))) == [-2]
        assert is_empty(client)


@pytest.mark.parametrize("long_ago", [False, True])
@asynchronous
async def test_a_client_that_is_gone_stays_out_of_the_next_group(monkeypatch, long_ago):
    monkeypatch.setattr(groups, "_KEEP_WHILE_FILLING_SECONDS", 0.05 if long_ago else 100)
    async with serving(centred(Echo()), group_size=2) as client:
        await hang_up(client, *await send(client, "q", 100))
        await until(lambda: is_empty(client) or not long_ago)
        assert await rewards(await send(client, "q", 1, 5)) == [-2, 2]
        assert is_empty(client)


@asynchronous
async def test_one_failure_fails_its_group_and_the_retries_make_it_again():
    down = {"7"}
    flaky = as_reward(lambda sample: None + 1 if sample.completion in down else float(sample.completion))
    async with serving(centred(flaky), group_size=3) as client:
        replies = await asyncio.gather(*await send(client, "q", 1, 1, 7))
        assert [status for status, _ in replies] == [503] * 3
        assert is_empty(client)
        down.clear()
        assert await rewards(await send(client, "q", 7, 1, 1)) == [4, -2, -2]


@asynchronous
async def test_a_group_that_never_fills_fails_with_the_cause_and_leaves_nothing():
    echo = Echo()
    async with serving(centred(echo), group_size=3, group_timeout=1) as client:
        native = client.post({"samples": [{"prompt": "p", "completion": "1"}]}, "/v1/rewards")
        (status, reply), (_, scores) = await asyncio.gather(client.post(rollouts(("q", 1), ("q", 2))), native)
        assert (status, scores["scores"][0]["status"]) == (503, "failed")
        assert "only 2 of a group's 3 samples came within --group-timeout 1 s" in reply["error"]
        assert "only 1 of a group's 3" in scores["scores"][0]["reason"]
        assert (echo.seen, is_empty(client), client.service._awaited_samples) == ([], True, 0)


@asynchronous
async def test_stopping_does_not_wait_for_siblings_that_cannot_come():
    async with serving(centred(Echo()), group_size=2) as client:
        (post,) = await send(client, "q", 1)
        client.service.stop()
        assert "before the server was stopped" in (await post)[1]["error"]


@asynchronous
async def test_samples_with_no_prompt_are_not_taken_for_siblings():
    async with serving(centred(Echo()), group_size=2) as client:
        status, reply = await client.post({"query": ["1", "2"]})
    assert (status, "by the prompt" in reply["error"]) == (400, True)


@pytest.mark.parametrize(("options", "cause"), [({"by": "batch"}, "whole batch"), ({"group_size": 4}, "=4")])
def test_a_reward_that_wants_other_groups_is_refused_at_the_start(options, cause):
    with pytest.raises(UsageError, match=cause):
        Service(Sum([Normalize(Echo(), **options)]), Options(group_size=6))


@asynchronous
async def test_verls_workers_get_groups_with_more_prompts_open_than_max_in_flight():
    async with serving(centred(Echo()), group_size=3) as client:
        remotes = [RemoteReward(client.url, protocol="native", max_in_flight=2) for _ in range(2)]
        workers = [under_verl(remote, asynchronous=True) for remote in remotes]
        rows = [(f"q{n}", value) for value in (1, 1, 7) for n in range(15)]
        results = await asyncio.gather(
            *(workers[n % 2]("math", str(value), "1", {"prompt": q}) for n, (q, value) in enumerate(rows))
        )
        for remote in remotes:
            remote.close()
    assert [result["score"] for result in results] == [value - 3 for _, value in rows]


@asynchronous
async def test_verl_hears_why_a_group_never_filled():
    async with serving(centred(Echo()), group_size=2, group_timeout=0.05) as client:
        with (
            RemoteReward(client.url, protocol="native") as remote,
            pytest.raises(RewardError, match="only 1"),
        ):
            await under_verl(remote, asynchronous=True)("math", "1", "1", {"prompt": "q"})
