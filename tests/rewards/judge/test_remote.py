"""The judge against a scripted OpenAI-compatible server."""

import math
import pickle
import tracemalloc

import pytest
import yaml

from rl_rewards import Cascade, Judge, Sample, as_reward, load
from rl_rewards.errors import UsageError
from tests.support.fake_servers import chat, error, in_turn, is_trial, token, user_text, verdict, worth

SAMPLE = Sample("What is 1+1?", "two", "2")
RATINGS = {1: 1, 2: 2, 3: 3, 4: 4, 5: 5}


def judge(server, *samples, **options):
    with Judge("m", f"{server.url}/v1", **options) as reward:
        return reward.score(samples or [SAMPLE])


@pytest.fixture
def read(serve):
    """The score when the judge's one token has these alternatives."""

    def run(alternatives, **options):
        first = next(iter(dict(alternatives)))
        return judge(serve(lambda _: chat(token(first, alternatives))), **options)[0]

    return run


def test_the_request(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    server = serve(verdict)
    (score,) = judge(
        server, template="{response}", system="Be fair.", extra_body={"seed": 1, "temperature": None}
    )
    (seen,) = server.seen
    assert score.value == pytest.approx(worth("two"))
    assert (seen.path, seen.headers["Authorization"]) == ("/v1/chat/completions", "Bearer sk-test")
    assert seen.body == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be fair."}, {"role": "user", "content": "two"}],
        "max_tokens": 1,
        "logprobs": True,
        "top_logprobs": 20,
        "seed": 1,
    }


def test_spellings_are_summed_and_other_words_are_not(read):
    yes = [("Yes", 0.3), (" yes", 0.1), ("YES\n", 0.05), ("Yes", 0.1), ("▁yes", 0.05)]
    score = read([*yes, ("no", 0.15), (" No", 0.05), ("yesterday", 0.1), ("not", 0.1)])
    assert score.value == pytest.approx(0.6 / 0.8)
    assert score.reason == "P(yes) = 0.6, P(no) = 0.2"
    assert score.parts["log_odds"].value == pytest.approx(math.log(3))


@pytest.mark.parametrize(
    ("alternatives", "labels", "soft", "hard"),
    [
        ({"no": 0.4, "yes": 0.3, "Yes": 0.3}, None, 0.6, 1),
        ({"yes": 0.1, "Yes": 0.2, "no": 0.3}, None, 0.5, 0),
        ({"yes": 0.9, "maybe": 0.1, "no": 0}, None, 1, 1),
        ({"4": 0.4, " 5": 0.2, "1": 0.2, "45": 0.2}, RATINGS, 3.5, 4),
        ({"5": 0.5, "2": 0.5}, RATINGS, 3.5, 2),
        ({"是": 0.25, "否": 0.75}, {"是": 1, "否": -1}, -0.5, -1),
        ({"Yes": 0.75, "No": 0.25}, yaml.safe_load("{yes: 2, no: 0}"), 1.5, 2),
    ],
)
def test_soft_and_hard(read, alternatives, labels, soft, hard):
    options = {"labels": labels} if labels else {}
    assert read(alternatives, **options).value == pytest.approx(soft)
    assert read(alternatives, mode="hard", **options).value == hard


def test_calibration(read):
    odds, calibration = {"yes": 0.72, "no": 0.08}, {"scale": 2, "bias": -5}
    score = read(odds, calibration=calibration)
    assert score.value == pytest.approx(1 / (1 + math.exp(5 - 2 * math.log(9))))
    assert score.parts["log_odds"].value == pytest.approx(math.log(9))
    assert read(odds, calibration=calibration, mode="hard").value == 0
    assert read({"yes": 0.9, "maybe": 0.1}, calibration={"scale": 1000, "bias": -5}).value == 1
    middle = read({"1": 0.5, "3": 0.5}, labels=RATINGS, calibration={"bias": 2 * math.log(3)})
    assert middle.value == pytest.approx(2.5)


def entry(logprob, text="yes"):
    return {"token": text, "logprob": logprob}


def with_top(*top, written=None):
    return chat({**(written or top[0]), "top_logprobs": top})


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (chat(token("The", {"The": 0.99, "yes": 0.001})), "probability of 0.001 on the labels"),
        (chat(token("<think>")), "it wrote '<think>'"),
        ({"choices": [{"message": {"content": "yes"}, "logprobs": None}]}, "null or empty logprobs"),
        ({"choices": [{"logprobs": {"content": None}}]}, "null or empty logprobs"),
        (with_top(written=entry(-0.1)), "top_logprobs are empty"),
        (with_top(entry(-9999.0), entry(-3.4e38, "no"), entry(None, "No")), "only sentinel values"),
        (with_top(entry(17.0), entry(900, "no")), "above 0"),
        (with_top(entry(-0.1), entry(math.nan, "no")), "NaN"),
        ({"choices": []}, "bad reply"),
    ],
)
def test_an_unreadable_verdict_fails_with_its_cause(serve, reply, cause):
    server = serve(lambda seen: chat(token("Otter")) if is_trial(seen) else reply)
    (score,) = judge(server, retry_seconds=0)
    assert score.status == "failed"
    assert cause in score.reason


@pytest.mark.parametrize(
    ("status", "message", "advice"),
    [
        (403, "You are not allowed to request logprobs from this model", "top_logprobs: 5"),
        (400, "Could not finish: max_tokens or model output limit was reached.", 'verdict="text"'),
    ],
)
def test_a_model_that_refuses_the_request(serve, status, message, advice):
    server = serve(lambda _: error(status, message))
    reason = judge(server)[0].reason
    assert reason.startswith(f"{server.url}/v1/chat/completions: HTTP {status}: '{message}'")
    assert advice in reason
    assert len(server.seen) == 1


def test_the_written_token_counts_when_it_is_missing_from_its_own_list(serve):
    reply = with_top(entry(math.log(0.2), "no"), written=entry(math.log(0.6)))
    assert judge(serve(lambda _: reply))[0].value == pytest.approx(0.75)


def test_no_call_for_an_empty_response_or_a_missing_reference_and_one_for_equal_prompts(serve):
    server = serve(verdict)
    empty = [Sample("q", text, 0) for text in ("", " \n", "<think>never closed", [])]
    unanswerable = [Sample("p", text, missing) for text in ("", "a") for missing in (None, "", math.nan)]
    same = [Sample("q", "a", 0), Sample("q", "<think>x</think>a", 0, info={"step": 1})]
    scores = judge(server, *empty, *unanswerable, *same, labels={"yes": 3, "no": -1})
    assert [score.value for score in scores[:4]] == [-1] * 4
    assert {score.status for score in scores[4:10]} == {"skipped"}
    assert scores[10] == scores[11]
    assert len(server.seen) == 1


def test_an_outage_fails_only_the_samples_that_needed_the_judge(serve):
    server = serve(verdict)
    server.stop()
    scores = judge(server, SAMPLE, Sample("q", "", "r"), retry_seconds=0.1)
    assert [score.status for score in scores] == ["failed", "ok"]


def test_one_refused_sample_does_not_fail_the_others(serve):
    server = serve(lambda seen: error(400) if user_text(seen) == "b" else verdict(seen))
    scores = judge(server, *(Sample("q", text) for text in "abc"), template="{response}")
    assert [score.status for score in scores] == ["ok", "failed", "ok"]


def test_samples_that_are_being_retried_do_not_hold_up_the_rest(serve):
    def answer(seen):
        is_last_answered = any(user_text(earlier) == "last" for earlier in server.seen)
        return verdict(seen) if is_last_answered or user_text(seen).startswith("good") else error(500)

    server, texts = serve(answer), ["bad 1", "good 1", "bad 2", "good 2", "bad 3", "good 3", "last"]
    samples = [Sample("q", text) for text in texts]
    scores = judge(server, *samples, template="{response}", max_in_flight=2, retry_seconds=30)
    assert [score.value for score in scores] == pytest.approx([worth(text) for text in texts])


def test_a_reply_with_a_lone_surrogate_is_read(read):
    assert read({"yes": 0.6, "no": 0.2, "\ud83d": 0.1}).value == pytest.approx(0.75)


def limited(characters, message):
    return lambda seen: error(400, message) if len(user_text(seen)) > characters else verdict(seen)


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 512 tokens. However, your prompt contains 900 input tokens",
        "The input (900 tokens) is longer than the model's context length (512 tokens).",
        "the request exceeds the available context size, try increasing it",
        "prompt is too long: 900 tokens > 512 maximum",
        "Range of input length should be [1, 512]",
        "Please reduce the length of the messages or completion.",
    ],
)
def test_a_response_too_long_for_the_judge_loses_its_middle(serve, message):
    server, response = serve(limited(2000, message)), "start" + "x" * 5_000_000 + "end"
    (score,) = judge(server, Sample("Q" * 300, response), template="{question}{response}")
    assert score.reason.endswith("response cut from 5,000,008 to 1,562 characters")
    assert user_text(server.seen[-1]) == "Q" * 300 + response[:390] + "\n[...]\n" + response[-1172:]


def test_the_question_is_cut_last_and_the_reference_never(serve):
    server, template = serve(limited(1000, "too long")), "{question}{reference}{response}"
    cut, hopeless = judge(
        server, Sample("q" * 2000, "a" * 300, "r"), Sample("q", "a", "r" * 2000), template=template
    )
    assert cut.reason.endswith(
        "response cut from 300 to 256 characters; question cut from 2,000 to 500 characters"
    )
    assert "the reference are too long" in hopeless.reason


def reasoning(*texts, at=-1, **options):
    """The judge writes these tokens. Only at one of them is P(yes) 0.25."""
    tokens = [token(text) for text in texts]
    tokens[at] = token(texts[at], {texts[at]: 0.75, " yes": 0.25})
    return lambda _: chat(*tokens, **options)


def test_a_judge_that_reasons_is_read_at_its_verdict(serve):
    server = serve(reasoning("Yes", ",", " it", " looks", " so", ".\n", "Verdict", ":", " no", ".", at=-2))
    assert judge(server, reasoning_tokens=64)[0].value == pytest.approx(0.25)
    assert [seen.body["max_tokens"] for seen in server.seen] == [64]


@pytest.mark.parametrize(
    "first", [reasoning("Maybe", " no", finish_reason="length"), reasoning("No", " idea", " really", at=0)]
)
def test_reasoning_with_no_verdict_is_followed_by_a_request_for_one(serve, first):
    server = serve(in_turn(first, lambda _: chat(token("yes", {"yes": 0.6, "no": 0.4}))))
    assert judge(server, reasoning_tokens=3)[0].value == pytest.approx(0.6)
    follow_up = server.seen[1].body
    assert [message["role"] for message in follow_up["messages"]] == ["user", "assistant", "user"]
    assert follow_up["max_tokens"] == 1


VLLM_MODELS = {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}}


def vllm(seen):
    """Its "no" is seen only when asked for by id."""
    if seen.path == "/tokenize":
        return {"tokens": [7]}
    return chat(token("yes", {"yes": 0.9, "hm": 0.01, "no": 0.1 if "logprob_token_ids" in seen.body else 0}))


@pytest.mark.parametrize("status", [404, 500, 502])
def test_vllm_without_its_tokenizer_route_is_read_like_any_server(serve, status):
    server = serve(lambda seen: error(status) if seen.path == "/tokenize" else verdict(seen), VLLM_MODELS)
    with Judge("m", server.url, retry_seconds=None) as reward:
        assert reward.score([SAMPLE])[0].status == "ok"
        server.answer = vllm  # which a second probe would find
        assert reward.score([SAMPLE])[0].value == 1
    verdicts = [seen.body for seen in server.seen if seen.path != "/tokenize"]
    assert ["logprob_token_ids" in body for body in verdicts] == [False, False]


def test_vllm_behind_a_gateway_gives_exact_logprobs_from_the_call_that_waited_for_it(serve):
    def starting(seen):
        if seen.path != "/tokenize":
            server.answer = vllm
        return error(503)

    server = serve(starting, VLLM_MODELS)
    assert judge(server)[0].value == pytest.approx(0.9)


def test_vllm_is_recognised_once_it_is_up(serve):
    server = serve(vllm, VLLM_MODELS)
    server.stop()
    with Judge("m", server.url, retry_seconds=0) as reward:
        assert reward.score([SAMPLE])[0].status == "failed"
        server.start()
        reward.score([SAMPLE])
        asked = len(server.seen)
        reward.score([SAMPLE])
    assert [seen.body["logprob_token_ids"] for seen in server.seen[asked - 1 :]] == [[7], [7]]


@pytest.mark.parametrize("template", ["has a switch", "ignores it", "refuses it"])
def test_thinking_is_switched_off_where_vllms_template_can_do_so(serve, template):
    def answer(seen):
        switched = seen.body.get("chat_template_kwargs") == {"enable_thinking": False}
        if switched and template == "refuses it":
            return error(400, "chat_template is not supported for Mistral tokenizers.")
        if seen.path == "/tokenize":
            return {"tokens": [7, 8] if switched and template == "has a switch" else [7]}
        return verdict(seen)

    server = serve(answer, VLLM_MODELS)
    assert judge(server)[0].status == "ok"
    assert ("chat_template_kwargs" in server.seen[-1].body) == (template == "has a switch")
    judge(server, reasoning_tokens=9)
    assert "chat_template_kwargs" not in server.seen[-1].body


def test_a_label_that_splits_only_when_capitalised_keeps_its_probability(serve):
    def answer(seen):
        if seen.path == "/tokenize":
            return {"tokens": [1, 2] if seen.body.get("prompt") == "Incorrect" else [3]}
        if seen.path == "/detokenize":
            return {"prompt": "In"}
        return chat(token("In", {"In": 0.6, "Correct": 0.2}))

    (score,) = judge(serve(answer, VLLM_MODELS), labels={"correct": 1, "incorrect": 0})
    assert score.value == pytest.approx(0.25)


def test_in_a_cascade_from_a_config_and_a_pickle(serve, tmp_path):
    server = serve(verdict)
    (tmp_path / "prompt.txt").write_text("{response}")
    config = (
        f"type: judge\nmodel: m\nurl: {server.url}/v1/\ntemplate_file: prompt.txt\nlabels:\n  yes: 1\n  no: 0"
    )
    (tmp_path / "judge.yaml").write_text(config)
    with load(tmp_path / "judge.yaml") as used:
        used(["q"], ["warm"])
        (tmp_path / "prompt.txt").unlink()
        copy = pickle.loads(pickle.dumps(used))
    with Cascade([as_reward(lambda sample: sample.completion == "2"), copy]) as reward:
        assert reward(["q", "q"], ["2", "two"]) == pytest.approx([1, worth("two")])
    assert [user_text(seen) for seen in server.seen] == ["warm", "two"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": {"yes": 1}}, "two or more labels"),
        ({"labels": {"yes": 1, "YES ": 0}}, "more than case"),
        ({"template": "prompt.txt"}, "as template_file"),
        ({"template": "{response}", "rubric": "Is it kind?"}, "only one of template and rubric"),
        ({"template_file": "missing.txt"}, "cannot read missing.txt"),
        ({"calibration": {"scale": -1}}, "above 0"),
        ({"calibration": {"shift": 1}}, "'scale' or 'bias'"),
        ({"colocate": True}, "colocate is for a judge that runs here"),
        ({"url": None, "extra_body": {"seed": 1}}, "needs url"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(UsageError, match=message):
        Judge("m", **{"url": "http://127.0.0.1:1/v1", **options})


def test_the_trainers_call_asks_for_a_reference_only_if_the_template_does(serve):
    server = serve(verdict)
    with Judge("m", server.url) as reward, pytest.raises(UsageError, match="reference_column"):
        reward(["q"], ["a"])
    with Judge("m", server.url, rubric="It is kind.") as reward:
        assert reward(["q"], ["a"]) == pytest.approx([worth(user_text(server.seen[0]))])


def test_the_judge_is_shown_a_call_but_no_thinking_and_no_result(serve):
    server = serve(verdict)
    text = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    parsed = [{"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": "{}"}]}]
    flat = f"<tool_response>52</tool_response>[THINK]52[/THINK]{text}"
    scores = judge(server, Sample("q", parsed), Sample("q", flat), template="{response}")
    (seen,) = server.seen
    assert seen.body["messages"][0]["content"] == text.replace("<", "< ")
    assert scores[0] == scores[1]


@pytest.mark.parametrize("outage", [False, True])
def test_a_large_batch_holds_only_the_prompts_that_are_in_flight(serve, outage):
    def answer(seen):
        server.seen.clear()
        return error(503) if outage else verdict(seen)

    server = serve(answer)
    samples = [Sample("q", f"<think>a</think>{n} {'x' * 60_000}\n") for n in range(400)]
    with Judge("m", server.url, template="{response}", max_in_flight=4, retry_seconds=0) as reward:
        tracemalloc.start()
        scores = reward.score(samples)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert [s.value for s in scores] == pytest.approx(
        [None if outage else worth(s.final_text) for s in samples]
    )
    assert peak < 400 * 60_000 / 3
