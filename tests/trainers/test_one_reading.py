"""The same rollout gets the same score, whichever way it comes."""

import asyncio
import json
import random
import re
from typing import NamedTuple

import pytest

from rl_rewards import Length, Sample, load
from rl_rewards.trainers import verl_compute_score
from tests.support.commands import COMMAND, run
from tests.support.policy import CHATML, Trainer, byte_tokenizer
from tests.support.rewards import values
from tests.support.server import chatml, serving
from tests.support.templates import assistant, user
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


def generate(chance, name, prefill):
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
    tokens = len(re.sub(r"<\|im_(start|end)\|>", ".", text).encode())
    return Rollout(text, 4 * right + 2 * formed - tokens / LIMIT)


@pytest.mark.parametrize("prefill", ["", "<think>", "[THINK]"])
def test_every_way_gives_the_expected_score(prefill, tmp_path):
    chance = random.Random(0)
    names = [name for name, form in FORMS.items() if form[0].startswith(prefill)]
    texts, expected = zip(*(generate(chance, name, prefill) for name in (names * 200)[:200]), strict=True)
    count = len(texts)
    byte_tokenizer().save_pretrained(tmp_path / "bytes")

    def config(**settings):
        length = {
            "type": "length",
            "max_tokens": LIMIT,
            "buffer": LIMIT,
            "tokenizer": str(tmp_path / "bytes"),
        }
        parts = {"a": {"type": "verifier"}, "f": {"type": "format"}, "l": length}
        path = tmp_path / f"{len(settings)}.yaml"
        path.write_text(json.dumps({"type": "sum", "parts": parts, "weights": {"a": 4, "f": 2}, **settings}))
        return path

    told, untold = config(prefill=prefill), config()
    scores = {"python": values(load(untold), [Sample(QUESTION, t, "54", prefill=prefill) for t in texts])}

    template = CHATML + "{% if add_generation_prompt %}" + prefill + "{% endif %}"
    scores["trl"] = load(untold)(
        prompts=[[user(QUESTION)]] * count,
        completions=[[assistant(text)] for text in texts],
        answer=["54"] * count,
        log_metric=Trainer(byte_tokenizer(), chat_template=template).log_metric,
    )

    compute_score = verl_compute_score(load(told))
    scores["verl"] = [compute_score("math", text, "54")["score"] for text in texts]

    async def get_reward():
        prompt = chatml(QUESTION) + prefill
        queries = [prompt + text + chance.choice(["<|im_end|>", "<|im_end|><pad><pad>"]) for text in texts]
        async with serving(load(untold)) as client:
            return await client.rewards(
                {"query": queries, "prompts": [prompt] * count, "labels": ["54"] * count}
            )

    scores["server"] = asyncio.run(get_reward())

    rows = "".join(json.dumps({"prompt": QUESTION, "completion": t, "answer": "54"}) + "\n" for t in texts)
    printed = run(*COMMAND, "score", told, input=rows, check=True).stdout
    scores["file"] = [json.loads(line)["score"] for line in printed.splitlines()]

    assert len({round(score) for score in expected}) == 3
    assert scores == dict.fromkeys(scores, pytest.approx(list(expected)))


@pytest.mark.parametrize("loop", ["[PAD]", "</s>\n"])
def test_a_loop_of_fillers_is_penalised_by_the_server_too(loop):
    async def get_reward():
        async with serving(Length(100, tokenizer=byte_tokenizer())) as client:
            return await client.rewards({"query": [chatml(QUESTION) + "54" + loop * n for n in (0, 1000)]})

    assert asyncio.run(get_reward()) == [0, -1]
