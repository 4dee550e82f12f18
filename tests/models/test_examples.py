"""The manual's examples of reward models, the configs and the benchmark run, with tiny models swapped in."""

import argparse
import dataclasses
import time

import pytest

from benchmarks import reward_model as benchmark
from benchmarks import reward_model_workloads as workloads
from rl_rewards import load
from rl_rewards.models.families import FAMILIES
from tests.support import checkpoints
from tests.support.docs import ROOT, runs_example
from tests.support.scoring import assert_scores_match


@runs_example("reference/models.md")
def test_the_example(example, tiny, capsys):
    exec(example.replace("Skywork/Skywork-Reward-V2-Qwen3-8B", tiny().path), {})
    printed = [float(number) for number in capsys.readouterr().out.split()[-2:]]
    assert printed == pytest.approx([tiny().expected("What is 1+1?", text) for text in "23"], abs=1e-4)


@runs_example("guides/use-a-reward-model.md")
def test_the_guides_example(example, tiny):
    names = {}
    exec(example.replace("Skywork/Skywork-Reward-V2-Qwen3-0.6B", tiny().path), names)
    raw = names["right"].parts["style"].raw_value
    assert raw == pytest.approx(tiny().expected("What is 1+1?", "It is 2."), abs=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, "encoder"])
def test_each_family_has_a_config_that_works(tiny, family):
    reward = load(ROOT / f"configs/models/{family}.yaml")
    with dataclasses.replace(reward, **tiny(family).settings, max_length=None, dtype="auto") as swapped:
        assert_scores_match(swapped, tiny(family))


def test_the_benchmarks_scorers_agree(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "matmul_rate", lambda *_: 1e12)
    model = checkpoints.language_model(tmp_path / "model")
    path = benchmark.save_model(tmp_path / "classifier", model, random_weights=True)
    flags = {"dtype": "float32", "workloads": ["128/128"], "groups": 1, "repeats": 1}
    benchmark.compare(path, argparse.Namespace(**flags, clock=time.perf_counter))
    *_, difference, _ = capsys.readouterr().out.splitlines()[-3].split("|")
    assert float(difference) < 1e-4


def test_the_benchmark_of_a_shape_needs_no_files(capsys, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8, "head_dim": 8}
    monkeypatch.setitem(workloads.SHAPES, "qwen3-8b", sizes)
    monkeypatch.setattr(benchmark, "matmul_rate", lambda *_: 1e12)
    flags = "--shape qwen3-8b --layers 2 --dtype float32 --workloads 128/128 --groups 1 --repeats 1"
    monkeypatch.setattr("sys.argv", ["benchmark", *flags.split()])
    benchmark.run(benchmark.compare, "")
    *_, difference, _ = capsys.readouterr().out.splitlines()[-3].split("|")
    assert float(difference) < 1e-4
