"""Real PPO steps on TRL 1.12.0."""

import json
import runpy
import sys
from statistics import mean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.ppo import PPOTrainer
from trl.experimental.utils import get_reward

from rl_rewards import Finished
from rl_rewards.trainers import ppo_reward_model
from tests.support.docs import ROOT, runs_example
from tests.support.policy import byte_tokenizer, tiny_policy
from tests.support.server import Echo, chatml

ROWS = [{"prompt": f"Write {'many ' * n}letters.", "answer": str(n)} for n in range(16)]
LETTERS = """
def letters(sample):
    assert sample.prompt[0]["content"].count("many") == int(sample.reference)
    return sum(character.isascii() and character.isalpha() for character in sample.completion) / 8
"""


@pytest.mark.parametrize(("pad", "steps"), [("<|endoftext|>", 10), ("<|im_end|>", 2)])
def test_the_recipe_trains_on_our_rewards(tmp_path, monkeypatch, pad, steps):
    model = tiny_policy(tmp_path / "policy")
    AutoTokenizer.from_pretrained(model, pad_token=pad).save_pretrained(model)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "letters.py").write_text(LETTERS)
    (tmp_path / "reward.yaml").write_text("{type: python, path: 'letters:letters'}")
    flags = f"""--model {model} --dataset rows.jsonl --reward reward.yaml --use_cpu --response_length 8
        --total_episodes {16 * steps} --per_device_train_batch_size 16 --local_rollout_forward_batch_size 16
        --learning_rate 3e-3 --kl_coef 0 --num_ppo_epochs 2 --gradient_checkpointing false"""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["trl_ppo.py", *flags.split()])
    trained_on = []
    monkeypatch.setattr(PPOTrainer, "log", lambda _, metrics: trained_on.append(metrics["objective/scores"]))
    runpy.run_path(ROOT / "recipes/trl_ppo.py", run_name="__main__")

    scores = [json.loads(line)["score"] for line in (tmp_path / "runs/ppo/rewards.jsonl").open()]
    assert trained_on == pytest.approx([mean(scores[i : i + 16]) for i in range(0, 16 * steps, 16)])
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "runs/ppo")
    if steps > 2:
        assert mean(trained_on[-3:]) > mean(trained_on[:3]) + 0.15


@runs_example("trainers/ppo.md")
def test_the_example_in_the_docs_through_trls_own_reader(example, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(tiny_policy(tmp_path / "policy"))
    (tmp_path / "problems.jsonl").write_text(
        '{"prompt": "2+2?", "answer": 4}\n{"prompt": "10+2?", "answer": 12}'
    )
    monkeypatch.chdir(tmp_path)
    exec(example, names := {"tokenizer": tokenizer})
    prompts = tokenizer(
        [chatml("2+2?"), chatml("10+2?")] * 2, padding=True, padding_side="left", return_tensors="pt"
    )
    answers = tokenizer(
        ["It is 4<|im_end|>", "12<|im_end|>", "12", "<|im_end|>"], padding=True, return_tensors="pt"
    )
    ids = torch.cat([prompts["input_ids"], answers["input_ids"]], dim=1)
    _, scores, _ = get_reward(
        names["reward_model"], ids, tokenizer.pad_token_id, prompts["input_ids"].shape[1]
    )
    assert scores.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("pad", ["<|endoftext|>", "<|im_end|>"])
@pytest.mark.parametrize("prompt", [chatml("q"), "Q: q A:"])
def test_a_reply_that_fills_its_row_with_no_end_token_was_cut_off(prompt, pad):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = pad
    texts = [prompt + reply for reply in ("12345", "1234<|im_end|>", "1<|im_end|>")]
    ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    _, scores, _ = get_reward(
        ppo_reward_model(Finished(), tokenizer), ids, tokenizer.pad_token_id, ids.shape[1] - 5
    )
    assert scores.tolist() == [0, 1, 1]


@pytest.mark.parametrize("pad", ["<|endoftext|>", "<|im_end|>"])
def test_the_completion_is_what_follows_the_whole_prompt_up_to_its_end_token(pad):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = pad
    asked = [chatml("2+2?", "4") + "\n" + chatml("3+4?"), chatml("3+4?"), "3+4?"]
    prompts = tokenizer(asked, padding=True, padding_side="left", return_tensors="pt")["input_ids"]
    replies = tokenizer(["7<|im_end|>", "7<|im_end|>or 8", "7<|im_end|>"], padding=True, return_tensors="pt")
    echo = Echo()
    ids = torch.cat([prompts, replies["input_ids"]], dim=1)
    get_reward(ppo_reward_model(echo, tokenizer), ids, tokenizer.pad_token_id, prompts.shape[1])
    seen = [(sample.question, sample.completion, sample.truncated) for sample in echo.seen]
    assert seen == [("3+4?", "7", False)] * 3
