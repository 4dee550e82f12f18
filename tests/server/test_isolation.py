"""One request must not harm another."""

import asyncio
import gc
import json
import logging
import random
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_rewards import Judge, Log, RemoteReward, Reward, Sample, Score, Sum, Tolerate, Traits, as_reward
from rl_rewards.errors import RewardError
from rl_rewards.server import limits, retries
from rl_rewards.trainers.reader import RolloutReader
from tests.support import fake_servers
from tests.support.server import Echo, asynchronous, chatml, half_sent, rollouts, serving, until

TEMPLATE = "{response}"


def counted(tolerate):
    return len(tolerate._recent._positions)


async def statuses(client, completions):
    replies = await asyncio.gather(*(client.post(rollouts(("q", text))) for text in completions))
    return [status for status, _ in replies]


@asynchronous
async def test_an_outage_counts_each_sample_once_and_ends_when_the_judge_is_back():
    def unreadable_if_odd(seen):
        is_odd = fake_servers.user_text(seen) == "odd"
        return fake_servers.chat(fake_servers.token("Hm")) if is_odd else fake_servers.verdict(seen)

    with fake_servers.serving(lambda _: fake_servers.error(503)) as server:
        reward = Tolerate(Judge("judge", server.url, TEMPLATE, retry_seconds=0), fallback=-1)
        async with serving(reward) as client:
            refused = [n for n, status in enumerate(await statuses(client, range(64))) if status == 503]
            assert (len(refused), counted(reward)) == (14, 64)
            _, reply = await client.post(rollouts(("q", refused[0])))
            assert "failed 64 times" in reply["error"]
            server.answer = unreadable_if_odd
            assert await statuses(client, refused) == [200] * 14
            assert await client.rewards(rollouts(("q", "odd"))) == [-1]


@asynchronous
async def test_a_refused_batch_that_comes_back_in_halves_is_not_counted_again():
    reward = Tolerate(Echo(), fallback=-1, max_rate=0)
    async with serving(reward) as client:
        with RemoteReward(client.url, protocol="native", retry_seconds=0.5) as remote:
            scores = await remote.ascore([Sample(f"q{n}", "nan") for n in range(4)])
        assert ({score.status for score in scores}, counted(reward)) == ({"failed"}, 4)


@asynchronous
async def test_one_raising_sample_among_merged_requests_is_counted_and_logged_once(tmp_path):
    echo = Echo()
    reward = Tolerate(echo, fallback=-1)
    async with serving(Log(reward, tmp_path / "log.jsonl")) as client:
        replies = await asyncio.gather(*(client.rewards(rollouts(("q", n))) for n in [*range(99), "oops"]))
        assert (replies, counted(reward)) == ([[n] for n in [*range(99), -1]], 1)
    assert max(map(len, echo.batches)) > 1
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 100


@pytest.mark.parametrize("share", [0.1, 0.3, 0.7])
def test_a_steady_share_of_failures_is_not_taken_for_an_outage_that_ended(share, caplog):
    caplog.set_level(logging.ERROR)
    reward, choices = Tolerate(Echo(), fallback=-1), random.Random(0)

    def step():
        return reward.score([Sample("q", "nan" if choices.random() < share else "1") for _ in range(100)])

    with pytest.raises(RewardError, match="max_rate"):
        for _ in range(10):
            step()
    for _ in range(30):
        with pytest.raises(RewardError, match="max_rate"):
            step()


def test_an_outage_among_samples_that_needed_no_judge_ends_too():
    reward = Tolerate(Echo(), fallback=-1)
    with pytest.raises(RewardError, match="max_rate"):
        reward.score([Sample("q", text) for text in ["1", "1", "nan"] * 60])
    assert reward.score([Sample("q", text) for text in ["1"] * 50 + ["nan"]])[-1].value == -1


@pytest.mark.parametrize("kind", ["judge", "remote", "function", "class"])
@asynchronous
async def test_a_request_is_answered_when_its_own_samples_are_done(kind, tmp_path):
    def answer(seen):
        if "stuck" in json.dumps(seen.body):
            return fake_servers.error(500)
        return fake_servers.rewards(seen) if kind == "remote" else fake_servers.verdict(seen)

    async def wait_if_stuck(sample):
        return await asyncio.sleep(600 * (sample.completion == "stuck"), 1)

    class Own(Reward):
        scope = "sample"
        traits = Traits(per_caller=True)

        async def evaluate(self, samples):
            return [await wait_if_stuck(sample) for sample in samples]

    with fake_servers.serving(answer) as server:
        scorers = {
            "judge": Judge("judge", server.url, TEMPLATE),
            "remote": RemoteReward(server.url),
            "function": as_reward(wait_if_stuck),
            "class": Own(),
        }
        async with serving(Sum([scorers[kind]])) as client:
            stuck, *mates = (
                asyncio.create_task(client.rewards(rollouts(("q", text)))) for text in ["stuck", *range(19)]
            )
            rewards = await asyncio.wait_for(asyncio.gather(*mates), 60)
            assert not stuck.done()
            stuck.cancel()
    if kind == "judge":
        assert [reward for (reward,) in rewards] == pytest.approx(
            [fake_servers.worth(str(n)) for n in range(19)]
        )
    if kind == "remote":
        assert rewards == [[fake_servers.worth(chatml("q", n))] for n in range(19)]
        assert max(len(seen.body["query"]) for seen in server.seen) > 1


@asynchronous
async def test_requests_that_meet_at_a_new_judge_probe_it_once():
    class Pages(dict):
        def get(self, path):
            asked.append(path)

    asked = []
    with fake_servers.serving(fake_servers.verdict, Pages(any=None)) as server:
        async with serving(Judge("judge", server.url, TEMPLATE)) as client:
            assert await statuses(client, range(30)) == [200] * 30
    assert asked == ["/v1/models"]


@asynchronous
async def test_a_burst_of_requests_is_spread_over_turns_of_the_loop():
    echo, body = Echo(), json.dumps(rollouts(("q", 1))).encode()
    echo.gate.clear()
    async with serving(echo) as client:
        connections = [await half_sent(client.url, len(body), 0) for _ in range(100)]
        await until(lambda: client.routes._open_requests == 100)
        for _, writer in connections:
            writer.write(body)
        started = [0]
        while started[-1] < 100:
            await asyncio.sleep(0)
            started.append(client.service._awaited_samples)
        echo.gate.set()
        for reader, writer in connections:
            assert b" 200 " in await reader.readline()
            writer.close()
    assert max(after - before for before, after in pairwise(started)) <= 8


@asynchronous
async def test_half_sent_bodies_give_way_to_whole_ones(monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 600)
    async with serving(Echo(), max_body_mb=1) as client:
        stalled, sent = [], (1 << 20) - 1
        for _ in range(8):
            stalled.append(await half_sent(client.url, 1 << 20, sent))
            await until(lambda: client.routes._uploads._held_bytes == sent * len(stalled))
        assert await client.rewards(rollouts(("q" * 1000, 1))) == [1]
        assert b" 429 " in await stalled[0][0].readline()
        for _, writer in stalled:
            writer.close()


@pytest.mark.parametrize("trickles", [False, True])
@asynchronous
async def test_a_body_that_stalls_or_trickles_gets_408(monkeypatch, trickles):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.3)
    async with serving(Echo()) as client:
        reader, writer = await half_sent(client.url, 100_000, 10)
        reply = asyncio.create_task(reader.readline())
        await until(lambda: (trickles and writer.write(b" ")) or reply.done())
        assert b" 408 " in reply.result()
        writer.close()


@asynchronous
async def test_too_many_samples_are_refused_before_one_is_read(monkeypatch):
    monkeypatch.setattr(RolloutReader, "add_references", None)
    async with serving(Echo(), max_queue=10) as client:
        assert (await client.post({"query": ["1"] * 11}))[0] == 413
        assert (await client.post({"samples": [{}] * 11}, "/v1/rewards"))[0] == 413


@pytest.mark.parametrize("filler", [b"[],", b"{},", b"300,", b'"ab",'])
@asynchronous
async def test_a_body_of_countless_values_is_refused_unparsed(monkeypatch, filler):
    body = b'{"query": ["\\\\"], "labels": [[' + filler * 3_000_000 + b"0]]}"
    async with serving(Echo(), max_body_mb=16) as client:
        monkeypatch.setattr("rl_rewards.server.bodies.json", None)
        status, reply = await client.post(body)
    assert (status, "so many values" in reply["error"]) == (413, True)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.text('\\"[{,a\n', max_size=12), min_size=1, max_size=6), st.integers(1, 9))
def test_what_a_string_holds_counts_for_nothing(texts, chunk):
    size = 200 + 60 * len(texts) + 32 * (len(texts) - 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_CHUNK", chunk)
        assert [limits.parsed_size_exceeds(json.dumps(texts).encode(), size - n) for n in (0, 1)] == [
            False,
            True,
        ]


@asynchronous
async def test_a_query_with_64000_pad_tokens_on_each_side():
    padding = "<|endoftext|>" * 64_000
    async with serving(Echo()) as client:
        body = {"query": [padding + chatml("q", 7) + padding]}
        assert await client.rewards(body) == await client.rewards(body | {"prompts": [chatml("q")]}) == [7]


@pytest.mark.parametrize(
    "fail", [lambda sample: float(sample.completion[:9]), lambda s: Score.failed(s.completion)]
)
@asynchronous
async def test_what_is_kept_for_retries_is_bounded_in_bytes(monkeypatch, fail):
    monkeypatch.setattr(retries, "KEEP_BYTES", 1 << 20)
    monkeypatch.setattr(logging.getLogger("rl_rewards.server.routes"), "disabled", True)
    async with serving(as_reward(fail)) as client:
        tracemalloc.start()
        try:
            for number in range(100):
                assert (await client.post(rollouts((number, "x" * 100_000))))[0] == 503
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 3 << 20  # of 10 MB sent


@asynchronous
async def test_equal_siblings_that_both_hang_up_are_each_logged_once(tmp_path):
    echo, body = Echo(), rollouts(("q", 7))
    echo.gate.clear()
    async with serving(Log(echo, tmp_path / "log.jsonl")) as client:
        posts = [asyncio.create_task(client.post(body)) for _ in range(2)]
        await until(lambda: len(echo.seen) == 2)
        for post in posts:
            post.cancel()
        await until(lambda: client.service._awaited_samples == 0)
        echo.gate.set()
        assert await asyncio.gather(client.rewards(body), client.rewards(body)) == [[7], [7]]
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 2
