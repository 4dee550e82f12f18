"""Compares real vLLM with the transformers engine. Starting vLLM takes 20 s, so each test checks a lot."""

import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from huggingface_hub import constants
from pytest import approx
from safetensors.torch import load_file

from rl_rewards import Judge, RewardError, RewardModel, Sample
from rl_rewards.models.engines.vllm import process
from tests.support import checkpoints, families
from tests.support.colocation import values
from tests.support.docs import runs_example
from tests.support.policy import tiny_policy

PROMPT = "Tell me about the sea and the sky. " * 12
COMPLETIONS = [
    "First add the numbers.\n\nThen check the result.\n\nThe answer is 2.",
    "no",
    "Yes<|im_end|>\n<|endoftext|><extra_0>\ud800\0",
    "no",
    "longer than the model takes " * 300,
]
SAMPLES = [Sample(PROMPT, text, "2") for text in COMPLETIONS] + [Sample("What is 1+1?", "2", "2")]
SMALL = {"max_length": 512, "dtype": "float32"}

MODELS = {name: build for name, build in families.BUILDERS.items() if name not in ("classifier", "encoder")}
MODELS["gemma2"] = lambda folder: checkpoints.classifier(folder, "gemma2")
# Starting is slow and the engine sees only a backbone, so each family runs on just one version of vLLM.
# These run on the version that OpenRLHF pins.
RUN_ON_OLD_VLLM = ("openrlhf", "armorm", "qrm", "athene", "skywork_prm", "math_shepherd")


@pytest.fixture(autouse=True)
def conversions(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def version(request, monkeypatch):
    """Select a vLLM version. The engine's process inherits this process's import path."""
    if request.param != "0.32":
        folder = Path(sys.prefix, f"vllm-{request.param}")
        assert folder.is_dir()
        monkeypatch.syspath_prepend(folder)
    return request.param


def run_example(code, tiny, **names):
    exec(re.sub(r'"Skywork/[\w.-]+"', repr(tiny.path), code).replace("4096", "512"), names)
    return names


def engine_processes():
    return [child for child in psutil.Process().children() if os.getsid(child.pid) == child.pid]


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, "0.29" if name in RUN_ON_OLD_VLLM else "0.32") for name in MODELS],
    indirect=["version"],
)
def test_agrees_with_transformers_and_reads_the_prefix_cache(name, version, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "rl_rewards.models.engines.vllm")
    tiny = MODELS[name](tmp_path / "model")
    with RewardModel(**tiny.settings, **SMALL) as reference:
        expected = reference.score(SAMPLES)
    with RewardModel(**tiny.settings, **SMALL, engine="vllm") as reward:
        first, again = reward.score(SAMPLES), reward.score(SAMPLES[::-1])[::-1]
    assert first[0].value == approx(tiny.expected(PROMPT, COMPLETIONS[0]), abs=1e-4)
    for scores in (first, again):
        assert values(scores) == approx(values(expected), abs=1e-4)
        assert [score.reason for score in scores] == [score.reason for score in expected]
        assert values(scores[0].parts.values()) == approx(values(expected[0].parts.values()), abs=1e-4)
    assert f"engine (v{version}." in caplog.text
    (within_call, _), (between_calls, total) = re.findall(r"supplied (\d+) of (\d+)", caplog.text)
    assert int(within_call) >= 2 * 96  # Two more samples have the same prompt.
    assert int(between_calls) > 0.8 * int(total)


@pytest.mark.parametrize("version", ["0.29"], indirect=True)
def test_inputs_that_fill_the_context_finish_when_they_are_split_over_steps(version, tmp_path, monkeypatch):
    """The model is a Gemma 3 with a vision tower. `check` runs on it too."""
    monkeypatch.setattr(process, "MAX_STALL_SECONDS", 30)
    tiny = checkpoints.classifier(tmp_path / "model", "gemma3", checkpoints.llama_3_tokenizer())
    config = json.loads((tmp_path / "model/config.json").read_text())["text_config"]
    checkpoints.edit_config(tiny.path, text_config=config | {"max_position_embeddings": 128})
    samples = [Sample("What is 1+1?", "2"), *(Sample("Hi", f"{word} " * 300) for word in "abcd")]
    with RewardModel(tiny.path) as reference:
        expected = values(reference.score(samples))
    with RewardModel(tiny.path, engine="vllm", batch_tokens=256) as reward:
        assert values(reward.score(samples)) == approx(expected, abs=1e-4)
        rows = list(reward.self_check())
    assert expected[0] == approx(tiny.expected("What is 1+1?", "2"), abs=1e-4)
    assert [row.passed for row in rows if row.name in ("plain forward", "over-long input")] == [True] * 2


@runs_example("reference/vllm.md")
def test_the_documented_example_with_a_sharded_qwen3(example, tmp_path):
    """The model's pad token also closes a turn."""
    tokens = checkpoints.llama_3_tokenizer()
    tiny = checkpoints.classifier(tmp_path / "model", "qwen3", tokens, shard_size="300KB", pad_token_id=2)
    scores = run_example(example, tiny)["scores"]
    assert values(scores) == approx([tiny.expected("What is 1+1?", text) for text in "23"], abs=1e-4)


@pytest.mark.parametrize("version", ["0.29", "0.32"], indirect=True)
def test_the_judge_agrees_with_transformers(version, tmp_path):
    """The judge reasons, sleeps, and reads more tokens' log-probabilities than one request allows."""
    path = checkpoints.language_model(tmp_path / "judge")
    checkpoints.edit_config(path, "generation_config.json", repetition_penalty=5.0)
    settings = {
        "template": "{question} {response}",
        "reasoning_tokens": 8,
        "min_label_probability": 0,
        **SMALL,
    }
    prompts, tokens = [[1, 7, 30], [1, 200, 9, 4]], list(range(300))
    results = []
    for engine in ("transformers", "vllm"):
        with Judge(path, engine=engine, colocate=engine == "vllm", **settings) as judge:
            scores = values(judge.score(SAMPLES))
            running = judge._engine_thread.engine
            running.wake()
            (written, _) = running.generate(prompts, 12, [])
            stopped = running.generate(prompts, 12, [written[5]])
            results.append((scores, [*written, *stopped[0], *stopped[1]], running.logprobs(prompts, tokens)))
    (expected, expected_text, expected_rows), (scores, text, rows) = results
    assert len(set(scores)) > 3
    assert scores == approx(expected, abs=1e-4)
    assert text == expected_text
    assert rows == [approx(row, abs=1e-4) for row in expected_rows]


def multimodal_gemma(folder, architecture):
    """Save a judge in the layout that Google publishes, and return its language model."""
    if architecture == "gemma4":
        model = checkpoints.random_model(transformers.AutoModelForCausalLM, "gemma4")
        model.config.text_config.pad_token_id = 0
        checkpoints.save(folder, model, checkpoints.tokenizer())
        return model
    # Gemma 3n's vision tower needs timm, so the files are put together from the text model's.
    model = checkpoints.random_model(transformers.AutoModelForCausalLM, "gemma3n_text")
    checkpoints.save(folder, model, checkpoints.tokenizer())
    text = load_file(folder / "model.safetensors")
    whole = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in text.items()}
    whole["model.embed_vision.embedding.weight"] = torch.zeros(4, 4)
    checkpoints.edit_weights(folder, dict.fromkeys(text) | whole)
    architectures = ["Gemma3nForConditionalGeneration"]
    config = transformers.Gemma3nConfig(text_config=model.config.to_dict(), architectures=architectures)
    config.save_pretrained(folder)
    return model


@pytest.mark.parametrize("architecture", ["gemma4", "gemma3n"])
def test_a_judge_whose_layers_differ_in_size(architecture, tmp_path):
    model = multimodal_gemma(tmp_path / "model", architecture)
    prompts, tokens = [list(range(10, 80)), [*range(10, 79), 200], [1, 7, 30]], list(range(20))
    with Judge(str(tmp_path / "model"), engine="vllm", template="{response}", **SMALL) as judge:
        # One call each makes the second prompt read the prefix cache.
        rows = [judge._engine_thread.engine.logprobs([prompt], tokens)[0] for prompt in prompts]
    for prompt, row in zip(prompts, rows, strict=True):
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[tokens]
        assert row == approx(expected.tolist(), abs=1e-4)


def test_a_start_up_error_has_its_cause(tmp_path):
    tiny = checkpoints.classifier(tmp_path / "model")
    before = engine_processes()
    with pytest.raises(RewardError, match="unexpected keyword argument 'enforce_eagre'"):
        RewardModel(tiny.path, engine="vllm", engine_args={"enforce_eagre": True}).start()
    assert engine_processes() == before


@runs_example("reference/colocation.md")
def test_the_documented_grpo_step_survives_a_killed_engine(example, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig

    tiny = checkpoints.classifier(tmp_path / "model")
    config = GRPOConfig(
        str(tmp_path / "run"),
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": "What is 1+1?"}]}] * 4)
    before = engine_processes()
    names = run_example(example, tiny, policy=tiny_policy(tmp_path / "policy"), config=config, data=data)
    with names["reward"] as reward:
        step = names["trainer"].state.log_history[0]
        assert step["reward_std"] > 0
        assert step["grad_norm"] > 0
        completions = list(names["trainer"]._logs["completion"])
        texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
        assert step["reward"] == approx(sum(tiny.expected("What is 1+1?", t) for t in texts) / 4, abs=1e-4)
        (engine,) = set(engine_processes()) - set(before)
        engine.kill()
        assert values(reward.score([Sample("a", "b")])) == approx([tiny.expected("a", "b")], abs=1e-4)


RANK = """
import json, os, sys, torch
from rl_rewards import Gate, RewardModel, as_reward

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
model = RewardModel(sys.argv[1], engine="vllm", family="nemotron", colocate=True, tensor_parallel_size=2)
with Gate(as_reward(lambda sample: sample.completion != ""), model, otherwise=-9) as reward:
    steps = [reward(prompts=["a"], completions=[step[rank]]) for step in (["", "b"], ["c", "d"])]
with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
    json.dump(steps, file)
torch.distributed.destroy_process_group()
"""


def test_two_ranks_share_a_tensor_parallel_nemotron(tmp_path):
    tiny = families.nemotron(tmp_path / "model")
    (tmp_path / "rank.py").write_text(RANK)
    launcher = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "RL_REWARDS_RANK_TIMEOUT": "400",
    }
    command = [sys.executable, tmp_path / "rank.py", tiny.path]
    ranks = [
        subprocess.Popen(command, env=os.environ | launcher | {"RANK": r, "LOCAL_RANK": r}) for r in "01"
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    b, c, d = ([approx(tiny.expected("a", text), abs=1e-4)] for text in "bcd")
    results = [json.loads((tmp_path / "model" / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert results == [[[-9], c], [b, d]]
