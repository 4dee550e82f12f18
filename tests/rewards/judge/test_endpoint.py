"""Servers as they are: without logprobs, with errors inside a 200, and refusing fields or images."""

import base64
import io

import pytest
from PIL import Image

from rl_rewards import Judge, Sample
from tests.support.fake_servers import chat, error, in_turn, token, user_text, verdict

SAMPLE = Sample("What is 1+1?", "two", "2")
TO_TEN, TO_A_HUNDRED = ({n: n for n in range(top + 1)} for top in (10, 100))


def judge(server, sample=SAMPLE, **options):
    with Judge("m", server.url, **options) as reward:
        return reward.score([sample])[0]


def owned_by(owner):
    return {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}}


def writes(text, finish_reason="stop"):
    return lambda _: {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("text", "labels", "value"),
    [
        ('{"verdict": "yes"}', None, 1),
        ('```json\n{"reasoning": "Verdict: yes? Hardly.", "verdict": "No"}\n```', None, 0),
        ("**Yes**", None, 1),
        ("No. It says yes to everything.", None, 0),
        ("<think>yes</think>\nno.", None, 0),
        ("It is fine, with no errors.\n\nVerdict: yes", None, 1),
        ("Score: 10/10", TO_TEN, 10),
        ('{"verdict": 85}', TO_A_HUNDRED, 85),
        ("Response B", {"A": 1, "B": 0}, 0),
        ("B is better than A", {"A": 1, "B": 0}, None),
        ("The score is a tie", {"A": 1, "B": 0}, None),
        ("Score: 7.5", TO_TEN, None),
        ("No doubt it is right", None, None),
        ("Yes.\nVerdict: no", None, None),
        ("Verdict: no because it is 5", None, 0),
        ("Verdict: no reason to doubt it", None, None),
        ("Verdict: A is better", {"A": 1, "B": 0}, 1),
        ("Verdict: A and B are equal", {"A": 1, "B": 0}, None),
        ("Verdict: B is worse", {"A": 1, "B": 0}, None),
        ("Score: 1-2", {1: 0, 2: 1}, None),
        ("1. It is clear.\n2. It is kind.", {1: 0, 2: 1}, None),
        ("1. It is clear.\n2. It is kind.\nScore: 2", {1: 0, 2: 1}, 1),
        ("<think>yes", None, None),
        ('{"verdict": "maybe"}', None, None),
        (None, None, None),
    ],
)
def test_a_verdict_from_text(serve, text, labels, value):
    score = judge(serve(writes(text)), verdict="text", **({"labels": labels} if labels else {}))
    assert (score.value, score.status) == (value, "failed" if value is None else "ok")


def test_text_asks_for_structured_output_and_does_without_what_is_refused(serve):
    refusals = {
        "logprobs": "You are not allowed to request logprobs from this model",
        "max_tokens": "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
        "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
        "response_format": "Invalid parameter: 'response_format' of type 'json_schema' is not supported.",
    }

    def answer(seen):
        refused = [message for field, message in refusals.items() if field in seen.body]
        return error(400, refused[0]) if refused else writes("yes")(seen)

    server = serve(answer)
    with Judge("m", server.url, verdict="text", reasoning_tokens=500) as reward:
        assert reward(["q"], ["a"], answer=["r"]) == reward(["q"], ["b"], answer=["r"]) == [1]
    schema = server.seen[0].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["verdict"]["enum"] == ["no", "yes"]
    assert (len(server.seen), server.seen[-1].body["max_completion_tokens"]) == (5, 500)
    assert 'set verdict="text"' in judge(server).reason


def quoting(seen):
    """An error that quotes the names of all the request's fields."""
    return error(400, f"invalid request with {', '.join(seen.body)}")


def test_a_field_stays_if_the_retry_without_it_fails_too(serve):
    server = serve(lambda seen: quoting(seen) if user_text(seen) == "bad" else writes("yes")(seen))
    with Judge("m", server.url, "{response}", verdict="text") as reward:
        assert [reward.score([Sample("q", text)])[0].status for text in ("bad", "good")] == ["failed", "ok"]
    assert server.seen[-1].body.keys() >= {"temperature", "response_format"}


@pytest.mark.parametrize(
    ("refused", "kept"), [("temperature", "response_format"), ("response_format", "temperature")]
)
def test_of_the_fields_that_an_error_names_only_the_refused_one_is_dropped(serve, refused, kept):
    server = serve(lambda seen: quoting(seen) if refused in seen.body else writes("yes")(seen))
    with Judge("m", server.url, verdict="text") as reward:
        assert reward.score([SAMPLE])[0].value == 1
        assert kept in server.seen[-1].body
        server.seen.clear()
        reward.score([SAMPLE])
    assert [kept in seen.body for seen in server.seen] == [True]


def test_text_that_is_cut_off_is_no_verdict(serve):
    assert "raise reasoning_tokens" in judge(serve(writes("yes", "length")), verdict="text").reason


@pytest.mark.parametrize(
    "extra", [{"max_tokens": None, "max_completion_tokens": 1}, {"max_completion_tokens": 1}]
)
def test_a_limit_in_extra_body_never_cuts_the_reasoning(serve, extra):
    server = serve(verdict)
    judge(server, reasoning_tokens=64, extra_body=extra)
    assert {k: v for k, v in server.seen[0].body.items() if k.startswith("max")} == {
        "max_completion_tokens": 64
    }


@pytest.mark.parametrize(
    "reply",
    [
        {"error": {"code": 429, "message": "Rate limited"}},
        {"choices": [{"finish_reason": "error", "message": {"content": "no"}}]},
        {"choices": [{"error": {"code": 502, "message": "The provider is down"}}]},
    ],
)
def test_an_error_inside_a_200_is_waited_out(serve, monkeypatch, reply):
    monkeypatch.setattr("rl_rewards.runtime.http.client.MAX_BACKOFF_SECONDS", 0.01)
    assert judge(serve(in_turn(*[lambda _: reply] * 7, verdict))).status == "ok"


def test_a_lasting_error_inside_a_200_is_not(serve):
    server = serve(lambda _: {"error": {"code": 402, "message": "Out of credits"}})
    assert "HTTP 402 inside a 200: 'Out of credits'" in judge(server).reason
    assert len(server.seen) == 1


def test_a_proxy_that_wants_a_password_fails_at_once(serve, monkeypatch):
    proxy = serve(lambda _: error(407))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:hunter22@"))
    with Judge("m", proxy.url.replace("http:", "https:")) as reward:
        reason = reward.score([SAMPLE])[0].reason
    assert "the proxy answered HTTP 407" in reason
    assert "hunter22" not in reason


@pytest.mark.parametrize(("owner", "sent"), [("sglang", {"enable_thinking": False}), ("openai", None)])
def test_thinking_is_switched_off_on_sglang(serve, owner, sent):
    server = serve(verdict, owned_by(owner))
    judge(server)
    assert server.seen[0].body.get("chat_template_kwargs") == sent


@pytest.mark.parametrize(
    ("tokens", "labels", "value"),
    [
        ([token("10", {"10": 0.5, "9": 0.4, "1": 0.1})], TO_TEN, 8.7),
        ([token("1", {"1": 0.6, "9": 0.4}), token("0", {"0": 0.75, "\n": 0.25})], TO_TEN, 4.5 + 0.15 + 3.6),
        ([token("9", {"9": 0.6, "1": 0.4})], TO_TEN, 9.4),
        ([token("1", {"1": 0.6, "2": 0.4})], TO_TEN, 1.4),
        ([token("8", {"8": 0.5, "9": 0.5}), token("5", {"5": 0.8, "0": 0.2}), token(".")], TO_A_HUNDRED, 87),
    ],
)
def test_a_scale_is_read_along_what_the_judge_wrote(serve, tokens, labels, value):
    assert judge(serve(lambda _: chat(*tokens)), labels=labels).value == pytest.approx(value)
    reasoned = chat(token("Verdict: "), *tokens)
    assert judge(serve(lambda _: reasoned), labels=labels, reasoning_tokens=9).value == pytest.approx(value)


def test_a_server_that_can_continue_a_turn_is_asked_about_the_other_forks(serve):
    def answer(seen):
        if seen.body.get("continue_final_message") and seen.body["messages"][-1]["content"] == "1":
            return chat(token("0", {"0": 0.5, "<eos>": 0.5}))
        return chat(token("9", {"9": 0.6, "1": 0.4}))

    assert judge(serve(answer, owned_by("sglang")), labels=TO_TEN).value == pytest.approx(5.4 + 2 + 0.2)


def test_tokens_reach_the_trainers_metrics(serve):
    server = serve(lambda seen: verdict(seen) | {"usage": {"prompt_tokens": 70, "completion_tokens": 1}})
    with Judge("m", server.url, rubric="R") as reward:
        for texts in ("abc", "dd"):
            reward(["q"] * len(texts), [*texts], log_metric=(metrics := {}).__setitem__)
            used = [metrics[f"rewards/judge/usage/{kind}_tokens"] for kind in ("prompt", "completion")]
            assert used == [70 * len(set(texts)), len(set(texts))]


def test_images_are_sent_in_whatever_form_they_came(serve, tmp_path):
    picture, path = Image.new("RGB", (3, 2), "red"), tmp_path / "red.png"
    picture.save(path)
    data = path.read_bytes()
    forms = [picture, path, str(path), data, {"bytes": data, "path": None}, base64.b64encode(data).decode()]
    server = serve(lambda _: chat(token("yes")))
    with Judge("m", server.url, rubric="R") as reward:
        reward.score(
            [Sample("q", "a", info={"images": images}) for images in (forms, [picture.resize((1, 1))])]
        )
    assert len(server.seen) == 2
    *images, text = max(map(user_text, server.seen), key=len)
    opened = [
        Image.open(io.BytesIO(base64.b64decode(i["image_url"]["url"].partition(",")[2]))) for i in images
    ]
    assert [image.tobytes() for image in opened] == [picture.tobytes()] * len(forms)
    assert text["type"] == "text"


@pytest.mark.parametrize(
    ("image", "refusal", "cause"),
    [
        ("data:image/png;base64,AA==", "m is not a multimodal model", "multimodal"),
        ("data:image/png;base64,AA==", "cannot identify image file", "cannot identify"),
        ("data:image/png;base64,AA==", "the prompt is too long", "too long"),
        (__file__, "", "not a PNG"),
    ],
)
def test_images_that_cannot_be_shown_fail_the_sample(serve, image, refusal, cause):
    server = serve(lambda seen: verdict(seen) if isinstance(user_text(seen), str) else error(400, refusal))
    sample = Sample("q", "a", "r", info={"image": image})
    assert judge(server, sample, images=False).value is not None
    for images in (None, True):
        score = judge(server, sample, images=images)
        assert score.status == "failed"
        assert cause in score.reason
        assert "images=False" in score.reason
