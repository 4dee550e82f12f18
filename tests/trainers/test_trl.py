"""Real steps of TRL's trainers, on a tiny model."""

import json
import multiprocessing

import numpy as np
import pytest

from rl_rewards import Format, Length, Log, RewardError, Sum, Tolerate, Verifier, as_reward
from tests.support.commands import run
from tests.support.docs import runs_example
from tests.support.policy import tiny_policy
from tests.support.rewards import Slow, checksum

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
PROMPTS = {
    "plain": "What is 1 + 1?",
    "chat": [{"role": "user", "content": "What is 1 + 1?"}],
    "tools": [
        {"role": "user", "content": "What is 1 + 1?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        {"role": "user", "content": "So?"},
    ],
}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return tiny_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def train(policy, tmp_path):
    def train(name, reward, prompt=PROMPTS["chat"], **options):
        import trl
        from datasets import Dataset

        common = {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1, "save_strategy": "no"}
        common |= {"max_completion_length": 8, "num_generations": 4}
        config = getattr(trl, f"{name}Config")(tmp_path, use_cpu=True, bf16=False, **common | options)
        rows = Dataset.from_list([{"prompt": prompt, "answer": "2", "task": "math"}] * 8)
        trainer = getattr(trl, f"{name}Trainer")(policy, reward_funcs=reward, args=config, train_dataset=rows)
        trainer.train()
        return trainer

    return train


def expected_reward(record):
    completion = record["completion"]
    text = completion if isinstance(completion, str) else completion[0]["content"]
    return (
        sum(map(ord, text)) % 97
        - len(record["info"]["completion_ids"]) / 10
        + record["parts"]["correct"]["score"]
    )


@pytest.mark.parametrize("data", PROMPTS)
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_trainer_gets_the_right_rewards(train, tmp_path, name, data):
    parts = {"correct": Verifier(), "shape": Format(), "length": Length(10, buffer=10), "checksum": checksum}
    trainer = train(name, Log(Sum(parts), tmp_path / "log.jsonl"), PROMPTS[data])
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert {(record["reference"], record["info"]["task"]) for record in records} == {("2", "math")}
    for step, logs in enumerate(trainer.state.log_history[:2]):
        batch = [record for record in records if record["step"] == step]
        mean = logs["reward"]
        expected = np.mean([expected_reward(record) for record in batch])
        assert mean == pytest.approx(expected, abs=1e-3)
        checksums = [record["parts"]["checksum"]["score"] for record in batch]
        assert logs["rewards/sum/parts/checksum"] == pytest.approx(np.mean(checksums))
        assert (logs["rewards/sum/rate/ok"], logs["rewards/sum/rate/flat_groups"]) == (1, 0)
        assert list(trainer._logs["extra"]["sum/reason"])[-1] == f"ok: {records[-1]['reason']}"


def third_fails():
    scores = iter([-3, -2, float("nan"), -1])
    return Tolerate(Slow(lambda _: next(scores)))


def test_a_masked_sample_gets_advantage_zero(train):
    trainer = train("GRPO", Sum([third_fails(), as_reward(lambda _: 1)]), max_steps=1)
    assert list(trainer._logs["advantages"]) == pytest.approx([-1, 0, 0, 1], abs=1e-3)


def test_beside_a_second_reward_function_a_masked_sample_neither_wins_nor_loses(train):
    trainer = train("GRPO", [third_fails(), as_reward(lambda _: 1)], max_steps=1)
    first, *middle, last = trainer._logs["advantages"]
    assert (middle, first) == (pytest.approx([0, 0], abs=1e-3), pytest.approx(-last))
    assert last > 1


def test_a_failure_stops_the_trainer(train):
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        train("GRPO", as_reward(lambda _: 1 / 0))


def test_a_dotted_path_works_under_trl_grpo(policy, tmp_path):
    (tmp_path / "my_reward.py").write_text("from rl_rewards import *\nreward = Log(Verifier(), 'log.jsonl')")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text(
        (json.dumps({"prompt": PROMPTS["chat"], "answer": "2"}) + "\n") * 4
    )
    flags = "--max_steps 1 --num_generations 2 --per_device_train_batch_size 2 --max_completion_length 4"
    run(
        *f"trl grpo --model_name_or_path {policy} --dataset_name data".split(),
        *["--reward_funcs", "my_reward.reward"],
        *f"{flags} --output_dir out --use_cpu --bf16 false --report_to none".split(),
        cwd=tmp_path,
        check=True,
    )
    assert [json.loads(line)["status"] for line in (tmp_path / "log.jsonl").read_text().splitlines()] == [
        "ok"
    ] * 2


def test_a_used_reward_works_in_a_spawned_daemon_process():
    reward = Sum([Verifier(), Tolerate(checksum)])
    turns = [*PROMPTS["tools"][1:3], {"role": "assistant", "content": "2"}]
    call = {"prompts": [PROMPTS["chat"]], "completions": [turns], "completion_ids": [[1]], "answer": ["2"]}
    text = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>\n2"
    assert reward(**call) == [1 + sum(map(ord, text)) % 97]
    with multiprocessing.get_context("spawn").Pool(1) as daemons:
        assert daemons.apply(reward, kwds=call) == reward(**call)


@runs_example("README.md", "trainers/trl.md")
def test_the_documented_example_trains(example, policy, tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig

    monkeypatch.chdir(tmp_path)
    config = GRPOConfig("out", use_cpu=True, bf16=False, max_steps=1, max_completion_length=4)
    names = {"model": policy, "config": config, "data": Dataset.from_list([{"prompt": "p", "answer": "2"}])}
    exec(example, names)
    assert names["trainer"].state.log_history[0]["rewards/sum/rate/ok"] == 1
