"""What /get_reward answers."""

import asyncio
import json
from statistics import mean, stdev

import pytest

from rl_rewards import Cascade, Gate, Log, Normalize, Route, Sum, Tolerate, Verifier, as_reward
from rl_rewards.errors import UsageError
from rl_rewards.server.options import Options
from rl_rewards.server.service import Service
from tests.support.server import Echo, chatml, rollouts, serving

length = as_reward(lambda sample: len(sample.completion), name="length")


def post(reward, body, path="/get_reward", **settings):
    async def run():
        async with serving(reward, **settings) as client:
            return await client.post(body, path)

    return asyncio.run(run())


def z_scores(values):
    return [(value - mean(values)) / stdev(values) for value in values]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (rollouts(("a", "1.5"), ("b", "-2")), [1.5, -2]),
        ({"query": [chatml("a", "3")]}, [3]),
        ({"query": [chatml("a", "3")], "prompts": [chatml("a")]}, [3]),
        ({"query": chatml("a", "3"), "prompts": chatml("a"), "labels": "x"}, [3]),
        ({"query": [chatml("a", "3")], "prompts": None, "labels": None, "more": 1}, [3]),
        (rollouts(), []),
    ],
)
def test_every_form_of_request(body, expected):
    reply = {"rewards": expected, "scores": expected, "extra_logs": {"echo": expected}}
    assert post(Sum([Echo()]), body) == (200, reply)


def test_the_reward_sees_messages_the_completion_and_the_label():
    echo = Echo()
    post(echo, {"query": [chatml("Q \ud800", "1", "S")], "labels": [{"any": ["json"]}]})
    (sample,) = echo.seen
    assert sample.prompt == [{"role": "system", "content": "S"}, {"role": "user", "content": "Q \ud800"}]
    assert (sample.completion, sample.reference) == ("1", {"any": ["json"]})


def test_extra_logs_have_the_same_keys_whichever_parts_ran():
    reward = Gate(Echo(), Cascade([Echo(name="first"), length]), otherwise=-1)
    _, reply = post(reward, rollouts(("q", "0"), ("q", "2")))
    assert reply["rewards"] == [-1, 2]
    # A part named "reward" would overwrite OpenRLHF's own metric.
    logs = {"condition": [0, 2], "parts/reward": [0, 2], "reward/first": [0, 2], "reward/length": [0, 0]}
    assert reply["extra_logs"] == logs


def test_scores_come_from_the_named_part():
    reward = Sum({"correct": Verifier(), "length": length}, {"length": 0.5})
    _, reply = post(reward, rollouts(("q", "12", "12"), ("q", "1234", "12")), scores_from="correct")
    assert (reply["rewards"], reply["scores"]) == ([2, 2], [1, 0])
    with pytest.raises(UsageError, match="Did you mean 'correct'"):
        Service(reward, Options(scores_from="corect"))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b'{"query": [', "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (["a"], "a JSON object with 'query'"),
        ({"queries": []}, "'query' is missing"),
        ({"query": None}, "query must be a list of strings"),
        ({"query": ["1", 2]}, "query[1] must be a string"),
        ({"query": ["1"], "prompts": [["a"]]}, "prompts[0] must be a string"),
        ({"query": ["1"], "prompts": []}, "prompts has 0 entries, but query has 1"),
        ({"query": ["1"], "labels": "x"}, "labels must be a list"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_field(body, named):
    status, reply = post(Echo(), body)
    assert status == 400
    assert named in reply["error"]


@pytest.mark.parametrize("reward", [Echo(), Tolerate(Echo())], ids=["failed", "masked"])
def test_a_failure_is_a_503_with_its_cause_in_the_reply_and_the_log(reward, caplog):
    status, reply = post(reward, rollouts(("q", "oops")))
    assert (status, list(reply)) == (503, ["error"])
    for text in (reply["error"], caplog.text):
        assert "could not convert string to float: 'oops'" in text
        assert "Tolerate with a fallback" in text


def test_nan_is_a_failure_and_a_fallback_replaces_it():
    assert post(Echo(), rollouts(("q", "nan")))[0] == 503
    assert post(Tolerate(Echo(), fallback=-1), rollouts(("q", "nan"), ("q", "2")))[1]["rewards"] == [-1, 2]


def test_a_skipped_sample_needs_a_value():
    status, reply = post(Echo(), rollouts(("q", "skip")))
    assert status == 503
    assert "--skipped" in reply["error"]
    _, reply = post(Echo(), rollouts(("q", "skip"), ("r", "2")), skipped=0.25)
    assert reply["rewards"] == reply["scores"] == [0.25, 2]


@pytest.mark.parametrize("body", [rollouts(("q", "4", "")), {"query": [chatml("q", "4")]}])
def test_no_label_is_an_error_even_with_a_fallback_or_a_value_for_skips(body):
    status, reply = post(Tolerate(Verifier(), fallback=0), body, skipped=0)
    assert status == 400
    assert "--data.label_key" in reply["error"]


def test_a_label_of_zero_is_a_reference():
    assert post(Verifier(), rollouts(("q", "0", 0), ("q", "1", 0)))[1]["rewards"] == [1, 0]


def test_route_reads_its_column_from_the_references(tmp_path):
    path = tmp_path / "references.csv"
    path.write_text("prompt,answer,task\n2+2?,4,math\nHello,,chat\n")
    reward = Route("task", {"math": Verifier(), "chat": length})
    body = rollouts(("2+2?", "4"), ("2+2?", "5"), ("Hello", "Hi!"))
    assert post(reward, body, references=path)[1]["rewards"] == [1, 0, 3]
    status, reply = post(reward, rollouts(("2+2?", "4", "4")))
    assert status == 400
    assert "--references" in reply["error"]


def test_normalize_takes_consecutive_groups_whoever_else_is_calling():
    def request(shift):
        return [[shift, 1, 5], [2, shift * 3], [7, 0, shift, 4]]  # the first and last share a question

    async def run():
        async with serving(Normalize(Echo())) as client:
            rows = [
                [(q, v) for q, group in zip("aba", request(n), strict=True) for v in group] for n in range(9)
            ]
            return await asyncio.gather(*(client.post(rollouts(*body)) for body in rows))

    for shift, (_, reply) in enumerate(asyncio.run(run())):
        assert reply["rewards"] == pytest.approx([z for group in request(shift) for z in z_scores(group)])
        assert reply["scores"] == [value for group in request(shift) for value in group]


def test_scores_undo_a_normalize_deep_in_the_tree(tmp_path):
    inner = Sum({"z": Normalize(Echo(), group_size=2), "length": length}, {"z": 2})
    _, reply = post(Log(Tolerate(inner), tmp_path), rollouts(("q", 1), ("q", 30), ("q", 7), ("q", 5)))
    z = 0.5**0.5
    assert reply["rewards"] == pytest.approx([1 - 2 * z, 2 + 2 * z, 1 + 2 * z, 1 - 2 * z])
    assert reply["scores"] == [3, 62, 15, 11]


@pytest.mark.parametrize(
    ("options", "questions"),
    [
        ({}, "a"),
        ({}, "aab"),
        ({}, "abab"),
        ({"by": "batch"}, "a"),
        ({"group_size": 4}, "aaaaaa"),
        ({"group_size": 4}, "aabb"),
    ],
)
def test_normalize_refuses_a_request_without_whole_groups(options, questions):
    echo = Echo()
    status, reply = post(Normalize(echo, **options), rollouts(*((q, n) for n, q in enumerate(questions))))
    assert (status, echo.seen) == (400, [])
    assert "--algo.advantage.estimator group_norm" in reply["error"]


def test_normalize_answers_an_empty_request():
    assert post(Normalize(Echo()), rollouts()) == (
        200,
        {"rewards": [], "scores": [], "extra_logs": {"raw": []}},
    )


def test_the_native_route_returns_whole_scores():
    samples = [{"prompt": p, "completion": c} for p, c in [("a", "2"), ("b", "nan"), ("c", "skip")]]
    samples[0] |= {"reference": 1, "group": ["run", 3], "info": {"task": "x"}}
    echo = Echo()
    status, reply = post(Sum([echo]), {"samples": samples}, "/v1/rewards")
    assert (status, reply["whole_batch"]) == (200, False)
    assert [(s["score"], s["status"]) for s in reply["scores"]] == [
        (2, "ok"),
        (None, "failed"),
        (None, "skipped"),
    ]
    assert "not a finite number" in reply["scores"][1]["parts"]["echo"]["reason"]
    assert (echo.seen[0].reference, json.loads(echo.seen[0].group), echo.seen[0].info) == (
        1,
        ["run", 3],
        {"task": "x"},
    )


def test_the_native_route_normalizes_by_the_samples_groups():
    samples = [{"prompt": "q", "completion": str(v), "group": g} for g, v in [(0, 1), (1, 9), (0, 3), (1, 4)]]
    _, reply = post(Normalize(Echo(), scale=False), {"samples": samples}, "/v1/rewards")
    assert ([score["score"] for score in reply["scores"]], reply["whole_batch"]) == ([-1, 2.5, 1, -2.5], True)
    assert post(Normalize(Echo()), {"samples": samples[:3]}, "/v1/rewards")[0] == 400


@pytest.mark.parametrize(
    ("sample", "named"),
    [
        ("text", "samples[0]: a sample must be an object"),
        ({"prompt": "q"}, "'completion' is missing"),
        ({"prompt": 1, "completion": "1"}, "the prompt must be a string"),
        ({"prompt": "q", "completion": "1", "refrence": 1}, "Did you mean 'reference'"),
        ({"prompt": "q", "completion": "1", "info": []}, "info must be an object"),
        ({"prompt": "q", "completion": "1", "group": {}}, "group must be"),
    ],
)
def test_a_bad_native_sample_is_a_400_that_names_the_field(sample, named):
    status, reply = post(Echo(), {"samples": [sample]}, "/v1/rewards")
    assert status == 400
    assert named in reply["error"]
