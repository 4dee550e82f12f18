"""Judges whose thinking cannot be switched off, with their real chat templates."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from rl_rewards import Judge, Sample, Tolerate
from rl_rewards.errors import UsageError
from tests.support.fake_servers import chat, error, is_trial, token
from tests.support.templates import template

SAMPLE = Sample("What is 1+1?", "two", "2")
ALWAYS_THINK = ["gptoss", "qwen3_thinking_2507", "glm5_3", "olmo3_think", "deepseek_r1_distill", "inkling"]
ANSWER_AT_ONCE = ["qwen3", "qwen3_5_think", "glm5_2", "qwen3_instruct_2507", "llama3_1"]
REFUSED = "thinks before it answers.*Set reasoning_tokens"
LABEL = token(" no", {" no": 0.75, " yes": 0.25})


def owned_by(owner):
    return {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}}


def rendering(name, answer):
    """A server that shows its prompts as vLLM and llama.cpp do. Its tokens are characters."""

    def render(body):
        options = {"bos_token": "", "add_generation_prompt": True, **body.get("chat_template_kwargs", {})}
        return render_jinja_template([body["messages"]], chat_template=template(name), **options)[0][0]

    def route(seen):
        if seen.path == "/tokenize":
            return {"tokens": list(map(ord, render(seen.body))) if "messages" in seen.body else [7]}
        if seen.path == "/detokenize":
            return {"prompt": "".join(map(chr, seen.body["tokens"]))}
        return {"prompt": render(seen.body)} if seen.path == "/apply-template" else answer(seen)

    return route


def writes(seen, *texts):
    tokens = [token(text) if isinstance(text, str) else text for text in texts]
    limit = seen.body.get("max_tokens", len(tokens))
    return chat(*tokens[:limit], finish_reason="length" if limit < len(tokens) else "stop")


def parsed(reply):
    """The reply as a reasoning parser gives it."""
    message = reply["choices"][0]["message"]
    thinking, _, text = message["content"].partition("</think>")
    message.update(reasoning_content=thinking, content=text or None)
    return reply


def score(server, **options):
    with Tolerate(Judge("m", server.url, **options)) as reward:
        return reward.score([SAMPLE])[0]


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
@pytest.mark.parametrize("name", ALWAYS_THINK)
def test_a_template_that_always_thinks_is_refused_before_any_verdict(serve, owner, name):
    server = serve(rendering(name, lambda _: chat(token("Yes"))), owned_by(owner))
    with pytest.raises(UsageError, match=REFUSED):
        score(server)
    assert not any(seen.path.endswith("completions") for seen in server.seen)


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
@pytest.mark.parametrize("name", ANSWER_AT_ONCE)
def test_a_template_that_can_answer_at_once_is_used(serve, owner, name):
    assert score(serve(rendering(name, lambda _: chat(LABEL)), owned_by(owner))).value == pytest.approx(0.25)


def test_the_template_is_tried_with_the_users_own_arguments(serve):
    server = serve(rendering("deepseekv3_v5", lambda _: chat(LABEL)), owned_by("vllm"))
    assert score(server).status == "ok"
    with pytest.raises(UsageError, match=REFUSED):
        score(server, extra_body={"chat_template_kwargs": {"thinking": True}})


HARMONY = ["<|channel|>", "analysis", "<|message|>", "Yes", "<|end|>", "<|start|>", "assistant"]
HARMONY += ["<|channel|>", "final", "<|message|>"]
THINKERS = {
    "gpt-oss": lambda seen: writes(seen, *HARMONY, LABEL),
    "own tag": lambda seen: writes(seen, "<think>", "Yes", "</think>", LABEL),
    "tag in the prompt": lambda seen: writes(seen, "Okay", " yes", "</think>", LABEL),
    "parser": lambda seen: parsed(writes(seen, "Yes", " or", "</think>", LABEL)),
}


@pytest.mark.parametrize("thinker", THINKERS.values(), ids=THINKERS)
def test_on_any_other_server_its_replies_show_it_and_reasoning_tokens_is_the_cure(serve, thinker):
    server = serve(thinker, owned_by("sglang"))
    with pytest.raises(UsageError, match=REFUSED):
        score(server)
    assert score(server, reasoning_tokens=64).value == pytest.approx(0.25)
    with Judge("m", server.url) as judge:
        _, labels = judge.self_check()
    assert labels.passed is False and "reasoning_tokens" in labels.found


def test_a_verdict_from_text_that_thinking_cuts_off_is_refused(serve):
    server = serve(lambda seen: parsed(writes(seen, *["Hm"] * 99, "</think>", "no")), owned_by("sglang"))
    with pytest.raises(UsageError, match=REFUSED):
        score(server, verdict="text")
    assert score(server, verdict="text", reasoning_tokens=200).value == 0


def test_a_parser_that_files_a_direct_answer_under_thinking_does_no_harm(serve):
    assert score(serve(lambda seen: parsed(writes(seen, LABEL)))).value == pytest.approx(0.25)


def test_a_policy_that_talks_the_judge_into_thinking_does_not_end_the_run(serve):
    server = serve(lambda seen: writes(seen, "Otter" if is_trial(seen) else "<think>"))
    assert score(server).status == "masked"


def test_a_server_that_was_down_for_the_probe_is_not_refused_for_thinking_that_it_can_stop(serve):
    def answer(seen):
        return writes(seen, LABEL if "chat_template_kwargs" in seen.body else "<think>")

    def starting(seen):
        if seen.path.endswith("completions"):
            server.answer = rendering("qwen3", answer)
        return error(503)

    server = serve(starting, owned_by("vllm"))
    assert score(server).value == pytest.approx(0.25)


@pytest.mark.parametrize("name", ALWAYS_THINK[:3])
def test_after_thinking_that_is_cut_off_the_verdict_is_begun_for_it(serve, name):
    def answer(seen):
        is_begun = seen.body.get("continue_final_message") and seen.body["messages"][-1]["content"]
        return writes(seen, LABEL) if is_begun == "Verdict:" else writes(seen, *["Yes"] * 99)

    server = serve(rendering(name, answer), owned_by("vllm"))
    assert score(server, reasoning_tokens=8).value == pytest.approx(0.25)


@pytest.mark.parametrize(("options", "value"), [({}, 0.25), ({"verdict": "text"}, 0)])
def test_a_judge_whose_reply_cannot_be_begun_gets_room_to_think_again(serve, options, value):
    def answer(seen):
        thoughts = 999 if len(seen.body["messages"]) == 1 and not is_trial(seen) else 70
        return parsed(writes(seen, *["Yes "] * thoughts, "</think>", LABEL))

    server = serve(answer, owned_by("sglang"))
    assert score(server, reasoning_tokens=99, **options).value == pytest.approx(value)
    assert "raise reasoning_tokens" in score(server, reasoning_tokens=9, **options).parts["failure"].reason
