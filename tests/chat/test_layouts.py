"""Each layout of a conversation reads as the same rollout, wherever a sample comes from."""

import json
from urllib.request import Request, urlopen

import pytest

from rl_rewards import Sample, Verifier
from rl_rewards.errors import UsageError
from tests.support.server import serve_command

CALL = {"name": "times", "arguments": {"a": 3, "b": 4}}


def blocks(role, **values):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in values.items()]}


PROMPTS = {
    "chat": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "3 x 4?"}],
    "sharegpt": [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "3 x 4?"}],
    "sharegpt's names": [{"role": "system", "content": "Be brief."}, {"role": "human", "content": "3 x 4?"}],
    "bfcl": [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "3 x 4?"}]],
    "blocks": [blocks("system", text="Be brief."), blocks("user", text="3 x 4?")],
    "request": {"instructions": "Be brief.", "input": "3 x 4?", "tools": []},
}
ITEMS = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Maybe 13."}]},
    {"type": "function_call", "call_id": "c", "name": "times", "arguments": json.dumps(CALL["arguments"])},
    {"type": "function_call_output", "call_id": "c", "output": "14"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It is 12."}]},
]
COMPLETIONS = {
    "sharegpt": [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "14"},
        {"from": "gpt", "value": "It is 12."},
    ],
    "blocks": [
        blocks("assistant", reasoning="Maybe 13.", tool_call=json.dumps(CALL)),
        blocks("tool", text="14"),
        blocks("assistant", text="It is 12."),
    ],
    "items": ITEMS,
    "items padded by Arrow": [dict.fromkeys(("role", "content", "name", "output")) | item for item in ITEMS],
    "response": {"id": "r", "output": ITEMS},
}


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("completion", COMPLETIONS)
def test_every_layout_gives_the_same_rollout(prompt, completion):
    sample = Sample(PROMPTS[prompt], COMPLETIONS[completion])
    assert (sample.question, sample.final_text) == ("3 x 4?", "It is 12.")
    assert [call._asdict() for call in sample.tool_calls] == [CALL]
    assert [message["role"] for message in sample.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert ("Maybe 13." in sample.text) == (completion != "sharegpt")
    assert "14" not in sample.text


def test_a_trainers_call_reads_them_too():
    completions = list(COMPLETIONS.values())
    count = len(completions)
    call = {"prompts": [PROMPTS["sharegpt"]] * count, "completions": completions}
    assert Verifier()(**call, expected_answer=["12"] * count) == [1] * count
    assert Verifier()(**call, expected_answer=["14"] * count) == [0] * count


def test_a_responses_messages_are_one_turn_even_with_no_reasoning_among_them():
    output = [ITEMS[-1], ITEMS[-1] | {"content": [{"type": "output_text", "text": " Bye."}]}]
    assert Sample("q", {"output": output}).completion == [{"role": "assistant", "content": "It is 12. Bye."}]


def test_the_server_reads_them_too(tmp_path):
    samples = [
        {"prompt": PROMPTS["sharegpt"], "completion": each, "reference": "12"}
        for each in COMPLETIONS.values()
    ]
    with serve_command(tmp_path, "verifier") as server:
        request = Request(f"{server.url}/v1/rewards", json.dumps({"samples": samples}).encode())
        with urlopen(request) as reply:
            scores = json.load(reply)["scores"]
    assert [score["score"] for score in scores] == [1] * len(samples)


def test_chat_messages_are_not_copied():
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?", "image": None}]}]
    completion = [{"role": "assistant", "content": None}, {"role": "ipython", "content": [{"type": "file?"}]}]
    sample = Sample(prompt, completion)
    assert sample.prompt is prompt and sample.completion is completion


def test_a_picture_under_value_is_found():
    assert Sample([blocks("user", image_url="a.png", text="Who?")], "").images == ["a.png"]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "model", "parts": [{"text": "It is 12."}]},
        {"role": "assistant", "text": "It is 12."},
        {"role": "assistant", "content": [{"type": "text", "content": "It is 12."}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "It is 12."}]},
    ],
)
def test_text_under_another_key_is_not_lost(message):
    assert Sample("q", [message]).final_text == "It is 12."


@pytest.mark.parametrize(
    "block", [{"type": "markdown", "text": "12"}, {"type": "text", "body": "12"}, {"a": 1}]
)
def test_an_unknown_block_is_an_error_and_no_empty_reply(block):
    with pytest.raises(UsageError, match="has the block"):
        Sample("q", [{"role": "assistant", "content": [block]}])


def test_an_unknown_speaker_is_an_error():
    with pytest.raises(UsageError, match="a turn is from 'narrator'"):
        Sample([{"from": "narrator", "value": "Hi"}], "")


def test_a_call_that_is_not_json_is_malformed_and_no_error():
    sample = Sample("q", [{"from": "function_call", "value": '{"name": '}])
    assert sample.tool_calls == [] and "<tool_call>" in sample.text
