"""OpenRLHF's real clients, parser, advantages and server."""

import json
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, stdev
from types import SimpleNamespace

import aiohttp
import pytest
import ray
import torch
import yaml

from rl_rewards import RemoteReward, RewardError, RewardModel, Sample, load
from tests.support import commands, families
from tests.support.docs import ROOT, runs_example
from tests.support.openrlhf import launch, serve_rm
from tests.support.server import chatml, rollouts, serve_command

CONFIG = """
type: sum
parts: {correct: verifier, short: {type: python, path: "short:short"}}
"""
SHORT = "def short(sample): return -len(sample.completion) / 100"
REWARD_FILE = str(ROOT / "recipes/openrlhf_reward.py")

GROUPS = {
    ("What is 6 x 7?", "42"): [
        "42",
        "It is 42.",
        "41",
        "",
        "No idea",
        "The answer is 42",
        "7",
        "\\boxed{42}",
    ],
    ("What is 9 - 4?", "5"): ["5", "4", "6", "So it is 3", "13", "-5", "five plus one is 6", "0"],
}
ROWS = [([{"role": "user", "content": q}], c, label) for (q, label), group in GROUPS.items() for c in group]
CORRECT = [1, 1, 0, 0, 0, 1, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0]
EXPECTED = [right - len(row[1]) / 100 for right, row in zip(CORRECT, ROWS, strict=True)]


def write_config(folder):
    (folder / "short.py").write_text(SHORT)
    (folder / "reward.yaml").write_text(CONFIG)
    return "reward.yaml"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "references.csv").write_text("prompt,answer\n" + "".join(f"{q},{a}\n" for q, a in GROUPS))
    with serve_command(
        folder, write_config(folder), "--references=references.csv", "--token=s3cret"
    ) as server:
        yield f"{server.url}/get_reward?token=s3cret"


@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_a_recipes_rewards_become_advantages(openrlhf, tmp_path, recipe):
    variables = {"REWARD": write_config(tmp_path), "SERVE_FLAGS": "--scores-from correct", "GPUS": 1}
    with launch(f"openrlhf_{recipe}.sh", tmp_path, **variables) as run:
        args = openrlhf.parse(run.flags)
        batches = openrlhf.experiences(openrlhf.roll_out(args.reward.remote_url, ROWS), args)
    assert torch.cat([batch.rewards.flatten() for batch in batches]).tolist() == pytest.approx(EXPECTED)
    assert torch.cat([batch.scores.flatten() for batch in batches]).tolist() == CORRECT
    assert torch.cat([batch.info["correct"].flatten() for batch in batches]).tolist() == CORRECT
    if recipe == "ppo":
        assert args.critic.model_name_or_path == args.actor.model_name_or_path
        assert openrlhf.at_last_token(batches, "returns") == pytest.approx(EXPECTED)
    else:
        z = [(r - mean(group)) / stdev(group) for group in (EXPECTED[:8], EXPECTED[8:]) for r in group]
        assert openrlhf.at_last_token(batches, "advantages") == pytest.approx(z, abs=1e-5)


@pytest.mark.parametrize("version", ["0.6.4", "0.8.11", "0.10.1", "0.11.2"])
@pytest.mark.parametrize("recipe", ["grpo", "ppo", "resident_model"])
def test_the_recipes_flags_pass_the_parser_of_each_version(openrlhf, tmp_path, recipe, version):
    with launch(
        f"openrlhf_{recipe}.sh", tmp_path, version=version, REWARD="verifier", DATA="rows.jsonl"
    ) as run:
        args = openrlhf.parse(run.flags, version)
    url, share = (
        (args.reward.remote_url, args.vllm.gpu_memory_utilization)
        if version == "0.11.2"
        else (args.remote_rm_url, args.vllm_gpu_memory_utilization)
    )
    assert url == [f"http://127.0.0.1:{run.port}/get_reward"]
    assert share == (0.5 if recipe == "resident_model" else 0.6)


def test_a_starters_flags_and_rows_pass_through_its_parser_reader_and_client(openrlhf, tmp_path):
    from openrlhf.datasets import PromptDataset
    from openrlhf.datasets.utils import blending_datasets

    commands.run(*commands.COMMAND, "init", "tools", "--trainer", "openrlhf", "-o", tmp_path, check=True)
    with launch(tmp_path / "train.sh", tmp_path) as started:
        args = openrlhf.parse(started.flags)
        strategy = SimpleNamespace(args=args, print=print, is_rank_0=lambda: True)
        data = blending_datasets(str(tmp_path / args.data.prompt_dataset), None, strategy)
        labels = PromptDataset(data, openrlhf.tokenizer, strategy).labels
        rows = [
            (row["prompt"], completion, label)
            for row, label in zip(data, labels, strict=True)
            for completion in row["completions"]
        ]
        results = openrlhf.roll_out(args.reward.remote_url, rows)
    assert [result["reward"][0] for result in results] == [1, 0] * len(data)
    assert args.rollout.batch_size <= len(data)


def test_a_prompt_that_the_client_cuts_and_labels_that_it_lacks(openrlhf, url):
    rows = [([{"role": "system", "content": "Déjà vu. " * 50}, *chat], text, "") for chat, text, _ in ROWS]
    for max_length in (64 + 30, 64 + 79, 64 + 80):  # in the question, and on both sides of an accent's bytes
        results = openrlhf.roll_out(url, rows, max_length)
        assert [result["reward"][0] for result in results] == pytest.approx(EXPECTED)


def test_groups_from_the_clients_one_sample_requests(openrlhf, tmp_path, monkeypatch):
    """The client's timeout is cut short, so that it retries while the last sibling is still generated."""
    config = tmp_path / write_config(tmp_path)
    config.write_text(json.dumps({"type": "normalize", "reward": yaml.safe_load(CONFIG)}))
    early, late = [ROWS[0], *ROWS[:6], *ROWS[8:15]], [ROWS[6], ROWS[15]]  # two siblings are equal
    monkeypatch.setattr(aiohttp, "ClientTimeout", lambda total, real=aiohttp.ClientTimeout: real(total=3))
    with serve_command(tmp_path, config, "--group-size=8") as server, ThreadPoolExecutor() as pool:
        first = pool.submit(openrlhf.roll_out, f"{server.url}/get_reward", early)
        time.sleep(6)
        last = openrlhf.roll_out(f"{server.url}/get_reward", late)
        results = first.result() + last
    with load(config) as reward:
        expected = reward.score([Sample(*row) for row in early + late])
    assert [result["reward"][0] for result in results] == pytest.approx([score.value for score in expected])
    assert [result["scores"][0] for result in results] == pytest.approx([s.raw_value for s in expected])


def test_the_old_clients(openrlhf, url):
    body = rollouts(*((chat[0]["content"], completion, label) for chat, completion, label in ROWS))
    padded = [
        "<|endoftext|>" * n + query + "<|endoftext|>" * (16 - n) for n, query in enumerate(body["query"])
    ]
    assert openrlhf.old_client("0.5.7").remote_rm_fn(url, padded).tolist() == pytest.approx(EXPECTED)
    rewards = openrlhf.old_client("0.6.4").remote_rm_fn(url, padded, body["prompts"], body["labels"])
    assert rewards.tolist() == pytest.approx(EXPECTED)


def test_the_reward_file(openrlhf):
    assert [result["reward"] for result in openrlhf.roll_out(REWARD_FILE, ROWS)] == [[r] for r in CORRECT]


def test_the_reward_file_as_a_ray_task_of_0_8_11_gives_tensors(openrlhf, monkeypatch):
    monkeypatch.syspath_prepend(openrlhf.path("0.8.11", "").parent)
    reward_func = runpy.run_path(REWARD_FILE)["reward_func"]
    ray.remote(reward_func)
    for _ in range(2):  # It is shipped before any use, and can be after.
        reward_func = ray.cloudpickle.loads(ray.cloudpickle.dumps(reward_func))
        reply = reward_func([chatml("q", "4")], [chatml("q")], ["4"])
        assert torch.equal(reply["rewards"], torch.tensor([1.0]))


def test_the_reward_file_refuses_0_6_4(openrlhf, monkeypatch):
    monkeypatch.syspath_prepend(openrlhf.path("0.6.4", "").parent)
    with pytest.raises(RewardError, match=r"needs OpenRLHF 0\.8\.3 or later"):
        runpy.run_path(REWARD_FILE)


@runs_example("trainers/openrlhf.md")
def test_0_8_11_reads_parts_from_the_file_in_the_docs_but_not_over_http(
    example, openrlhf, url, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(openrlhf.path("0.8.11", "").parent)
    exec(example.replace("/path/to/reward.yaml", str(tmp_path / write_config(tmp_path))), file := {})
    name = "update_samples_with_rewards"
    maker = openrlhf.run_statement(
        "0.8.11", "trainer/ppo_utils/experience_maker.py", f"def {name}", torch=torch
    )
    body, batch = rollouts(("q", "4", "4"), ("q", "5", "4")), SimpleNamespace(sequences=[0, 0], info={})
    maker[name]([file["reward_func"](*body.values())], [batch])
    assert batch.info["correct"].tolist() == [1, 0]
    with pytest.raises(TypeError, match="expected Tensor"):
        maker[name]([openrlhf.old_client("0.8.11").request_api_wrapper(url, body)], [batch])


def test_serve_rm_agrees_with_remote_reward_and_with_our_server(openrlhf, tmp_path):
    tiny = families.openrlhf(tmp_path / "model")
    pairs = [("What is 2 + 2?", "It is 4."), ("Name a colour.", "Blue, I think."), ("Say nothing.", "Hm")]
    samples = [Sample([{"role": "user", "content": question}], answer) for question, answer in pairs]
    with RewardModel(tiny.path) as local:
        expected = [score.value for score in local.score(samples)]
    assert expected == pytest.approx([tiny.expected(*pair) for pair in pairs], abs=1e-4)
    half_precision = 0.02 * max(map(abs, expected))  # serve_rm has no fp32
    flags = ("--ds.attn_implementation", "eager", "--ds.param_dtype", "fp16")
    with serve_rm(tiny.path, tmp_path, *flags) as theirs, RemoteReward(theirs, tokenizer=tiny.path) as remote:
        assert [score.value for score in remote.score(samples)] == pytest.approx(expected, abs=half_precision)

    (tmp_path / "model.yaml").write_text(f"{{type: model, model: '{tiny.path}'}}")
    with serve_command(tmp_path, "model.yaml", "--tokenizer", tiny.path) as ours:
        results = openrlhf.roll_out(f"{ours.url}/get_reward", [(s.prompt, s.completion, "") for s in samples])
    assert [result["reward"][0] for result in results] == pytest.approx(expected, abs=1e-4)
