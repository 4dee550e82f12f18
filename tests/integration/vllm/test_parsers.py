"""vLLM's own parsers read each format as we do."""

import json

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from rl_rewards import Sample
from rl_rewards.chat.calls import Untyped
from rl_rewards.chat.markers import tags_in_replies
from rl_rewards.chat.tags import NO_TAGS
from tests.support.policy import byte_tokenizer

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
REQUEST = ChatCompletionRequest(model="m", messages=[], tools=TOOLS, tool_choice="auto")
ARGUMENTS = '{"city": "Quito", "days": 3}'
OBJECT = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
PYTHON = 'weather(city="Quito", days=3)'
QWEN_PARAMETERS = "<parameter=city>\nQuito\n</parameter>\n<parameter=days>\n3\n</parameter>"
QWEN = f"<function=weather>\n{QWEN_PARAMETERS}\n</function>"


def dsml(section, gap=""):
    tag = f"｜DSML｜{gap}"
    return (
        f'<{tag}{section}>\n<{tag}invoke name="weather">\n'
        f'<{tag}parameter name="city" string="true">Quito</{tag}parameter>\n'
        f'<{tag}parameter name="days" string="false">3</{tag}parameter>\n</{tag}invoke>\n</{tag}{section}>'
    )


CALLS = [
    ("hermes", f"<tool_call>\n{OBJECT}\n</tool_call>"),
    ("qwen3_coder", f"<tool_call>\n{QWEN}\n</tool_call>"),
    ("qwen3_coder", QWEN),
    ("seed_oss", f"<seed:tool_call>\n{QWEN}\n</seed:tool_call>"),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
        f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "kimi_k3",
        '<|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
        '<|open|>argument key="city" type="string"<|sep|>Quito<|close|>argument<|sep|>'
        '<|open|>argument key="days" type="number"<|sep|>3<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>",
    ),
    ("deepseek_v32", dsml("function_calls")),
    ("deepseek_v4", dsml("tool_calls")),
    ("deepseek_v41", dsml("calls", " ")),
    (
        "minimax_m2",
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Quito</parameter>\n'
        '<parameter name="days">3</parameter>\n</invoke>\n</minimax:tool_call>',
    ),
    (
        "minimax_m3",
        '<tool_call>\n<invoke name="weather"><city>Quito</city><days>3</days></invoke>\n</tool_call>'.replace(
            "<", "]<]minimax[>[<"
        ),
    ),
    (
        "k2_horizon",
        "<ifm|tool_calls><ifm|tool_call>weather<ifm|arg_key>city</ifm|arg_key><ifm|arg_value>Quito</ifm|arg_value>"
        "<ifm|arg_key>days</ifm|arg_key><ifm|arg_value>3</ifm|arg_value></ifm|tool_call></ifm|tool_calls>",
    ),
    (
        "minicpm5",
        '<function name="weather"><param name="city">Quito</param><param name="days">3</param></function>',
    ),
    ("llama4_pythonic", f"<|python_start|>[{PYTHON}]<|python_end|>"),
    ("pythonic", f"[{PYTHON}]"),
    ("llama3_json", OBJECT),
    ("llama3_json", f"<|python_tag|>{OBJECT}"),
    ("phi4_mini_json", f"functools[{OBJECT}]"),
    ("mistral", f"[TOOL_CALLS]weather{ARGUMENTS}"),
    ("olmo3", f"<function_calls>{PYTHON}</function_calls>"),
]
THOUGHTS = [
    ("deepseek_r1", "<think>54</think>52"),
    ("seed_oss", "<seed:think>54</seed:think>52"),
    ("minimax_m3", "<mm:think>54</mm:think>52"),
    ("k2_horizon", "<ifm|think>54</ifm|think>52"),
    (
        "kimi_k3",
        "<|open|>think<|sep|>54<|close|>think<|sep|><|open|>response<|sep|>52<|close|>response<|sep|>",
    ),
    ("muse_glimmer", " to=self<|message|>54<|eom|><|start|>assistant to=user<|message|>52"),
    ("inkling", "<|content_thinking|>54<|end_message|><|message_model|><|content_text|>52<|end_message|>"),
    ("granite", "Here is my thought process: 54 Here is my response: 52"),
    ("ernie45", "<think>54\n</think>\n\n<response>\n52\n</response>\n"),
]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    parts = ["<|open|>", "<|close|>", "<|sep|>", "<response>", "</response>", "<|eot|>"]
    tokenizer.add_tokens([tag for tag in tags_in_replies(NO_TAGS) if tag.count("<") <= 1] + parts)
    return tokenizer


@pytest.mark.parametrize(("parser", "text"), CALLS, ids=[parser for parser, _ in CALLS])
def test_calls(parser, text, tokenizer):
    found = ToolParserManager.get_tool_parser(parser)(tokenizer, REQUEST.tools).extract_tool_calls(
        text, REQUEST
    )
    expected = [(call.function.name, json.loads(call.function.arguments)) for call in found.tool_calls]
    assert len(expected) == 1

    sample = Sample("q", text, info={"tools": TOOLS})
    # vLLM takes a value's type from the schema. We keep both readings until a reward compares them.
    typed = [
        (
            name,
            {key: value.as_value() if isinstance(value, Untyped) else value for key, value in given.items()},
        )
        for name, given in sample.tool_calls
    ]
    assert (typed, sample.final_text) == (expected, "")


@pytest.mark.parametrize(("parser", "text"), THOUGHTS, ids=[parser for parser, _ in THOUGHTS])
def test_thinking(parser, text, tokenizer):
    request = ChatCompletionRequest(model="m", messages=[])
    thought, reply = ReasoningParserManager.get_reasoning_parser(parser)(tokenizer).extract_reasoning(
        text, request
    )
    assert "54" in thought
    assert Sample("Write after 'Here is my thought process:'", text).final_text == reply.strip()
