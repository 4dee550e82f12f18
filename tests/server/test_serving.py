"""Batching, retries, limits, metrics and the token."""

import asyncio
import json
import logging
import pickle

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rl_rewards import Log, RemoteReward, RewardModel, Route, Sample, Sum, Tolerate, as_reward
from rl_rewards.errors import UsageError
from rl_rewards.rewards.combine.base import Wrapper
from rl_rewards.server.options import Options, check_access_settings
from rl_rewards.server.service import Service
from tests.support import fake_servers
from tests.support.server import Echo, asynchronous, rollouts, serving, until


async def metrics(client):
    families = text_string_to_metric_families((await client.get("/metrics"))[1])
    return {
        (s.name.removeprefix("rl_rewards_"), *s.labels.values()): s.value for f in families for s in f.samples
    }


async def all_at_once(client, echo, bodies, path="/get_reward"):
    """Post while the reward is busy, so that the bodies meet in the queue. Gives their replies."""
    echo.gate.clear()
    blockers = []
    for number in range(2):
        sample = {"prompt": f"busy {number}", "completion": "0", "info": {"task": "echo"}}
        blockers.append(asyncio.create_task(client.post({"samples": [sample]}, "/v1/rewards")))
        await until(lambda: len(echo.batches) == len(blockers))
    replies = asyncio.gather(*(client.post(body, path) for body in bodies))
    await until(lambda: client.service._awaited_samples >= 2 + len(bodies))
    echo.gate.set()
    await asyncio.gather(*blockers)
    return await replies


@asynchronous
async def test_concurrent_requests_are_scored_together():
    echo = Echo()
    async with serving(echo, max_batch=50) as client:
        replies = await all_at_once(client, echo, [rollouts((f"q{n % 7}", n)) for n in range(200)])
    assert [reply["rewards"] for _, reply in replies] == [[n] for n in range(200)]
    assert len(echo.seen) == 202
    assert len(echo.batches) < 20
    assert max(map(len, echo.batches)) <= 50


@pytest.mark.parametrize("fallback", [None, -1])
@asynchronous
async def test_a_sample_that_sinks_its_batch_fails_only_its_own_request(fallback):
    echo = Echo()
    async with serving(Tolerate(Sum([echo]), fallback)) as client:
        replies = await all_at_once(client, echo, [rollouts(("q", text)) for text in ("1", "oops", "3")])
    assert [reply.get("rewards") for _, reply in replies] == [[1], fallback and [fallback], [3]]


@asynchronous
async def test_a_batch_that_sank_in_another_process_fails_only_the_bad_request():
    class Elsewhere(Wrapper):
        async def evaluate(self, samples):
            return pickle.loads(pickle.dumps(await self.reward.ascore(samples)))

    echo = Echo()
    async with serving(Elsewhere(echo)) as client:
        replies = await all_at_once(client, echo, [rollouts(("q", text)) for text in ("1", "oops", "3")])
    assert [reply.get("rewards") for _, reply in replies] == [[1], None, [3]]


@asynchronous
async def test_an_outage_that_the_client_gave_up_on_is_not_waited_out_again():
    echo = Echo()
    with fake_servers.serving(lambda _: fake_servers.error(429)) as busy:
        async with serving(Sum([echo, RemoteReward(busy.url, retry_seconds=0)])) as client:
            replies = await all_at_once(client, echo, [rollouts(("q", number)) for number in (1, 2, 3)])
    assert [status for status, _ in replies] == [503] * 3
    assert len(echo.seen) == 2 + 3


@asynchronous
async def test_a_usage_error_in_a_batch_stays_with_its_request():
    echo = Echo()
    infos = [{"task": "echo"}, {"task": "other"}, {"task": "echo"}]
    bodies = [{"samples": [{"prompt": "q", "completion": str(n), "info": i}]} for n, i in enumerate(infos)]
    async with serving(Route("task", {"echo": echo})) as client:
        replies = await all_at_once(client, echo, bodies, "/v1/rewards")
    assert [status for status, _ in replies] == [200, 400, 200]


@asynchronous
async def test_groups_of_different_requests_are_not_mixed():
    echo = Echo()
    groups = [["skip"], ["1"], ["skip", "2"]]
    bodies = [{"samples": [{"prompt": "q", "completion": c, "group": 0} for c in group]} for group in groups]
    async with serving(echo) as client:
        replies = await all_at_once(client, echo, bodies, "/v1/rewards")
    assert [status for status, _ in replies] == [200, 200, 400]
    assert "skipped only part of the group" in replies[2][1]["error"]


@asynchronous
async def test_stuck_requests_do_not_hold_up_the_others():
    started = []

    @as_reward
    async def stalling(sample):
        started.append(sample)
        await asyncio.sleep(float(sample.completion))
        return 1

    async with serving(stalling) as client:
        stuck = []
        for number in range(2):
            stuck.append(asyncio.create_task(client.post(rollouts((number, 100)))))
            await until(lambda: len(started) == len(stuck))
        assert await client.rewards(rollouts(("q", 0))) == [1]
        assert not any(task.done() for task in stuck)
        for task in stuck:
            task.cancel()


@pytest.mark.parametrize("finished_meanwhile", [False, True])
@asynchronous
async def test_a_retry_after_a_timeout_gets_the_first_trys_work(finished_meanwhile, tmp_path):
    echo, body = Echo(), rollouts(("q", 7))
    echo.gate.clear()
    async with serving(Log(echo, tmp_path / "log.jsonl")) as client:
        first = asyncio.create_task(client.post(body))
        await until(lambda: echo.seen)
        first.cancel()
        await until(lambda: client.service._awaited_samples == 0)
        if finished_meanwhile:
            echo.gate.set()
            await until(lambda: client.service._scorer.unfinished == 0)
        retry = asyncio.create_task(client.rewards(body))
        await until(lambda: retry.done() or client.service._awaited_samples)
        echo.gate.set()
        assert await retry == [7]
        assert len(echo.seen) == 1
        assert await client.rewards(body) == [7]  # a new sample that happens to be the same
        assert len(echo.seen) == 2


@pytest.mark.parametrize(("logged", "scored"), [(False, 1), (True, 3)])
@asynchronous
async def test_equal_requests_share_their_work_unless_a_log_must_see_each(logged, scored, tmp_path):
    echo = Echo()
    async with serving(Log(echo, tmp_path) if logged else echo) as client:
        replies = await all_at_once(client, echo, [rollouts(("q", 7))] * 3)
    assert [reply["rewards"] for _, reply in replies] == [[7]] * 3
    assert len(echo.seen) - 2 == scored


@pytest.fixture
def pauses(monkeypatch):
    """The sleeps of a second or more, which are not slept."""
    asked, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda s: sleep(s) if s < 1 else asked.append(s) or sleep(0))
    return asked


@asynchronous
async def test_a_retry_after_a_failure_scores_only_what_failed(pauses):
    seen = []

    @as_reward
    def recovering(sample):
        seen.append(sample.completion)
        if sample.completion == "2" and seen.count("2") < 5:
            raise ConnectionError("the judge is down")
        return float(sample.completion)

    async with serving(recovering) as client:
        replies = [await client.post(rollouts(("q", 1), ("q", 2), ("q", 3))) for _ in range(5)]
    assert [status for status, _ in replies] == [503, 503, 503, 503, 200]
    assert replies[-1][1]["rewards"] == [1, 2, 3]
    assert seen == ["1", "2", "3", "2", "2", "2", "2"]
    assert pauses == [4, 8, 16]


@pytest.mark.parametrize(("completions", "status"), [(["skip"], 503), (["skip", "1"], 400)])
@asynchronous
async def test_a_refusal_that_time_cannot_cure_is_not_held_back(pauses, completions, status):
    async with serving(Echo()) as client:
        replies = [await client.post(rollouts(*(("q", text) for text in completions))) for _ in range(3)]
    assert ([code for code, _ in replies], pauses) == ([status] * 3, [])


@asynchronous
async def test_a_wrong_route_is_told_the_right_ones_and_logged(caplog):
    async with serving(Echo()) as client:
        status, reply = await client.post(rollouts(("q", 1)), "/s3cret")
        assert (await client.get("/get_reward"))[0] == 405
    logged = "".join(r.getMessage() for r in caplog.records if r.name.startswith("rl_rewards"))
    assert status == 404
    assert "POST /get_reward" in reply["error"]
    assert reply["error"] in logged
    assert "s3cret" not in logged


@asynchronous
async def test_a_full_queue_refuses_at_once_and_recovers():
    echo = Echo()
    echo.gate.clear()
    async with serving(echo, max_queue=2) as client:
        accepted = asyncio.create_task(client.rewards(rollouts(("q", 1), ("q", 2))))
        await until(lambda: echo.seen)
        async with client.session.post(f"{client.url}/get_reward", json=rollouts(("q", 3))) as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert (await metrics(client))["queue_depth",] == 2
        echo.gate.set()
        assert await accepted == [1, 2]
        assert await client.rewards(rollouts(("q", 3))) == [3]
        assert (await client.post(rollouts(("q", 1), ("q", 2), ("q", 3))))[0] == 413


@asynchronous
async def test_the_body_size_is_bounded_with_or_without_a_stated_length():
    async def chunks():
        for _ in range(20):
            yield b" " * 100_000

    async with serving(Echo(), max_body_mb=1) as client:
        assert await client.rewards(rollouts(("q" * 400_000, 1))) == [1]
        status, reply = await client.post(rollouts(("q" * 520_000, 1), ("q" * 5000, 1)))
        assert status == 413
        assert "--max-body-mb 1" in reply["error"]
        async with client.session.post(f"{client.url}/get_reward", data=chunks()) as response:
            assert response.status == 413


@asynchronous
async def test_the_bytes_of_all_open_requests_are_bounded():
    echo = Echo()
    echo.gate.clear()
    async with serving(echo, max_body_mb=1) as client:
        posts = [asyncio.create_task(client.post(rollouts(("q" * 500_000, n)))) for n in range(8)]
        await until(lambda: client.service._awaited_samples == 8)
        assert (await client.post(rollouts(("q" * 500_000, 8))))[0] == 429
        echo.gate.set()
        assert [status for status, _ in await asyncio.gather(*posts)] == [200] * 8


@asynchronous
async def test_requests_wait_while_the_reward_loads():
    async with serving(Echo(), start=False) as client:
        status, text = await client.get("/health")
        assert (status, json.loads(text)) == (503, {"status": "loading"})
        early = asyncio.create_task(client.rewards(rollouts(("q", 1))))
        await until(lambda: client.service._awaited_samples)
        await client.service.start()
        assert await early == [1]
        assert (await client.get("/health"))[0] == 200


@asynchronous
async def test_metrics_count_requests_batches_and_outcomes():
    async with serving(Tolerate(Echo(), fallback=0)) as client:
        await client.post(rollouts(("a", 1), ("a", "nan"), ("a", 3)))
        await client.post(rollouts(("b", "skip")))
        await client.post(b"{")
        found = await metrics(client)
    assert [found["requests_total", code, "/get_reward"] for code in ("200", "400", "503")] == [1, 1, 1]
    assert [found["outcomes_total", status] for status in ("ok", "skipped", "failed")] == [3, 1, 0]
    assert (found["batch_size_count",], found["batch_size_sum",], found["tolerated_total",]) == (2, 4, 1)
    assert (found["request_latency_seconds_count",], found["queue_depth",]) == (3, 0)


@asynchronous
async def test_a_flood_of_one_failure_is_logged_once(caplog):
    async with serving(Echo()) as client:
        await asyncio.gather(*(client.post(rollouts((n, "nan"))) for n in range(20)))
    assert sum(record.levelno == logging.ERROR for record in caplog.records) == 1


@asynchronous
async def test_the_token_works_in_the_url_and_as_a_bearer_token(caplog):
    body = rollouts(("q", 1))
    async with serving(Echo(), token="s3cret") as client:
        assert (await client.post(body, "/get_reward?token=s3cret"))[0] == 200
        assert (await client.post(body, headers={"Authorization": "Bearer s3cret"}))[0] == 200
        for path in ("/get_reward", "/get_reward?token=s3cre", "/get_reward?token=é", "/v1/rewards?token="):
            assert (await client.post(body, path))[0] == 401
        assert [(await client.get(p))[0] for p in ("/health", "/metrics", "/metrics?token=s3cret")] == [
            200,
            401,
            200,
        ]
    assert "s3cre" not in "".join(r.getMessage() for r in caplog.records if r.name.startswith("rl_rewards"))


@asynchronous
async def test_remote_reward_gets_the_same_scores_as_a_local_call(monkeypatch):
    monkeypatch.setenv("RL_REWARDS_TOKEN", "s3cret")
    chat = [{"role": "user", "content": "q"}]
    samples = [Sample(chat, "1.5"), Sample("plain", " 2")]
    async with serving(Sum([Echo()]), token="s3cret") as client:
        with RemoteReward(f"{client.url}/v1/rewards", protocol="native") as remote:
            assert await remote.ascore(samples) == Sum([Echo()]).score(samples)
        with RemoteReward(f"{client.url}/get_reward") as remote:
            assert [score.value for score in await remote.ascore(samples)] == [1.5, 2]


# Only settings are checked here: nothing listens on these addresses.
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "node-3"])
def test_an_address_other_than_loopback_needs_a_token_or_an_opt_out(host):
    with pytest.raises(UsageError, match=r"needs a token.*--no-auth"):
        check_access_settings(Options(host=host, token=""))
    check_access_settings(Options(host=host, token="s3cret"))
    check_access_settings(Options(host=host, no_auth=True))


def test_loopback_needs_no_token():
    for host in (Options.host, "localhost", "::1"):
        check_access_settings(Options(host=host))


@pytest.mark.parametrize("token", ["a,b", "a+b", "a b", "a&b", "secret.py"])
def test_a_token_that_would_not_survive_openrlhfs_url_is_refused(token):
    with pytest.raises(UsageError, match="fit in a URL") as error:
        check_access_settings(Options(token=token))
    assert token not in str(error.value)


def test_a_sleeping_reward_is_refused():
    with pytest.raises(UsageError, match="OpenRLHF scores while it generates"):
        Service(Sum([Echo(), RewardModel("any", colocate=True)]), Options())
