"""verl's own scoring function as a reward, and its older reward managers."""

import asyncio
import json

import numpy as np
import pandas as pd
import pytest
import torch
import verl
from verl.utils.reward_score import default_compute_score
from verl.workers.reward_manager import BatchRewardManager, PrimeRewardManager, prime

from rl_rewards import Route, Sum, Verifier, as_reward
from rl_rewards.trainers import verl_compute_score
from tests.support.commands import COMMAND, run
from tests.support.policy import byte_tokenizer
from tests.support.server import rollouts, serving

CASES = [
    ("openai/gsm8k", "So.\n#### 42", "42"),
    ("openai/gsm8k", "It is 42.", "42"),
    ("lighteval/MATH", "\\boxed{\\frac{1}{2}}", "\\frac12"),
    ("math_dapo", "Answer: 7", "7"),
    ("math_dapo", "Answer: 8", "7"),
    ("numina_olympiads", "The answer is \\boxed{x+x}", "2x"),
]
ROWS = [
    {
        "prompt": [{"role": "user", "content": f"Problem {n}"}],
        "data_source": source,
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"index": n},
    }
    for n, (source, _, truth) in enumerate(CASES)
]
TEXTS = [text for _, text, _ in CASES]
CONFIG = {"type": "python", "path": "verl.utils.reward_score:default_compute_score", "style": "verl"}


@pytest.fixture(scope="module")
def direct():
    results = [default_compute_score(*case) for case in CASES]
    return [result["score"] if isinstance(result, dict) else result for result in results]


def test_inside_a_sum_and_a_route(direct):
    function = Sum([as_reward(default_compute_score, style="verl")])
    reward = Route("data_source", {"math_dapo": function}, default=function)
    columns = pd.DataFrame(ROWS).to_dict("list")
    assert reward(prompts=columns.pop("prompt"), completions=TEXTS, **columns) == direct
    assert set(direct) == {-1, 0, 1}


def test_served_with_verls_file_as_the_references(direct, tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "train.parquet")

    async def call():
        reward = as_reward(default_compute_score, style="verl")
        async with serving(reward, references=tmp_path / "train.parquet") as client:
            return await client.post(rollouts(*((f"Problem {n}", text) for n, text in enumerate(TEXTS))))

    _, reply = asyncio.run(call())
    assert (reply["rewards"], reply["extra_logs"]["acc"]) == (direct, [0, 0, 0, 1, 0, 0])


def test_verls_file_needs_no_flags_in_score_and_audit(direct, tmp_path):
    pd.DataFrame(ROWS).assign(completion=TEXTS).to_parquet(tmp_path / "rows.parquet")
    pd.DataFrame(ROWS[:2]).to_parquet(tmp_path / "train.parquet")
    (tmp_path / "r.json").write_text(json.dumps(CONFIG))
    scored = run(*COMMAND, "score", "r.json", "rows.parquet", cwd=tmp_path, check=True).stdout
    assert [json.loads(line)["score"] for line in scored.splitlines()] == direct
    audit = json.loads(run(*COMMAND, "audit", "r.json", "train.parquet", "--json", "-", cwd=tmp_path).stdout)
    assert (audit["failures"], audit["references"]["rows"]) == ([], [])


def score_with_older_manager(manager, reward):
    tokenizer = byte_tokenizer()
    responses = tokenizer(["It is 42.", "41"], padding=True, padding_side="right", return_tensors="pt")
    prompts = torch.ones(2, 3, dtype=torch.long)
    mask = torch.cat([prompts, responses["attention_mask"]], dim=1)
    columns = {"data_source": "math", "reward_model": {"ground_truth": "42"}, "extra_info": {}}
    data = verl.DataProto.from_dict(
        {"prompts": prompts, "responses": responses["input_ids"], "attention_mask": mask},
        {name: np.array([value] * 2, dtype=object) for name, value in columns.items()},
    )
    return manager(tokenizer, 0, verl_compute_score(reward))(data).sum(1).tolist()


def test_the_batch_manager():
    reward = Sum([Verifier(), as_reward(lambda _: 0.5)], prefill="")
    assert score_with_older_manager(BatchRewardManager, reward) == [1.5, 0.5]


@pytest.mark.parametrize("function", [lambda _: 1, lambda _: 1 / 0], ids=["scores", "fails"])
def test_the_prime_manager_is_stopped(function, monkeypatch):
    scoring = prime.run_reward_scoring
    monkeypatch.setattr(prime, "run_reward_scoring", lambda *a, **k: scoring(*a, **k | {"num_processes": 2}))
    with pytest.raises(SystemExit, match="'prime' reward manager gives 0"):
        score_with_older_manager(PrimeRewardManager, as_reward(function, prefill=""))
