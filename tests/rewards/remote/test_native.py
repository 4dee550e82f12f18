import asyncio

import pytest

from rl_rewards import Gate, Normalize, RemoteReward, Sample, Score, as_reward
from rl_rewards.errors import UsageError
from tests.support.rewards import samples
from tests.support.server import Echo, asynchronous, serving
from tests.support.stalls import deep_call


@pytest.mark.parametrize("depth", [600, 980, 20_000])
def test_endless_nesting_harms_no_other_sample(depth):
    batch = samples(deep_call(60), deep_call(depth), "mate")
    batch.append(Sample("p", "c", info={"column": deep_call(depth)}))

    async def score():
        async with serving(
            as_reward(lambda sample: Score(len(sample.tool_calls), reason=sample.text))
        ) as server:
            with RemoteReward(server.url, "native", retry_seconds=0) as reward:
                return await reward.ascore(batch)

    *scores, bad_column = asyncio.run(score())
    assert [score.value for score in scores] == [1, 0, 0]
    assert [score.reason for score in scores] == [sample.text for sample in batch[:3]]
    assert bad_column.status == "failed" and "nested more than 100" in bad_column.reason


@asynchronous
async def test_only_a_reward_that_compares_samples_refuses_one_ranks_share():
    body = {"samples": [{"prompt": "p", "completion": text} for text in "13"], "split_by": "2 ranks"}
    per_call = Echo()
    per_call.scope = "call"
    async with serving(per_call) as server:
        assert (await server.post(body, "/v1/rewards"))[0] == 200
        status, reply = await server.post({**body, "split_by": 2}, "/v1/rewards")
        assert status == 400 and "split_by must be" in reply["error"]
    async with serving(Normalize(Echo(), by="batch")) as server:
        status, reply = await server.post(body, "/v1/rewards")
        assert status == 400 and "trainer's side" in reply["error"] and "--group-size" not in reply["error"]


@asynchronous
async def test_a_served_normalize_is_refused_behind_a_gate_or_a_protocol_that_splits_groups():
    batch = samples("0", "1", "1", "3")
    async with serving(Normalize(Echo())) as server:
        is_positive = as_reward(lambda sample: sample.completion != "0")
        with (
            Gate(is_positive, RemoteReward(server.url, "native"), otherwise=0) as gated,
            pytest.raises(UsageError, match="split by Gate"),
        ):
            await gated.ascore(batch)
        with RemoteReward(server.url) as batched, pytest.raises(UsageError, match="protocol='native'"):
            await batched.ascore(batch)
