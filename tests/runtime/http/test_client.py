"""The HTTP client, through a `RemoteReward` that sends one sample a request."""

import asyncio
import base64
import email.utils
import gzip
import json
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from aiohttp import web

from rl_rewards import RemoteReward, RewardError, Sample, as_reward
from rl_rewards.errors import UsageError
from rl_rewards.runtime.http.faults import retry_after
from tests.support.docs import ROOT
from tests.support.fake_servers import error, in_turn, reset, rewards, stall, worth
from tests.support.rewards import wait_until


def samples(count, prompts=None):
    return [Sample(f"q{i % (prompts or count)} ", f"a{i}") for i in range(count)]


def right(batch):
    return [worth(sample.prompt + sample.completion) for sample in batch]


def score(url, batch, **options):
    with RemoteReward(url, **{"batch_size": 1, **options}) as reward:
        return reward.score(batch)


def values(url, batch, **options):
    return [result.value for result in score(url, batch, **options)]


@pytest.mark.parametrize(
    "fault",
    [
        *(lambda _, status=status: error(status) for status in (408, 429, 500, 502, 503, 504)),
        reset,
        lambda _: web.Response(text='{"rewards": [0.'),
        lambda _: web.Response(text="[" * 100_000),
        lambda _: {"rewards": []},
    ],
)
def test_a_transient_fault_is_retried_with_a_warning(serve, caplog, fault):
    server = serve(in_turn(fault, rewards))
    assert values(server.url, samples(1)) == right(samples(1))
    assert len(server.seen) == 2
    assert ("a few times" if "bad reply" in caplog.text else "for up to 600 s") in caplog.text


def test_a_stalled_request_times_out_and_is_retried(serve, caplog):
    assert values(serve(in_turn(stall, rewards)).url, samples(1), timeout=0.3) == right(samples(1))
    assert "timeout of 0.3 s" in caplog.text


@pytest.mark.parametrize("status", [400, 401, 403, 404, 307])
def test_a_permanent_fault_fails_at_once_with_the_servers_message(serve, status):
    server = serve(lambda _: error(status, "no such\x1b thing", {"Location": "/elsewhere"}))
    (result,) = score(server.url, samples(1))
    assert (result.status, len(server.seen)) == ("failed", 1)
    assert f"HTTP {status}: 'no such\\x1b thing'" in result.reason


def test_a_spent_quota_is_permanent(serve):
    server = serve(lambda _: web.json_response({"error": {"code": "insufficient_quota"}}, status=429))
    assert values(server.url, samples(1)) == [None]
    assert len(server.seen) == 1


def test_retry_after_is_obeyed(serve):
    server = serve(in_turn(lambda _: error(429, headers={"Retry-After": "0.5"}), rewards))
    assert values(server.url, samples(1)) == right(samples(1))
    assert server.seen[1].at - server.seen[0].at >= 0.5


def test_a_wait_beyond_retry_seconds_is_not_begun(serve):
    server = serve(lambda _: error(429, headers={"Retry-After": "86400"}))
    (result,) = score(server.url, samples(1))
    assert "asks for a wait of 86400 s" in result.reason


def test_the_forms_of_retry_after():
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert 900 < retry_after({"Retry-After": date}) <= 1000
    assert retry_after({"retry-after-ms": "250", "Retry-After": "1"}) == 0.25
    assert [retry_after({"Retry-After": text}) for text in ("soon", "nan", "inf", "-3", "")] == [0] * 5


def test_with_no_limit_it_waits_for_a_server_that_is_not_up_yet(serve, caplog):
    server = serve(rewards)
    server.stop()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(values, server.url, samples(200), retry_seconds=None)
        wait_until(lambda: "Retrying until it works" in caplog.text)
        server.start()
        assert call.result() == right(samples(200))
    assert caplog.text.count("Retrying") == 1
    assert "is answering again" in caplog.text


def test_an_outage_fails_the_call_and_not_the_next_one(serve):
    server = serve(rewards)
    server.stop()
    with RemoteReward(server.url, retry_seconds=0.2, batch_size=1, max_in_flight=2) as reward:
        with pytest.raises(RewardError, match=r"failed on 500 of 500.*refused.*retry_seconds is 0.2"):
            reward(prompts=["q"] * 500, completions=[str(i) for i in range(500)])
        server.start()
        assert [result.value for result in reward.score(samples(5))] == right(samples(5))


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_hung_server_does_not_cost_each_sample_a_timeout(serve, batch_size):
    server = serve(stall)
    options = {"timeout": 0.1, "retry_seconds": 0.1, "max_in_flight": 4, "batch_size": batch_size}
    assert values(server.url, samples(1000), **options) == [None] * 1000
    assert len(server.seen) < 40


def test_an_endless_error_does_not_cost_each_sample_its_own_retries(serve):
    server = serve(lambda _: error(503))
    assert values(server.url, samples(300), retry_seconds=0.3, max_in_flight=4) == [None] * 300
    assert len(server.seen) < 2 * 300


def test_requests_in_flight_are_capped_across_calls_and_share_connections(serve):
    peers = set()

    async def answer(seen):
        peers.add(seen.request.transport.get_extra_info("peername"))
        while server.most_in_flight < 3:
            await asyncio.sleep(0.001)
        return rewards(seen)

    server = serve(answer)
    with RemoteReward(server.url, batch_size=1, max_in_flight=3) as reward, ThreadPoolExecutor() as threads:
        list(threads.map(reward.score, [samples(20)] * 3))
    assert (server.most_in_flight, len(server.seen)) == (3, 60)
    assert len(peers) < 10


def test_the_rate_limit(serve):
    server, began = serve(rewards), time.monotonic()
    values(server.url, samples(11), requests_per_second=25)
    assert all(seen.at - began >= i / 25 - 0.002 for i, seen in enumerate(server.seen))


def test_a_reply_is_bounded_after_decompression(serve):
    bomb = gzip.compress(b'{"rewards": [1]' + b" " * (1 << 23) + b"}")
    server = serve(lambda _: web.Response(body=bomb, headers={"Content-Encoding": "gzip"}))
    (result,) = score(server.url, samples(1), retry_seconds=0)
    assert "too large" in result.reason


def prompts_at(server):
    return {prompt for seen in server.seen for prompt in seen.body["prompts"]}


@pytest.mark.parametrize("batch_size", [1, 32])
def test_replicas_share_the_load_and_a_prompt_stays_on_one(serve, batch_size):
    servers, batch = [serve(rewards) for _ in range(3)], samples(120, prompts=30)
    with RemoteReward([server.url for server in servers], batch_size=batch_size) as reward:
        assert [result.value for result in reward.score(batch)] == right(batch)
        for sample in batch[::-7]:
            reward.score([sample])
    counts = [len(prompts_at(server)) for server in servers]
    assert sum(counts) == 30
    assert max(counts) <= 12


def test_ranks_agree_on_a_prompts_replica(serve):
    servers = [serve(rewards), serve(rewards)]
    for urls in ([server.url for server in servers], f"{servers[1].url}, {servers[0].url}"):
        with RemoteReward(urls) as reward:
            for sample in samples(20):
                reward.score([sample])
    assert not prompts_at(servers[0]) & prompts_at(servers[1])


def test_a_dead_replica_is_left_and_returned_to(serve):
    alive, dead, batch = serve(rewards), serve(rewards), samples(20)
    dead.stop()
    with RemoteReward([alive.url, dead.url], retry_seconds=0, batch_size=1) as reward:
        assert [result.value for result in reward.score(batch)] == right(batch)
        dead.start()
        wait_until(lambda: reward.score(batch) and len(prompts_at(dead)) >= 8)


def test_a_hung_replica_stops_getting_its_share(serve):
    alive, hung, batch = serve(rewards), serve(stall), samples(400)
    assert values([alive.url, hung.url], batch, timeout=0.3, max_in_flight=16) == right(batch)
    assert len(hung.seen) < 100


@pytest.mark.parametrize("fault", [401, 503, "refused", "garbled"])
def test_no_secret_reaches_a_log_or_an_error(serve, caplog, monkeypatch, fault):
    def echo(seen):
        said = f"{seen.request.rel_url} {seen.headers['Authorization']}"
        return {"said": said} if fault == "garbled" else error(fault, said)

    monkeypatch.setenv("RL_REWARDS_TOKEN", "SECRET-key")
    server = serve(echo)
    if fault == "refused":
        server.stop()
    url = f"{server.url}/SECRET-path/get_reward?token=SECRET%2Bquery"
    with RemoteReward(url, retry_seconds=0.1) as reward, pytest.raises(RewardError) as raised:
        reward(["q"], ["a"])
    shown = "".join(traceback.format_exception(raised.value)) + caplog.text + repr(reward)
    assert f"{server.url}/***/get_reward" in shown
    assert "SECRET" not in shown
    assert b"SECRET-key" not in pickle.dumps(reward)


@pytest.mark.parametrize("user", ["u", "us", "use"])
@pytest.mark.parametrize("password", ["pw", "SECRET>>>???", 'SE"CR\\ET/é'])
def test_a_password_is_hidden_however_it_is_echoed(serve, user, password):
    def echo(seen):
        header = seen.headers["Authorization"].removeprefix("Basic ")
        pair = f"{user}:{password}"
        inside = [base64.urlsafe_b64encode(f"{lead}{pair}!".encode()).decode() for lead in ("a", "ab", "abc")]
        said.extend(
            [header, quote(header, safe=""), json.dumps(pair)[1:-1], *(text[4:-4] for text in inside)]
        )
        return error(401, " ".join([*said[:3], *inside]))

    said = []
    url = serve(echo).url.replace("//", f"//{user}:{quote(password, safe='')}@")
    with RemoteReward(url) as reward:
        (score,) = reward.score(samples(1))
    assert "HTTP 401" in score.reason and not [text for text in said if text and text in score.reason]


def test_the_key_comes_from_the_environment(serve, monkeypatch):
    server = serve(rewards)
    monkeypatch.delenv("RL_REWARDS_TOKEN", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    monkeypatch.setenv("OWN_KEY", "own\n")
    values(server.url, samples(1))
    values(server.url, samples(1), api_key_env="OWN_KEY")
    values(server.url.replace("//", "//user:word@"), samples(1), api_key_env="OWN_KEY")
    sent = [seen.headers.get("Authorization") for seen in server.seen]
    assert sent == [None, "Bearer own", "Basic dXNlcjp3b3Jk"]
    with pytest.raises(UsageError, match="api_key_env must name") as raised:
        values(server.url, samples(1), api_key_env="sk-pasted")
    assert "sk-pasted" not in str(raised.value)


def test_only_https_goes_through_the_environments_proxy(serve, monkeypatch):
    proxy, server = serve(lambda _: error(403)), serve(rewards)
    for name in ("https_proxy", "http_proxy"):
        monkeypatch.setenv(name, proxy.url)
    monkeypatch.setenv("no_proxy", "")
    assert values(server.url, samples(1)) == right(samples(1))
    assert values(server.url.replace("http", "https"), samples(1), retry_seconds=0) == [None]
    assert [seen.request.method for seen in proxy.seen] == ["CONNECT"]


@pytest.mark.parametrize(
    "url", ["127.0.0.1:5000/SECRET", "ftp://127.0.0.1", "http://", "http://127.0.0.1:x", []]
)
def test_a_bad_url_is_refused_when_built(url):
    with pytest.raises(UsageError, match="url") as raised:
        RemoteReward(url)
    assert "SECRET" not in str(raised.value)


def test_it_works_from_any_loop_after_pickling_and_after_closing(serve):
    server, batch = serve(rewards), samples(3)
    with RemoteReward(server.url) as reward:

        @as_reward
        async def nested(sample):
            return reward.score([sample])[0].value

        results = [asyncio.run(reward.ascore(batch)), asyncio.run(reward.ascore(batch)), nested.score(batch)]
        with pickle.loads(pickle.dumps(reward)) as copy:
            results.append(copy.score(batch))
    with reward:
        results.append(reward.score(batch))
    assert [[result.value for result in scores] for scores in results] == [right(batch)] * 5


def test_closing_ends_a_call_that_would_retry_for_ever(serve):
    server = serve(lambda _: error(503))
    reward, results = RemoteReward(server.url, retry_seconds=None), []
    call = threading.Thread(target=lambda: results.extend(reward.score(samples(4))), daemon=True)
    call.start()
    wait_until(lambda: server.seen)
    reward.close()
    call.join(60)
    assert ["closed" in result.reason for result in results] == [True] * 4


FORKING = """
import gc, os, sys
from rl_rewards import RemoteReward

RemoteReward(sys.argv[1])(["dropped"], [""])
gc.collect()
reward = RemoteReward(sys.argv[1], retry_seconds=0)
before = reward(["q"], ["a"])
if os.fork() == 0:
    same = reward(["q"], ["a"]) == before
    reward.close()
    gc.collect()
    os._exit(not same)
assert os.wait()[1] == 0 and reward(["q"], ["a"]) == before
assert not {"torch", "transformers"} & set(sys.modules)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_leaves_the_parents_connections_alone_and_exit_is_quiet(serve):
    command = [sys.executable, "-c", FORKING, serve(rewards).url]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
