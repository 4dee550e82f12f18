"""A judge of an agent's rollout: the pictures that tools return, and rollouts of endless turns."""

import pytest
from PIL import Image

from rl_rewards import Judge, Pairwise, Sample
from rl_rewards.chat import turns
from rl_rewards.rewards.judge.prompts import MAX_TOOL_IMAGES
from rl_rewards.rewards.judge.transcripts import MAX_SEGMENTS, transcript
from tests.support.fake_servers import chat, error, token, user_text
from tests.support.templates import assistant, call, tool


def picture(name):
    return f"https://pictures.invalid/{name}.png"


def rollout(*names, **fields):
    results = [tool([{"type": "image", "image": picture(name)}]) for name in names]
    return Sample("q", [assistant(tool_calls=[call("look")]), *results, assistant("A cat.")], **fields)


def pictures_in(seen):
    return [block["image_url"]["url"] for block in user_text(seen) if block["type"] == "image_url"]


def test_a_judge_sees_the_prompts_pictures_and_then_the_tools(serve):
    server = serve(lambda _: chat(token("yes")))
    many = [str(number) for number in range(MAX_TOOL_IMAGES + 5)]
    with Judge("m", server.url, rubric="R") as judge:
        judge.score([rollout("a", "b", info={"image": picture("asked")})])
        judge.score([rollout(*many)])
    first, second = server.seen
    assert pictures_in(first) == [picture("asked"), picture("a"), picture("b")]
    assert user_text(first)[-1]["text"].count("(a picture)") == 2
    assert pictures_in(second) == list(map(picture, many[5:]))


def test_pairwise_shows_each_replys_pictures_in_its_order(serve):
    server = serve(lambda _: chat(token("A")))
    with Pairwise(Judge("m", server.url)) as pairwise:
        pairwise.score([rollout("a"), rollout("b")])
    assert sorted(map(pictures_in, server.seen)) == [
        [picture("a"), picture("b")],
        [picture("b"), picture("a")],
    ]


def test_a_tools_picture_is_the_samples_but_not_its_groups():
    first, second = rollout("a"), rollout("b")
    assert (first.images, first.group_key) == ([picture("a")], second.group_key)


def test_a_file_is_read_anew_if_a_row_names_it_and_never_if_a_tool_does(serve, tmp_path):
    server = serve(lambda _: chat(token("yes")))
    path = tmp_path / "same.png"
    with Judge("m", server.url, rubric="R") as judge:
        for colour in ("red", "blue"):
            Image.new("RGB", (2, 2), colour).save(path)
            judge.score([rollout(info={"image": str(path)})])
        result = tool([{"type": "image", "image": str(path)}])
        (score,) = judge.score(
            [Sample("q", [assistant(tool_calls=[call("look")]), result, assistant("Red.")])]
        )
    red, blue = map(pictures_in, server.seen)
    assert red != blue
    assert "a tool must return the picture itself" in score.reason


@pytest.mark.parametrize("loop", ["<tool_response>", "a<tool_response>b</tool_response>"])
@pytest.mark.parametrize("prefill", [None, ""])
def test_pairwise_reads_a_looping_reply_once_however_often_it_is_shortened(loop, prefill, serve, monkeypatch):
    def answer(seen):
        too_long = len(user_text(seen)) > 3000
        return (
            error(400, "This model's maximum context length is 900 tokens") if too_long else chat(token("A"))
        )

    readings, read = [], turns.MessageReader.read
    monkeypatch.setattr(turns.MessageReader, "read", lambda self: readings.append(1) or read(self))
    looping = Sample("q", loop * (300_000 // len(loop)))
    server = serve(answer)
    with Pairwise(Judge("m", server.url, prefill=prefill)) as pairwise:
        scores = pairwise.score([looping, *(Sample("q", f"It is {number}.") for number in range(7))])
    assert {score.status for score in scores} == {"ok"}
    assert len(readings) <= 2
    assert len(transcript(looping, with_thinking=False)) <= MAX_SEGMENTS + 1
