"""verl's real config and loader, and its own reward managers around `verl_compute_score`."""

import asyncio
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import verl
from hydra import compose, initialize_config_dir
from verl.trainer.ppo.reward import load_reward_manager
from verl.utils.config import validate_config

from tests.support.docs import ROOT, runs_example
from tests.support.policy import byte_tokenizer
from tests.support.server import serve_command

FUNCTION = """
from rl_rewards import Verifier
from rl_rewards.trainers import verl_compute_score
compute_score = verl_compute_score(Verifier(prefill=""), asynchronous={})
"""
ANSWERS = [("It is 42.", "42"), ("41", "42"), ("\\boxed{\\frac12}", "0.5"), ("", "1")]


def recipe_config(*overrides):
    env = os.environ | {"PYTHON": "echo", "TRAIN": "train.parquet", "TEST": "test.parquet"}
    command = subprocess.check_output([ROOT / "recipes/verl_grpo.sh", *overrides], env=env, text=True).split()
    assert command[:2] == ["-m", "verl.trainer.main_ppo"]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return compose("ppo_trainer", command[2:])


def function_config(folder, *overrides, asynchronous=True):
    """The recipe's config, with one of verl's own managers and the function in `folder`."""
    if not (folder / "file.py").exists():
        (folder / "file.py").write_text(FUNCTION.format(asynchronous))
    manager = ["reward.reward_manager.source=register", "reward.reward_manager.name=naive"]
    return recipe_config(*manager, f"reward.custom_reward_function.path={folder}/file.py", *overrides)


def score(config, answers=ANSWERS, **extra_info):
    tokenizer = byte_tokenizer()

    def rollout(completion, reference):
        responses = tokenizer(
            completion + "<|im_end|>", padding="max_length", max_length=32, return_tensors="pt"
        )
        columns = {
            "data_source": "math",
            "reward_model": {"ground_truth": reference},
            "extra_info": extra_info,
        }
        mask = torch.cat([torch.ones(1, 3, dtype=torch.long), responses["attention_mask"]], dim=1)
        return verl.DataProto.from_dict(
            {"responses": responses["input_ids"], "attention_mask": mask},
            {name: np.array([value], dtype=object) for name, value in columns.items()},
        )

    async def run():
        manager = load_reward_manager(config, tokenizer)
        return await asyncio.gather(*(manager.run_single(rollout(*answer)) for answer in answers))

    return asyncio.run(run())


def test_the_recipe_passes_verls_checks():
    config = recipe_config()
    validate_config(config, use_reference_policy=False, use_critic=False)
    assert config.algorithm.adv_estimator == "grpo"
    assert config.data.max_prompt_length > 512 and config.data.filter_overlong_prompts
    assert type(load_reward_manager(config, byte_tokenizer())).__name__ == "RewardManager"


@pytest.mark.parametrize("manager", ["naive", "dapo"])
def test_verls_own_managers(manager, tmp_path):
    results = score(function_config(tmp_path, f"reward.reward_manager.name={manager}"))
    assert [result["reward_score"] for result in results] == [1, 0, 1, 0]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_rate_limited_manager_is_stopped(asynchronous, tmp_path):
    config = function_config(tmp_path, "reward.reward_manager.name=rate_limited", asynchronous=asynchronous)
    with pytest.raises(SystemExit, match="'rate_limited' reward manager gives 0"):
        score(config)


@runs_example("trainers/verl.md", containing="verl_compute_score(load(")
def test_the_file_in_the_docs_gives_parts_and_sees_the_prompt(example, tmp_path):
    (tmp_path / "asked.py").write_text("def asked(sample): return len(sample.prompt[0]['content'])")
    (tmp_path / "reward.yaml").write_text(
        "{type: sum, prefill: '', parts: [verifier, {type: python, path: 'asked:asked'}]}"
    )
    (tmp_path / "file.py").write_text(example.replace("/path/to", str(tmp_path)))
    config = function_config(tmp_path)
    results = score(config, prompt=[{"role": "user", "content": "Why?"}])
    expected = [{"score": 4 + right, "verifier": right, "asked": 4} for right in (1, 0, 1, 0)]
    assert [result["reward_extra_info"] for result in results] == expected


@runs_example("trainers/verl.md", containing="RemoteReward")
def test_the_docs_file_for_groups_gets_them_from_the_server(example, tmp_path):
    (tmp_path / "reward.yaml").write_text("{type: normalize, reward: verifier, scale: false}")
    answers = [("41", "42"), ("1", "1"), ("41", "42"), ("1", "1"), ("42", "42"), ("2", "1")]
    with serve_command(tmp_path, "reward.yaml", "--group-size=3") as server:
        (tmp_path / "file.py").write_text(example.replace("http://127.0.0.1:5000", server.url))
        config = function_config(tmp_path)
        results = score(config, answers, prompt="Why?")
    assert [3 * result["reward_score"] for result in results] == pytest.approx([-1, 1, -1, 1, 2, -2])
