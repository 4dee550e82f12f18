"""Random rollouts whose scores are known, for the tests that each trainer gives one rollout one score."""

import json
import random
from typing import NamedTuple

from tokenizers import Tokenizer

from tests.support.thinking import FORMS

QUESTION, LIMIT = "What is 6 * 9?", 4096
CALLS = [
    '<tool_call>\n{"name": "f", "arguments": {"a": 54}}\n</tool_call>',
    "<tool_call>\n<function=f>\n<parameter=a>\n54\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>54</arg_value>\n</tool_call>",
    '{"name": "f", "parameters": {"a": 54}}',
    '[TOOL_CALLS]f[ARGS]{"a": 54}',
    "<function_calls>f(a=54)</function_calls>",
]
HARMONY_CALLS = {
    "harmony": '<|end|><|start|>assistant to=functions.f<|channel|>commentary<|message|>{"a": 54}<|call|>',
    "bare harmony": 'assistantcommentary to=functions.f json{"a": 54}',
}
RESULTS = [
    "<|im_end|>\n<|im_start|>user\n<tool_response>\n{}\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
    "\nuser\n<tool_response>\n{}\n</tool_response>\nassistant\n",
    "<|im_end|>\n<|im_start|>tool\n{}<|im_end|>\n<|im_start|>assistant\n",
    "<|eot_id|><|start_header_id|>ipython<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "[TOOL_RESULTS]{}[/TOOL_RESULTS]",
    "<tool_result>{}</tool_result>",
]


class Rollout(NamedTuple):
    text: str
    expected: float


def generate(chance, name, prefill, count_tokens):
    """Its score is known from how it was made: 4 for the answer, 2 for the format, less its length."""
    opening, closing, end = FORMS[name]
    text = ""
    for _ in range(chance.choice([0, 0, 1, 2])):
        text += f"{opening}The answer is 54." + HARMONY_CALLS.get(name, closing + chance.choice(CALLS) + end)
        text += chance.choice(RESULTS).format("The answer is 54")
    text += f"{opening}So the answer is {chance.choice([52, 54])}. Let me check"
    reply = chance.choice(["The answer is 54.", "The answer is 52.", "I cannot tell.", None])
    if reply:
        text += closing + reply + end
    elif chance.random() < 0.5:
        text += chance.choice(["[PAD]", "</s>\n"]) * 50
    text = text.removeprefix(prefill)
    right, formed = reply == "The answer is 54.", reply is not None
    tokens = count_tokens(text)
    return Rollout(text, 4 * right + 2 * formed - tokens / LIMIT)


def expected_rollouts(prefill, count, tokenizer_folder):
    """Rollouts in each format that the prefill can open."""
    chance, tokenizer = random.Random(0), Tokenizer.from_file(f"{tokenizer_folder}/tokenizer.json")
    names = [name for name, form in FORMS.items() if form[0].startswith(prefill)]
    return [
        generate(chance, name, prefill, lambda text: len(tokenizer.encode(text).ids))
        for name in (names * count)[:count]
    ]


def rollout_config(tokenizer_folder, **settings):
    """The reward that gives those rollouts their expected scores."""
    length = {"type": "length", "max_tokens": LIMIT, "buffer": LIMIT, "tokenizer": str(tokenizer_folder)}
    parts = {"a": {"type": "verifier"}, "f": {"type": "format"}, "l": length}
    return {"type": "sum", "parts": parts, "weights": {"a": 4, "f": 2}, **settings}


def write_rollout_config(path, tokenizer_folder, **settings):
    path.write_text(json.dumps(rollout_config(tokenizer_folder, **settings)))
    return path
