"""Batching, and the two protocols that send text."""

import asyncio
import math

import pytest

from rl_rewards import Normalize, RemoteReward, Sample, Score
from rl_rewards.errors import UsageError
from tests.support.fake_servers import error, in_turn, reset, rewards, stall, worth
from tests.support.server import Echo, serving

BATCH = [Sample(f"q{i // 4} ", f"a{i}") for i in range(20)]
RIGHT = [worth(sample.prompt + sample.completion) for sample in BATCH]


def score(server, batch, path="", **options):
    with RemoteReward(server.url + path, **options) as reward:
        return reward.score(batch)


def test_what_openrlhf_would_send(serve):
    server = serve(rewards)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    prefilled = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}]
    batch = [
        Sample("1+1=", "2\ud800", 2),
        Sample(chat, [{"role": "assistant", "content": "Yo<|im_end|>"}]),
        Sample(prefilled, "Hm", ["a", math.nan]),
    ]
    score(server, batch)
    prompts = [
        "1+1=",
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>",
    ]
    queries = ["1+1=2\ufffd", f"{prompts[1]}Yo< |im_end|><|im_end|>", f"{prompts[2]}Hm<|im_end|>"]
    assert server.seen[0].path == "/get_reward"
    assert server.seen[0].body == {"query": queries, "prompts": prompts, "labels": [2, "", ["a", None]]}


def test_identical_samples_are_sent_once_and_a_prompts_samples_together(serve):
    server, order = serve(rewards), [(7 * i) % 20 for i in range(40)]
    assert [result.value for result in score(server, [BATCH[i] for i in order], batch_size=9)] == [
        RIGHT[i] for i in order
    ]
    shapes = sorted((len(seen.body["query"]), len(set(seen.body["prompts"]))) for seen in server.seen)
    assert shapes == [(4, 1), (8, 2), (8, 2)]


def test_samples_that_differ_only_in_their_reference_are_both_sent(serve):
    server = serve(lambda seen: {"rewards": seen.body["labels"]})
    assert [result.value for result in score(server, [Sample("q", "a", 1), Sample("q", "a", 2)])] == [1, 2]


def test_with_no_batch_size_the_call_is_one_untouched_request(serve):
    server = serve(rewards)
    assert [result.value for result in score(server, BATCH * 3, batch_size=None)] == RIGHT * 3
    assert [len(seen.body["query"]) for seen in server.seen] == [60]


@pytest.mark.parametrize("retry_seconds", [0, 0.2])
@pytest.mark.parametrize("fault", [400, 413, 500, 503, "reset", "dropped"])
def test_one_bad_sample_does_not_fail_its_batch_mates(serve, fault, retry_seconds):
    def answer(seen):
        if "q3 a13" not in seen.body["query"]:
            return rewards(seen)
        if fault == "dropped":
            return {"rewards": rewards(seen)["rewards"][1:]}
        return reset(seen) if fault == "reset" else error(fault)

    scores = score(serve(answer), BATCH, retry_seconds=retry_seconds)
    assert [result.value for result in scores] == [*RIGHT[:13], None, *RIGHT[14:]]
    assert scores[13].status == "failed"


def test_a_sample_that_hangs_the_server_does_not_fail_its_batch_mate(serve):
    server = serve(lambda seen: stall(seen) if "q0 a1" in seen.body["query"] else rewards(seen))
    scores = score(server, BATCH[:2], retry_seconds=0, timeout=3)
    assert [result.value for result in scores] == [RIGHT[0], None]


def test_splitting_a_batch_keeps_to_retry_after(serve):
    busy = [lambda _: error(503, headers={"Retry-After": "0.2"})] * 2
    server = serve(in_turn(*busy, rewards))
    assert [result.value for result in score(server, BATCH)] == RIGHT
    assert server.seen[2].at - server.seen[1].at >= 0.2


def test_a_sample_that_cannot_be_encoded_fails_alone(serve):
    circular = []
    circular.append(circular)
    scores = score(serve(rewards), [BATCH[0], Sample("q", "a", circular)])
    assert [result.value for result in scores] == [RIGHT[0], None]


def test_a_batch_is_not_split_over_a_wrong_key(serve):
    server = serve(lambda _: error(401))
    assert {result.status for result in score(server, BATCH)} == {"failed"}
    assert len(server.seen) == 1


def test_a_value_that_is_not_a_finite_number_fails_its_own_sample(serve):
    sent = [math.nan, math.inf, None, "1", True, [1, 2], 10**400, -2, [0.5]]
    scores = score(serve(lambda _: {"rewards": sent}), BATCH[: len(sent)])
    assert [result.status for result in scores[:7]] == ["failed"] * 7
    assert [result.value for result in scores[7:]] == [-2, 0.5]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [({"rewards": [1, 2]}, "2 scores for 1 samples"), ({"reward": 1}, "no 'rewards'"), ([1], "bad reply")],
)
def test_a_reply_of_the_wrong_shape_fails(serve, reply, cause):
    (result,) = score(serve(lambda _: reply), BATCH[:1], retry_seconds=0)
    assert cause in result.reason


def test_the_wrong_shape_is_not_waited_out(serve):
    server = serve(lambda _: {})
    assert score(server, BATCH[:1], retry_seconds=None)[0].status == "failed"


def test_a_bare_number_is_a_reply_for_one_sample(serve):
    assert score(serve(lambda _: {"rewards": 0.25}), BATCH[:1])[0].value == 0.25


def test_a_completion_too_long_for_the_server_is_shortened(serve):
    server = serve(lambda seen: error(413) if len("".join(seen.body["query"])) > 1100 else rewards(seen))
    short, long = score(server, [BATCH[0], Sample("q", "start" + "x" * 7992 + "end")])
    assert short.value == RIGHT[0]
    assert long.value == worth("qstart" + "x" * 245 + "\n[...]\n" + "x" * 747 + "end")
    assert "cut from 8,000 to 1,000 characters" in long.reason


def test_a_score_that_is_not_valid_is_not_quoted(serve, monkeypatch):
    monkeypatch.setenv("RL_REWARDS_TOKEN", "s3cret")
    server = serve(lambda _: {"scores": [{"score": 1, "status": "s3cret"}]})
    [result] = score(server, BATCH[:1], "/v1/rewards", protocol="native")
    assert result.status == "failed" and "not valid" in result.reason and "s3cret" not in result.reason


def test_native_sends_whole_samples_and_returns_whole_scores(serve):
    expected = [
        Score(1.0, "ok", "why", {"part": Score(None, "skipped")}),
        Score(None, "failed", "its judge is down"),
        Score(None, "masked", "tolerated"),
    ]
    replies = [*(result.to_dict() for result in expected), {"score": math.nan, "status": "ok"}]
    server = serve(lambda seen: {"scores": replies[: len(seen.body["samples"])]})
    batch = [Sample("q", f"a{i}\ud800", {"x": 1}, ("g", 1), {"step": 3}) for i in range(4)]
    *scores, invalid = score(server, batch, "/key/v1/rewards?token=a%2Bb", protocol="native")
    assert (scores, invalid.status) == (expected, "failed")
    assert server.seen[-1].request.raw_path == "/key/v1/rewards?token=a%2Bb"
    assert server.seen[-1].body["samples"][0] == {
        "prompt": "q",
        "completion": "a0\ud800",
        "reference": {"x": 1},
        "group": ["g", 1],
        "info": {"step": 3},
    }


def test_native_sends_a_prefill_that_is_set_and_a_data_url_whole(serve):
    server = serve(lambda seen: {"scores": [Score(1).to_dict() for _ in seen.body["samples"]]})
    info = {"image": "data:image/png;base64," + "A" * 5000}
    score(server, [Sample("q", "a", info=info, prefill="")], protocol="native")
    (sent,) = server.seen[-1].body["samples"]
    assert (sent["prefill"], sent["info"]) == ("", info)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/get_reward"])
def test_native_finds_its_route_from_any_url_of_our_server(serve, path):
    server = serve(lambda seen: {"scores": [Score(1).to_dict() for _ in seen.body["samples"]]})
    score(server, BATCH[:1], path, protocol="native")
    assert {seen.path for seen in server.seen} == {"/v1/rewards"}


@pytest.mark.parametrize(("whole_batch", "sizes"), [(True, [0, 40]), (False, [0, 4, 16])])
def test_native_asks_whether_the_server_needs_the_whole_batch(serve, whole_batch, sizes):
    def answer(seen):
        return {"scores": [Score(0).to_dict() for _ in seen.body["samples"]], "whole_batch": whole_batch}

    server = serve(answer)
    assert len(score(server, BATCH * 2, protocol="native", batch_size=16)) == 40
    assert sorted(len(seen.body["samples"]) for seen in server.seen) == sizes


@pytest.mark.parametrize("by", ["group", "batch"])
def test_normalize_behind_our_server_equals_normalize_here(by):
    reward = Normalize(Echo(), by=by)
    batch = [Sample(f"q{i % 3}", str(i * i % 7)) for i in range(60)]

    async def through_server():
        async with serving(reward) as client:
            with RemoteReward(client.url, "native", batch_size=4) as remote:
                return await remote.ascore(batch)

    assert asyncio.run(through_server()) == reward.score(batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "vlm"}, "Did you mean 'vllm'"),
        ({"family": "nemotron"}, "family has no effect"),
        ({"protocol": "native", "tokenizer": "t"}, "tokenizer has no effect"),
        ({"retry_seconds": -1}, "retry_seconds"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(UsageError, match=message):
        RemoteReward("http://127.0.0.1:1", **options)


def test_a_prefill_ends_the_prompt_that_is_sent(serve):
    server = serve(rewards)
    score(server, [Sample("1+1=", "Hm", prefill="<think>")])
    assert (server.seen[0].body["query"], server.seen[0].body["prompts"]) == (
        ["1+1=<think>Hm"],
        ["1+1=<think>"],
    )


def test_it_refuses_images_unless_told_to_leave_them_out(serve):
    server, batch = serve(rewards), [Sample("q", "a", info={"images": ["cat.png"]})]
    with pytest.raises(UsageError, match="images=False"):
        score(server, batch)
    assert score(server, batch, images=False)[0].status == "ok"
