"""Real GRPO steps on a mix of tasks, and through TRL's own tool loop."""

import json
import sys

import pytest

from rl_rewards import Log, ToolCalls
from tests.support.commands import run
from tests.support.docs import ROOT
from tests.support.fake_servers import chat, serving, token
from tests.support.policy import byte_tokenizer, tiny_policy
from tests.support.templates import template

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def judge():
    with serving(lambda seen: chat(token("no", {"no": 0.99, "yes": 0.01}))) as server:
        yield server


def test_the_mixed_recipe_audits_and_trains_on_every_route(tmp_path, judge):
    flags = "--max_steps 2 --per_device_train_batch_size 10 --num_generations 2 --max_completion_length 6"
    command = [ROOT / "recipes/trl_grpo_mixed.sh", ROOT / "recipes/mixed.jsonl", *flags.split()]
    command += ["--model", tiny_policy(tmp_path / "policy"), "--held_out", "2", "--held_out_tries", "1"]
    ran = run(*command, cwd=tmp_path, check=True, env={"PYTHON": sys.executable, "JUDGE_URL": judge.url})
    assert "route: no findings." in ran.stdout
    assert "Held-out mean reward: " in ran.stdout
    log = records(tmp_path / "runs/grpo/rewards.jsonl")
    assert {record["status"] for record in log} == {"ok"}
    assert {(record["info"]["task"], *record["parts"]) for record in log} == {
        (task, task) for task in ("math", "code", "instructions", "chat")
    }


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def test_tool_calls_in_trls_tool_loop(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    right, wrong = (
        f'<tool_call>\n{{"name": "add", "arguments": {{"a": 2, "b": {b}}}}}\n</tool_call>' for b in (3, 4)
    )
    turns = [right, wrong, f"{right}\n{wrong}", '<tool_call>\n{"name": \n</tool_call>']
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template("qwen3_instruct_2507")

    class Scripted(GRPOTrainer):
        """Random weights would never call a tool. Parsing, running the tools and the update are TRL's."""

        def _generate_single_turn(self, prompt_ids, *arguments, **options):
            has_result = "<tool_response>" in tokenizer.decode(prompt_ids[0])
            texts = ["It is 5."] * len(prompt_ids) if has_result else turns
            _, *rest = super()._generate_single_turn(prompt_ids, *arguments, **options)
            return [tokenizer.encode(text + "<|im_end|>") for text in texts], *rest

    row = {
        "prompt": [{"role": "user", "content": "What is 2 + 3?"}],
        "answers": json.dumps([{"name": "add", "arguments": {"a": 2, "b": 3}}]),
    }
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 400}
    config = GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        generation_kwargs={"max_new_tokens": 1},
        **sizes,
    )
    trainer = Scripted(
        tiny_policy(tmp_path / "policy"),
        reward_funcs=Log(ToolCalls(partial=True), tmp_path / "log.jsonl"),
        args=config,
        train_dataset=Dataset.from_list([row] * 4),
        processing_class=tokenizer,
        tools=[add],
    )
    trainer.train()
    log = records(tmp_path / "log.jsonl")
    assert [record["score"] for record in log] == [1, 0, 0.5, 0]
    results = [[turn["content"] for turn in record["completion"] if turn["role"] == "tool"] for record in log]
    assert results == [["5"], ["6"], ["5", "6"], []]
    assert trainer.state.log_history[0]["grad_norm"] > 0
