"""Whatever the policy writes gets the outcome ok, and takes work in proportion to its length."""

import pickle
import random
import sys

import pytest

from rl_rewards import Format, Instructions, Length, Sample, ToolCalls, Verifier, as_reward
from rl_rewards.chat import call_formats, channels, markers, simple
from rl_rewards.chat.tags import NO_TAGS
from rl_rewards.core.sample import read
from rl_rewards.plain import json_line
from rl_rewards.rewards.judge import transcripts
from tests.support.policy import byte_tokenizer
from tests.support.templates import assistant, call, tool

TAGS = {"thinking": "ponder", "call": "search", "result": "information"}
MARKUP = sorted({*markers.tags_in_replies(NO_TAGS), *simple.CUES, *channels.BARE_CUES})
VALUES = [
    *(
        "1",
        "1e999",
        "9" * 400,
        "9" * 5000,
        "9" * 400 + "+1j",
        "1j",
        "-0.0",
        "NaN",
        "b'x'",
        "{1}",
        "{(1,): 2}",
    ),
    *(
        "...",
        "'\\ud800'",
        '"\\u0000"',
        "\ud800",
        "\0",
        "[" * 70 + "]" * 70,
        "(" * 300,
        "*a",
        "{**a}",
        "f'{a}'",
    ),
]
CALLS = [
    '{"name": "f", "arguments": {"a": VALUE}}',
    '{"name": VALUE, "parameters": VALUE}',
    "f(a=VALUE)",
    "[f(a=VALUE), VALUE]",
    'f[ARGS]{"a": VALUE}',
    "call:f{a:VALUE}",
    "f<arg_key>a</arg_key><arg_value>VALUE</arg_value>",
    "<function=f><parameter=a>VALUE</parameter></function>",
    '<invoke name="f"><parameter name="a" string="false">VALUE</parameter></invoke>',
    "]<]minimax[>[<invoke name=f>]<]minimax[>[<a>VALUE]<]minimax[>[</a>]<]minimax[>[</invoke>",
]
WORDS = [
    *("`", "```", "\n```\n", "```python\n", "~~~\n", "\n", " ", '"', "\\", "{", "}", "[", "]", "4", "Hm, so"),
    *("analysis", "final", " to=functions.f", "<|channel|>final<|message|>", "tool\n", "\nassistant\n", "f>"),
    *(
        "<|channel|>commentary to=f<|message|>",
        "<response>",
        "</response>",
        "<answer>",
        "</answer>",
        "functools",
    ),
    *(
        "<ponder>",
        "</ponder>",
        "<search>",
        "</search>",
        "<information>",
        "</information>",
        "</tool_response>",
    ),
]
ROW = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}


def random_text(chance):
    parts = []
    for _ in range(chance.randrange(12)):
        body = chance.choice(CALLS).replace("VALUE", chance.choice(VALUES))
        opening, form = chance.choice(list(call_formats.FORMATS.items()))
        whole_call = opening + body + (form.closing_tag or "")
        parts.append(chance.choice([chance.choice(MARKUP), chance.choice(WORDS), body, whole_call]))
    return "".join(parts)


def all_views(sample):
    shown = transcripts.render(transcripts.transcript(sample, with_thinking=False), 300, str)
    return [
        sample.text,
        sample.final_text,
        sample.tool_calls,
        sample.messages,
        read(sample).for_template(),
        shown,
    ]


@pytest.mark.parametrize("seed", range(3))
def test_any_text_gets_the_outcome_ok(seed):
    chance = random.Random(seed)
    facts = []
    for _ in range(1000):
        text, other = random_text(chance), random_text(chance)
        parsed = assistant(text, reasoning_content=other, tool_calls=[call("f", a=other)])
        completion = chance.choice([text, text, [assistant(text)], [parsed, tool(other), assistant(other)]])
        prefill = chance.choice(["", "<think>", "<|channel|>analysis<|message|>"])
        facts.append((completion, {"prefill": prefill, "tags": chance.choice([None, TAGS])}))

    wanted = [{"name": "f", "arguments": {"a": 1.5}}]
    for reward, reference, info in (
        (Verifier(), "4", {}),
        (Format(answer=True), None, {}),
        (Format("4", think=True), None, {}),
        (Instructions(), None, ROW),
        (ToolCalls(), wanted, {}),
        (ToolCalls(match="bfcl"), [{"f": {"a": [1.5, [1.5]]}}], {}),
        (Length(100, tokenizer=byte_tokenizer()), None, {}),
        (as_reward(lambda sample: len(json_line(all_views(sample))) + len(pickle.dumps(sample))), None, {}),
    ):
        samples = [Sample("q", completion, reference, info=info, **others) for completion, others in facts]
        for sample, score in zip(samples, reward.score(samples), strict=True):
            assert score.status == "ok", (reward, score.reason, sample)


def lines_run(text):
    """The lines of Python that reading a text runs. Unlike time, they do not depend on the machine."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sample, before = Sample("q", text, info={"tools": [{"name": "f"}]}, tags=TAGS), sys.gettrace()
    sys.settrace(trace)
    try:
        all_views(sample)
    finally:
        sys.settrace(before)
    return count


def loops(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        opening, loop, ending = (
            "".join(chance.choices(MARKUP + WORDS + CALLS, k=chance.randint(1, 3))) for _ in "abc"
        )
        yield opening, loop.replace("VALUE", "1"), ending


def test_a_loop_costs_steps_in_proportion_to_its_length(monkeypatch):
    monkeypatch.setattr("rl_rewards.chat.turns._MIN_REREAD_CHARS", 0)
    for opening, loop, ending in loops(0, 150):
        short, long = (lines_run(opening + loop * repeats + ending) for repeats in (50, 200))
        assert long < 5 * short, (opening, loop, ending)


def test_a_long_loop_is_read():
    """No count of lines shows a search in quadratic time, but that would outlast the suite's limit."""
    for opening, loop, ending in loops(1, 25):
        sample = Sample("q", opening + loop * (300_000 // len(loop)) + ending, tags=TAGS)
        assert len(read(sample).with_tools().final_text) <= len(sample.completion)


def has_call(sample):
    return len(sample.tool_calls)


@pytest.mark.parametrize("depth", [60, 70, 500, 5000])
def test_a_deep_call_reaches_a_worker_process_and_reads_the_same(depth):
    value = []
    for _ in range(depth):
        value = [value]
    sample = Sample("q", [assistant(tool_calls=[call("f", a=value)])])
    with as_reward(has_call, processes=1) as reward:
        assert reward.score([sample])[0].value == has_call(sample) == (depth < 64)
