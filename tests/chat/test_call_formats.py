"""Calls are written by real chat templates, and read back by transformers' parser as well as by ours."""

import json

import pytest
from transformers.utils.chat_parsing import parse_response

from rl_rewards import Sample, ToolCalls
from rl_rewards.core.sample import read
from tests.support.templates import assistant, call, generated, render, user

TYPED = {"n": 1, "x": -2.5, "text": 'a "b", {c}: é\nd', "deep": {"k": [1, None, True], "e": {}}}
STRINGS = {"city": "São Paulo", "code": "if a < b:\n    f('x')"}
TOOLS = {"tools": [{"name": "f"}]}
HERMES = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def pairs(sample):
    return [(found.name, found.arguments) for found in sample.tool_calls]


@pytest.mark.parametrize(
    ("name", "parser", "arguments", "count"),
    [
        ("qwen2_5", "qwen3", TYPED, 2),
        ("qwen3", "qwen3", TYPED, 2),
        ("qwen3_5_think", "qwen3_5", STRINGS, 2),
        ("qwen3_coder", "qwen3_5", STRINGS, 2),
        ("glm4moe", "glm4moe", STRINGS, 2),
        ("glm4_7", "glm4moe", STRINGS, 2),
        ("llama3_1", "llama3", TYPED, 1),
        ("gptoss", "gptoss", TYPED, 1),
        ("gemma4_v4", "gemma4", TYPED | {"deep": {"k": [1, True]}}, 2),
        ("mistral_medium_3_5", None, TYPED, 2),
        ("olmo3_instruct", None, TYPED, 2),
        ("lfm2_2_5", None, {"n": 1, "text": "a b"}, 2),
    ],
)
def test_calls_as_templates_write_them(name, parser, arguments, count):
    from trl import chat_template_utils

    expected = [("get_weather", arguments), ("now", {})][:count]
    thought = f"Perhaps {HERMES}" if name != "gptoss" else "Perhaps"
    turn = assistant(tool_calls=[call(n, **a) for n, a in expected], reasoning_content=thought)
    prompt, text = generated(name, [user("q")], [turn | {"thinking": thought}])
    if parser:
        parsed = parse_response(text, getattr(chat_template_utils, f"{parser}_template"), prefix=prompt)
        assert [(c["function"]["name"], c["function"]["arguments"]) for c in parsed["tool_calls"]] == expected
        assert pairs(Sample(prompt, [parsed])) == expected
    for end in ("\n", "<|im_end|>", "<|eot_id|>", "</s>", "<|tool_response>"):
        text = text.removesuffix(end)
    sample = Sample(prompt, text, info=TOOLS)
    assert (pairs(sample), sample.final_text, read(sample).malformed_calls) == (expected, "", 0)


@pytest.mark.parametrize("text", ["Hm.\n</think>\n\nIt is 4.", "</think>4", "Hm. <think> again</think>4"])
def test_opened_thinking_ends_where_the_parser_ends_it(text):
    from trl.chat_template_utils import deepseek_r1_distill_template

    prompt = render("deepseek_r1_distill", [user("q")], add_generation_prompt=True)
    expected = parse_response(text, deepseek_r1_distill_template, prefix=prompt)["content"]
    assert Sample(prompt, text).final_text == expected


@pytest.mark.parametrize(
    "completion",
    [
        '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]',
        '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}',
        '<tool_call>\n{"name": "f", "parameters": {"a": 1}}\n</tool_call>',
        '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>',
        '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}',
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>',
        'analysisHmassistantcommentary to=functions.f json{"a": 1}',
        ' to=functions.fcommentary json{"a": 1}',
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": 1}'
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        '<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"a": 1}\n```<｜tool▁call▁end｜>',
        [assistant(None, tool_calls=[{"function": {"name": "f", "arguments": '{"a": 1}'}}])],
        [assistant(tool_calls=[{"name": "f", "arguments": {"a": 1}}])],
        [assistant(function_call={"name": "f", "arguments": '{"a": 1}'})],
        [assistant([{"type": "tool_use", "id": "x", "name": "f", "input": {"a": 1}}])],
    ],
)
def test_other_spellings(completion):
    sample = Sample("q", completion)
    assert (pairs(sample), sample.final_text) == ([("f", {"a": 1})], "")
    assert sample.text == (completion if isinstance(completion, str) else HERMES)


def test_calls_come_in_order_and_the_words_around_them_stay():
    lines = '<tool_call>\n{"name": "g"}\n{"name": "h"}\n</tool_call>'
    first = assistant(f"<think>{HERMES}</think>{lines}<think>Hm</think>", tool_calls=[call("i")])
    sample = Sample("q", [first, assistant(f"Before.{HERMES}After.")])
    assert [found.name for found in sample.tool_calls] == ["g", "h", "i", "f"]
    assert sample.final_text == "Before.\nAfter."
    assert Sample("q", HERMES, prefill="<think>").tool_calls == []


def test_xml_values_stay_strings_and_keep_their_indentation():
    text = "<tool_call><function=f><parameter=a>\n1\n</parameter><parameter=b>\n  x\n</parameter></function>"
    assert pairs(Sample("q", text + "</tool_call>")) == [("f", {"a": "1", "b": "  x"})]


@pytest.mark.filterwarnings("error")
def test_python_calls():
    text = (
        "<function_calls>\nmath.hypot(at=(3, -4), exact=True, unit=None, like='\\d+\\n')\n</function_calls>"
    )
    expected = {"at": [3, -4], "exact": True, "unit": None, "like": "\\d+\n"}
    assert pairs(Sample("q", text)) == [("math.hypot", expected)]


def test_markers_in_a_parsed_calls_arguments_are_only_text():
    text = "</tool_call></think>4<tool_response>"
    sample = Sample("q", [assistant("Saving.", tool_calls=[call("save", text=text)])])
    assert (pairs(sample), sample.final_text) == ([("save", {"text": text})], "Saving.")


def test_an_answer_in_json_with_other_keys_is_no_call():
    text = '{"name": "f", "parameters": {}, "about": "g"}'
    sample = Sample("q", text, info=TOOLS)
    assert (sample.final_text, sample.tool_calls) == (text, [])


UNTAGGED = [
    '{"name": "f", "parameters": {"a": "1"}}',
    '{"name": "f", "arguments": {"a": "1"}}',
    '[{"name": "f", "arguments": {"a": "1"}}]',
    'functools[{"name": "f", "arguments": {"a": "1"}}]',
    '[f(a="1")]',
    '<function name="f"><param name="a">1</param></function>',
]


@pytest.mark.parametrize("text", UNTAGGED)
@pytest.mark.parametrize("thinking", ["", "<think>Hm</think>\n"])
def test_a_call_that_could_be_ordinary_text_needs_a_sign_of_tools(text, thinking):
    reply, schema = thinking + text, json.dumps({"name": "f", "description": "Does.", "parameters": {}})
    for no_tools in ({}, {"tools": []}, {"tools": None}, {"function": "sin(x)"}):
        sample = Sample("q", reply, info=no_tools)
        assert (sample.final_text, sample.tool_calls) == (text, [])
    for sample in (
        Sample("q", reply, info=TOOLS),
        Sample("q", reply, info={"function": f"[{schema}]"}),
        Sample([{"role": "system", "content": f"You have: {schema}"}, user("q")], reply),
        Sample("Reply only with calls, as [func(x=1)].", reply),
        Sample("q", [assistant(reply), {"role": "tool", "content": "2"}]),
    ):
        assert (sample.final_text, pairs(sample)) == ("", [("f", {"a": "1"})])
    wanted, unwanted = (Sample("q", reply, calls) for calls in ([{"name": "f", "arguments": {"a": "1"}}], []))
    assert [score.value for score in ToolCalls().score([wanted, unwanted])] == [1, 0]


@pytest.mark.parametrize(
    "tag", ["</tool_call>", "<tool_call>", "</think>", "<think>", "<tool_response>", "[TOOL_CALLS]"]
)
@pytest.mark.parametrize(
    "layout",
    [
        '<tool_call>{"name": "f", "arguments": {"a": "x TAG y TAG"}}</tool_call>',
        "<tool_call><function=f><parameter=a>x TAG y TAG</parameter></function></tool_call>",
        "<function_calls>f(a='x TAG y TAG')</function_calls>",
        '[TOOL_CALLS]f[ARGS]{"a": "x TAG y TAG"}',
        '{"name": "f", "parameters": {"a": "x TAG y TAG"}}',
        '<|channel|>commentary to=functions.f<|message|>{"a": "x TAG y TAG"}<|call|>',
    ],
)
def test_a_tag_in_a_calls_argument_is_content(layout, tag):
    sample = Sample("q", layout.replace("TAG", tag) + HERMES, info=TOOLS)
    assert (pairs(sample), sample.final_text) == ([("f", {"a": f"x {tag} y {tag}"}), ("f", {"a": 1})], "")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


MALFORMED = {
    "cut off": HERMES.removesuffix("</tool_call>"),
    "empty": "<tool_call></tool_call>",
    "prose": "<tool_call>The answer is 52</tool_call>",
    "no object": "<tool_call>[52]</tool_call>",
    "no name": '<tool_call>{"arguments": {}}</tool_call>',
    "list of arguments": '<tool_call>{"name": "f", "arguments": [52]}</tool_call>',
    "nan": '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
    "surplus": '<tool_call>{"name": "f"} The answer is 52</tool_call>',
    "deep": f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'a': nested(100)}})}</tool_call>",
    "very deep": "<tool_call>" + "[" * 500_000 + "</tool_call>",
    "huge": '<tool_call>{"name": "f", "arguments": {"a": "' + "x" * 1_000_000 + '"}}</tool_call>',
    "open parameters": "<tool_call><function=f>" + "<parameter=a>" * 70_000 + "</function></tool_call>",
    "llama": '{"name": "f", "parameters": {"a": 52',
    "mistral": "[TOOL_CALLS]f[ARGS]{52",
    "harmony": "<|channel|>commentary to=functions.f<|message|>52<|call|>",
    "overflow": "<function_calls>f(x=" + "9" * 400 + "+1j)</function_calls>",
    "unclosed around another format": "<tool_call><function=f></function>",
    "open element": "]<]minimax[>[<tool_call>]<]minimax[>[<invoke name=f>]<]minimax[>[</tool_call>",
    "positional": "<function_calls>f(52)</function_calls>",
    "expression": "<function_calls>f(a=9**9**9)</function_calls>",
    "statement": "<function_calls>import os</function_calls>",
    "chain": "<function_calls>f(a=" + "1+" * 300_000 + "1)</function_calls>",
    "parsed": [assistant(tool_calls=[{"function": {"name": "f", "arguments": "{52"}}])],
    "parsed and deep": [assistant(tool_calls=[call("f", a=nested(5000))])],
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_call_is_counted_and_is_no_answer(name):
    sample = Sample("q", MALFORMED[name], info=TOOLS)
    assert (sample.tool_calls, sample.final_text, read(sample).malformed_calls) == ([], "", 1)
    assert sample.text
