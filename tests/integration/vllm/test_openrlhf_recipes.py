"""The OpenRLHF recipes that start vLLM: the judge of arXiv 2503.23829, and a resident reward model."""

import json
import math
from statistics import mean, stdev

import pytest

from rl_rewards.rewards.judge.templates import built_in_template
from tests.support.checkpoints import classifier
from tests.support.openrlhf import free_port, launch, listens, post
from tests.support.server import chatml, rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, REFERENCE = "What is the capital of Peru?", "Lima"
LAST_LINES = {"Hm.\nIt is Lima.\n": "It is Lima.", "Lima?\nCusco": "Cusco", "No idea": "No idea", "\n": None}
CPU = {
    "JUDGE_FLAGS": "--dtype float32 --enforce-eager --max-model-len 384 --distributed-executor-backend uni",
    "VLLM_CPU_KVCACHE_SPACE": 1,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
    "OMP_NUM_THREADS": 1,
}


def released_soft_reward(url, last_line):
    """As the authors' server computes it, from the top 10 logprobs of one greedy token."""
    if last_line is None:
        return 0
    template = built_in_template("response", None, ["no", "yes"])
    text = template.format(question=QUESTION, reference=REFERENCE, response=last_line)
    messages = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": text},
    ]
    body = {"model": MODEL, "messages": messages, "max_tokens": 1, "temperature": 0}
    reply = post(url, body | {"logprobs": True, "top_logprobs": 10})
    top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    yes, no = (
        sum(math.exp(entry["logprob"]) for entry in top if entry["token"].strip().lower() == label)
        for label in ("yes", "no")
    )
    return yes / (yes + no)


def test_the_recipe_starts_its_judge_scores_as_the_paper_and_cleans_up(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    (tmp_path / "train.json").write_text(json.dumps([{"query": chat, "label": REFERENCE}]))
    port = free_port()
    variables = {"DATA": "train.json", "NORMALIZE": "group", "JUDGE_MODEL": MODEL, "JUDGE_PORT": port}
    with launch("openrlhf_rlvr.sh", tmp_path, version="0.6.4", **variables, **CPU) as run:
        reply = post(run.flags[1], {"query": [chatml(QUESTION, text, "Be brief.") for text in LAST_LINES]})
        judge = f"http://127.0.0.1:{port}/v1/chat/completions"
        expected = [released_soft_reward(judge, line) for line in LAST_LINES.values()]
        assert run.finish() == 0
    assert not listens(port)
    assert not listens(run.port)
    raw = reply["scores"]
    assert raw == pytest.approx(expected, abs=0.01)  # ours also counts spellings outside the top 10
    assert reply["rewards"] == pytest.approx([(value - mean(raw)) / stdev(raw) for value in raw])


def test_the_resident_model_is_served_from_its_config(tmp_path):
    tiny = classifier(tmp_path / "model", max_position_embeddings=4096)
    pairs = [("What is 2 + 2?", "It is 4."), ("What is 2 + 2?", "Five, I think.")]
    with launch(
        "openrlhf_resident_model.sh", tmp_path, DATA="rows.jsonl", REWARD_MODEL=tiny.path, **CPU
    ) as run:
        rewards = post(run.flags[1], rollouts(*pairs))["rewards"]
    assert rewards == pytest.approx([tiny.expected(*pair) for pair in pairs], abs=1e-3)
