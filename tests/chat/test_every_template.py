"""Whatever a chat template that TRL ships can write, we read back."""

import json
import re
from functools import partial

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from rl_rewards import Format, Sample, ToolCalls
from rl_rewards.chat.probe import unread_call, unread_thinking
from rl_rewards.chat.tags import NO_TAGS
from tests.support.rewards import values
from tests.support.templates import TEMPLATES, assistant, call, template, tool, user

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
ARGUMENTS = {"city": "São Paulo", "days": 3}
PARAMETERS = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
}
SCHEMA = {
    "name": "weather",
    "description": "Looks.",
    "parameters": {"type": "object", "properties": PARAMETERS},
}
TOOLS = [{"type": "function", "function": SCHEMA}]
THOUGHT = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "It may be 54.")
# Generation stops at one of these, and a trainer takes it off.
END_OF_TURN = re.compile(
    r"(?:\s|</s>|</assistant>|<turn\|>|<end_of_\w+>|<｜end▁of▁sentence｜>|<\|tool_response>"
    r"|<\|(?:im_end|eot_id|end|END_OF_TURN_TOKEN|endoftext|user)\|>|<\|start_header_id\|>assistant.*)*\Z"
)


def render(name, messages, **options):
    options |= {"bos_token": "<s>", "eos_token": "</s>", "tools": options.get("tools")}
    return render_jinja_template([messages], chat_template=template(name), **options)[0][0]


def reply_as_rendered(name, *turns):
    """The text after the assistant's header, or None if the template refuses these turns."""
    try:
        asked = render(name, [user("QUESTION")], add_generation_prompt=True, tools=TOOLS)
        answered = render(name, [user("QUESTION"), *turns], tools=TOOLS)
    except Exception:
        return None
    header = asked.rpartition("QUESTION")[2]
    # The template may open or close the thinking, which the reply then shows too.
    header = re.split(r"</?think>|<\|channel>thought", header)[0]
    after_question = answered.rpartition("QUESTION")[2]
    return (
        END_OF_TURN.sub("", after_question.removeprefix(header))
        if after_question.startswith(header)
        else None
    )


def written_by(name, marker, *turns):
    reply = reply_as_rendered(name, *turns)
    return reply if reply and marker in reply else None


def call_turn(name):
    """Some templates take a call's arguments only as text."""
    turn = assistant(tool_calls=[call("weather", **ARGUMENTS)], **THOUGHT)
    if reply_as_rendered(name, turn) is None:
        turn["tool_calls"][0]["function"]["arguments"] = json.dumps(ARGUMENTS)
    return turn


def test_the_answer_is_read_without_the_thinking():
    replies = {name: written_by(name, "It is 52.", assistant("It is 52.", **THOUGHT)) for name in NAMES}
    replies = {name: reply for name, reply in replies.items() if reply}
    assert {name: Sample("q", reply).final_text for name, reply in replies.items()} == dict.fromkeys(
        replies, "It is 52."
    )

    thoughtful = [reply for reply in replies.values() if "54" in reply]
    assert len(replies) > 200 and len(thoughtful) > 90
    assert set(values(Format(prefill=""), [Sample("q", reply) for reply in thoughtful])) == {1}
    assert {Sample("q", reply[: reply.index("54") + 2]).final_text for reply in thoughtful} == {""}


def test_a_call_is_read():
    replies = {name: written_by(name, "weather", call_turn(name)) for name in NAMES}
    replies = {name: reply for name, reply in replies.items() if reply}
    assert len(replies) > 150
    for wanted, score in (([{"name": "weather", "arguments": ARGUMENTS}], 1), ([], 0)):
        samples = [Sample("q", reply, wanted, prefill="") for reply in replies.values()]
        assert dict(zip(replies, values(ToolCalls(), samples), strict=True)) == dict.fromkeys(replies, score)


def test_a_tool_loop_in_one_string_is_divided_into_turns():
    readings = {}
    for name in NAMES:
        turns = [call_turn(name), tool("RESULT") | {"name": "weather"}, assistant("It is 52.", **THOUGHT)]
        reply = written_by(name, "Paulo", *turns)
        if reply and "RESULT" in reply:
            sample = Sample("q", reply)
            readings[name] = (sample.final_text, [c.name for c in sample.tool_calls], "RESULT" in sample.text)
    assert len(readings) > 140
    assert readings == dict.fromkeys(readings, ("It is 52.", ["weather"], False))


@pytest.mark.parametrize("probe", [unread_thinking, unread_call])
def test_the_probe_refuses_none_of_them(probe):
    assert {name: unread for name in NAMES if (unread := probe(partial(render, name), NO_TAGS))} == {}
