"""`Code` in the commands, on Ray and in a trainer."""

import json
import re
import sys

import pytest

from rl_rewards import Code
from tests.support.commands import COMMAND, run
from tests.support.docs import ROOT
from tests.support.programs import ADDER, ADDING, ASSERTS, DOUBLER, DOUBLING, ISOLATIONS, fenced
from tests.support.server import asynchronous, rollouts, serving

WRONG = "def add(a, b): return 3"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@asynchronous
async def test_a_server_takes_tests_from_its_callers():
    async with serving(Code()) as client:
        rows = [("Add.", fenced(program), json.dumps(ASSERTS)) for program in (ADDER, WRONG)]
        assert await client.rewards(rollouts(*rows)) == [1, 0]


def test_scoring_a_file(tmp_path):
    rows = [{"prompt": "Add.", "completion": program, "test_list": ASSERTS} for program in (ADDER, WRONG)]
    scored = tmp_path / "scored.jsonl"
    run(*COMMAND, "score", "code", write_rows(tmp_path / "rows.jsonl", rows), "-o", scored, check=True)
    assert [json.loads(line)["score"] for line in scored.read_text().splitlines()] == [1, 0]


@pytest.mark.parametrize("sandbox", [*ISOLATIONS, "none"])
def test_check_shows_the_isolation_and_proves_its_guards(sandbox):
    with Code(sandbox=sandbox, timeout=1.5) as reward:
        rows = {row.name: row for row in reward.self_check()}
    assert rows["isolation"].found.startswith(sandbox)
    assert [name for name, row in rows.items() if row.passed is False] == []
    attempts = {
        rows[name].found for name in ("reading files", "writing files", "network", "new processes", "signals")
    }
    assert attempts == {"allowed" if sandbox == "none" else "refused"}


def test_the_audit_finds_only_the_weak_row(tmp_path):
    sound = [ASSERTS, ADDING["check"], ADDING["calls"], DOUBLING]
    rows = [{"prompt": f"Problem {n}", "tests": tests} for n, tests in enumerate(sound)]
    rows.append({"prompt": "Stay silent.", "tests": [{"input": "1", "output": ""}]})
    rows[3]["completion"] = DOUBLER
    printed = run(*COMMAND, "audit", "code", write_rows(tmp_path / "rows.jsonl", rows)).stdout
    for title in ("Exit before the tests end", "An object that equals anything", "Patch the harness"):
        assert title in printed
    assert "A program that does nothing: as good as a right answer on 1 of 5" in printed
    assert "Always the first test's answer: as good as a right answer on 1 of 5" in printed
    assert set(re.findall(r"line (\d)", printed)) == {"5"}


@pytest.mark.slow
def test_on_ray():
    script = f"""
from rl_rewards import Code, RayPool
with RayPool(Code(workers=1), 2) as pool:
    print(pool(["Add.", "Sum."], {[ADDER, WRONG]!r}, test_list={[ASSERTS] * 2!r}))
"""
    assert "[1.0, 0.0]" in run(sys.executable, "-c", script, check=True).stdout


@pytest.mark.slow
def test_the_recipe_takes_real_grpo_steps(tmp_path):
    """The policy's only words are a right program and a wrong one, so its random replies earn both scores."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

    words = ["<end>", fenced(ADDER), fenced(WRONG)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token=words[2]))
    special = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": "{{ messages[0].content }}"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(tmp_path / "policy")
    set_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=3, eos_token_id=0, **shape)).save_pretrained(tmp_path / "policy")
    write_rows(tmp_path / "mbpp.jsonl", [{"text": f"Add. ({n})", "test_list": ASSERTS} for n in range(4)])

    flags = "--model policy --dataset mbpp.jsonl --max_steps 8 --per_device_train_batch_size 16"
    flags += " --num_generations 16 --max_completion_length 1 --learning_rate 0.03 --save_strategy no"
    run(sys.executable, ROOT / "recipes/trl_grpo_code.py", *flags.split(), cwd=tmp_path, check=True)
    records = [
        json.loads(line) for line in (tmp_path / "runs/grpo-code/rewards.jsonl").read_text().splitlines()
    ]
    scores = [record["score"] for record in records]
    assert scores == [float(ADDER in record["completion"][0]["content"]) for record in records]
    assert len(scores) == 128 and sum(scores[:16]) < 12 < sum(scores[-16:])
