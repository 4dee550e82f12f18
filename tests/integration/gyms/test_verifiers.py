"""Real rollouts of verifiers, with its own chat program, against a scripted model server."""

import asyncio
import json
import sys

import pytest
import verifiers.v1 as vf
from aiohttp import web
from verifiers.v1.runtimes import subprocess as runtimes

from rl_rewards import Normalize, RewardError, Verifier
from rl_rewards.trainers import verifiers_reward
from tests.support.docs import ROOT, runs_example
from tests.support.fake_servers import serving
from tests.support.policy import byte_tokenizer
from tests.support.rollouts import QUESTION, expected_rollouts, write_rollout_config

FILE = """
from rl_rewards import *
from rl_rewards.trainers import verifiers_reward
number = as_reward(lambda sample: float(sample.final_text), name="number")
correct = verifiers_reward({})
"""


class Problem(vf.TaskData):
    answer: str = "54"


@pytest.fixture(autouse=True)
def local_program(monkeypatch, tmp_path):
    """verifiers would download uv, and its program's libraries. This environment has them."""

    async def prepare(runtime, source, *_, **__):
        (path := runtime.workdir / "program.py").write_text(source)
        return [sys.executable, str(path)]

    monkeypatch.setattr(runtimes.SubprocessRuntime, "prepare_uv_script", prepare)
    monkeypatch.setattr(runtimes, "CACHE_DIR", tmp_path)


def chat_reply(content, finish_reason="stop", **fields):
    """A stream of one chunk."""
    choice = {"index": 0, "delta": {"role": "assistant", "content": content, **fields}}
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    chunk["choices"] = [{**choice, "finish_reason": finish_reason}]
    return web.Response(
        text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
    )


def roll_out(file, replies, *, rollouts=None, client=None, **settings):
    """Return the traces of rollouts that get these replies in turn."""
    script = iter(replies)

    async def run(url):
        config = vf.AgentConfig(
            model="m",
            harness={"id": "null"},
            runtime=vf.SubprocessConfig(),
            client={"type": "eval", "base_url": f"{url}/v1", "api_key_var": "NO_KEY", **(client or {})},
            **settings,
        )
        rewards = vf.TaskConfig(rewards={"correct": {"fn": f"{file}:correct"}})
        task = vf.Task(Problem(prompt=QUESTION, system_prompt="Be brief."), rewards)
        async with vf.Agent(config) as agent:
            return [await agent.run(task) for _ in range(rollouts or len(replies))]

    with serving(lambda _: next(script)) as server:
        return asyncio.run(run(server.url))


def reward_file(folder, reward):
    (folder / "file.py").write_text(FILE.format(reward))
    return folder / "file.py"


def test_the_recipe_pays_a_whole_right_answer_only():
    replies = [
        chat_reply("It is 54."),
        chat_reply("It is 52.", reasoning_content="Or 54"),
        chat_reply("He has 54", "length"),
    ]
    traces = roll_out(ROOT / "recipes/verifiers_reward.py", replies)
    assert [(trace.ok, trace.reward) for trace in traces] == [(True, 1), (True, 0), (True, 0)]


@runs_example("trainers/verifiers.md")
def test_a_rollout_gets_the_one_score(example, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    write_rollout_config(tmp_path / "reward.yaml", tmp_path)
    (tmp_path / "file.py").write_text(example.replace("/path/to", str(tmp_path)))
    texts, expected = zip(*expected_rollouts("", 12, tmp_path), strict=True)
    traces = roll_out(tmp_path / "file.py", list(map(chat_reply, texts)))
    assert [trace.reward for trace in traces] == pytest.approx(list(expected))
    parts = [[trace.metrics[f"sum/{name}"] for name in "afl"] for trace in traces]
    assert [4 * a + 2 * f + length for a, f, length in parts] == pytest.approx(list(expected))


def test_a_sample_without_a_score_gives_an_error_and_no_reward(tmp_path):
    for reward, cause in (("number", "could not convert"), ("Tolerate(number)", "masked a sample")):
        (folder := tmp_path / cause).mkdir()
        (trace,) = roll_out(reward_file(folder, reward), [chat_reply("oops")])
        assert not trace.ok and cause in trace.errors[-1].message
        assert trace.rewards["correct"] is None


def test_the_sample_has_every_turn_after_the_prompt(tmp_path):
    call = {"index": 0, "id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 54}'}}
    replies = [chat_reply(None, "tool_calls", tool_calls=[call]), chat_reply("54")]
    reward = f"Log(as_reward(lambda s: s.tool_calls[0].arguments['a']), '{tmp_path}/log.jsonl')"
    (trace,) = roll_out(reward_file(tmp_path, reward), replies, rollouts=1)
    assert trace.reward == 54
    row = json.loads((tmp_path / "log.jsonl").read_text())
    assert [message["content"] for message in row["prompt"]] == ["Be brief.", QUESTION]
    assert [message["role"] for message in row["completion"]] == ["assistant", "tool", "assistant"]
    assert (row["reference"], row["truncated"]) == ("54", False)


def test_in_training_the_sampled_tokens_are_counted(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)

    def generated(text, finish_reason):
        ids = tokenizer.encode(text)
        logprobs = {"content": [{"token": f"token_id:{token}", "logprob": -1.0} for token in ids]}
        return {"choices": [{"token_ids": ids, "logprobs": logprobs, "finish_reason": finish_reason}]}

    file = reward_file(tmp_path, "Sum({'right': Verifier(), 'length': Length(100, buffer=100)})")
    replies = [generated("It is 54.<|im_end|>", "stop"), generated("He has 54", "length")]
    traces = roll_out(file, replies, client={"type": "train", "renderer_model_name": str(tmp_path)})
    assert [trace.reward for trace in traces] == pytest.approx([1 - 0.10, -0.09])


def test_a_reward_that_needs_groups_is_refused():
    with pytest.raises(RewardError, match="prime-rl"):
        verifiers_reward(Normalize(Verifier()))
