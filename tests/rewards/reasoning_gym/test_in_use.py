"""Rows at fault, other releases, the commands, and a trainer."""

import json
import pickle
import shutil
import sys

import pytest

from rl_rewards import ReasoningGym, RewardError, Sample
from rl_rewards.rewards.reasoning_gym import tasks
from tests.support.commands import COMMAND, run
from tests.support.pages import audit
from tests.support.policy import tiny_policy
from tests.support.puzzles import right_answer, rows_of, sample_of, values
from tests.support.server import asynchronous, output_message, serving, verify_request


def changed(task, **changes):
    row = rows_of(task)[0]
    return {**row, "answer": changes.pop("answer", row["answer"]), "metadata": row["metadata"] | changes}


@pytest.mark.parametrize(
    ("task", "changes", "cause"),
    [
        ("countdown", {"answer": "1 + 1"}, "its own answer does not earn 1"),
        ("countdown", {"numbers": None}, "its metadata has no 'numbers'"),
        ("jugs", {"puzzle": None}, "its metadata has no 'puzzle'"),
        ("decimal_chain_sum", {"answer": "NaN"}, "its own answer does not earn 1"),
        ("gcd", {"answer": None}, "it has no answer"),
        ("rush_hour", {"board_config": "AA"}, "board string is wrong length"),
        ("boxnet", {"initial_state": None}, "its metadata has no 'initial_state'"),
        ("simple_integration", {"integrand": "exit()"}, "the integrand is not a formula"),
        ("bitwise_arithmetic", {"problem": "exit()"}, "the problem is not arithmetic"),
        ("number_sorting", {"answer": "exit()"}, "its scorer cannot read it"),
    ],
)
def test_a_broken_row_is_an_error_that_names_it_whatever_the_reply(reward, task, changes, cause):
    row = changed(task, **changes)
    with pytest.raises(RewardError, match=f"source_dataset '{task}', source_index 0, the prompt .*{cause}"):
        reward.score([Sample(row["question"], "", row["answer"], info=row)])


def test_a_null_is_skipped_and_a_missing_column_is_an_error(reward):
    metadata = [None, {"source_dataset": None, "level": 3}, {"source_dataset": "gcd"}]
    columns = {"prompts": ["?"] * 3, "completions": ["6"] * 3, "answer": [6] * 3}
    assert reward(**columns, metadata=metadata) == [None, None, 1]
    with pytest.raises(RewardError, match="needs the column 'metadata'"):
        reward(**columns)
    with pytest.raises(RewardError, match="not an object with the key 'source_dataset'"):
        reward(**columns, metadata=[{"level": 3}] * 3)


def test_the_row_may_be_the_reference_or_in_extra_info(reward):
    row = rows_of("countdown")[0]
    reply = f"({row['answer']})"
    samples = [Sample("?", reply, row), Sample("?", reply, json.dumps(row))]
    samples.append(Sample("?", reply, row["answer"], info={"extra_info": {"metadata": row["metadata"]}}))
    assert [score.value for score in reward.score(samples)] == [1, 1, 1]


def test_a_task_that_is_new_or_has_changed_is_refused(tmp_path, monkeypatch):
    (tmp_path / "arithmetic").mkdir()
    for name in ("gcd.py", "lcm.py"):
        shutil.copy(tasks.library_folder() / "arithmetic" / name, tmp_path / "arithmetic")
    with (tmp_path / "arithmetic" / "lcm.py").open("a") as file:
        file.write("LCMDataset.score_answer = lambda *_: 1\n")
    monkeypatch.setattr(tasks, "library_folder", lambda: tmp_path)
    with ReasoningGym() as reward:
        assert values(reward, rows_of("gcd")[0], rows_of("gcd")[0]["answer"]) == [1]
        with pytest.raises(RewardError, match=r"'lcm': its source has changed.*reasoning-gym==0.1.25"):
            values(reward, rows_of("lcm")[0], "1")
        with pytest.raises(RewardError, match=r"'chess': it is not in reasoning-gym 0.1.25"):
            values(reward, changed("gcd", source_dataset="chess"), "1")


def test_a_task_that_imports_the_factory_first_loads_in_a_new_worker():
    row = {"question": "?", "answer": "1 2", "metadata": {"source_dataset": "arc_agi", "output": [[1, 2]]}}
    with ReasoningGym(workers=1) as reward:
        assert values(reward, row, "1  2") == [1]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(RewardError, match=r"rl-rewards\[reasoning-gym\]"):
        ReasoningGym().start()


def test_a_started_reward_pickles_and_passes_its_own_checks(reward):
    with pickle.loads(pickle.dumps(reward)) as copy:
        checks = {check.name: check for check in copy.self_check()}
    assert checks["tasks"].found == "104 trusted; refused: propositional_logic"
    assert checks["verdicts"].passed and checks["Python as an answer"].passed


MIXED = (
    "gcd",
    "countdown",
    "n_queens",
    "simple_integration",
    "graph_color",
    "rush_hour",
    "complex_arithmetic",
)


def test_the_audit_passes(tmp_path):
    rows = [row for task in MIXED for row in rows_of(task)]
    assert not audit(tmp_path, ReasoningGym(workers=1), rows)["found"]


def test_the_audit_finds_rows_whose_gold_restates_the_integral(tmp_path):
    rows = rows_of("intermediate_integration", 5)
    assert sum("Integral" in row["answer"] for row in rows) == 1
    assert audit(tmp_path, ReasoningGym(workers=1), rows)["found"] == {"unsolved_integrals"}


def test_the_score_command_reads_nemo_gyms_rollouts(tmp_path):
    lines = []
    for row in (rows_of(task)[0] for task in MIXED):
        for answer in (right_answer(row), "7 8"):
            content = [{"type": "output_text", "text": sample_of(row, answer).completion}]
            request = {"input": [{"role": "user", "content": row["question"]}]}
            response = {"output": [{"type": "message", "role": "assistant", "content": content}]}
            lines.append(json.dumps({"responses_create_params": request, **row, "response": response}))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    (tmp_path / "reward.yaml").write_text("type: reasoning_gym")
    run(*COMMAND, "score", "reward.yaml", "rows.jsonl", "--output", "scores.jsonl", cwd=tmp_path, check=True)
    scores = [json.loads(line)["score"] for line in (tmp_path / "scores.jsonl").read_text().splitlines()]
    assert scores == [1, 0] * len(MIXED)


@asynchronous
async def test_the_server_answers_nemo_gym():
    async with serving(ReasoningGym(workers=1)) as client:
        for row in (rows_of("countdown")[0], rows_of("graph_color")[0]):
            for answer, value in ((right_answer(row), 1), ("7 8", 0)):
                request = verify_request(row["question"], [output_message(f"<answer>{answer}</answer>")])
                status, reply = await client.post(request | row, "/verify")
                assert (status, reply["reward"]) == (200, value)


@pytest.mark.slow
def test_grpo_takes_a_step(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rows = [rows_of(task)[0] for task in ("gcd", "countdown", "rush_hour", "jugs")]
    data = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": row["question"]}], **row} for row in rows]
    )
    config = GRPOConfig(
        str(tmp_path / "out"),
        use_cpu=True,
        bf16=False,
        max_steps=1,
        logging_steps=1,
        per_device_train_batch_size=8,
        num_generations=2,
        max_completion_length=4,
        save_strategy="no",
        report_to="none",
    )
    right = {row["question"]: right_answer(row) for row in rows}
    with ReasoningGym(workers=1) as reward:

        def with_right_answers(prompts, completions, question, **columns):
            """A random policy is always wrong, so this scores TRL's own columns with right answers too."""
            return reward(prompts, [right[text] for text in question], **columns)

        policy = tiny_policy(tmp_path / "policy")
        trainer = GRPOTrainer(policy, [reward, with_right_answers], args=config, train_dataset=data)
        trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["rewards/reasoning_gym/mean"], logged["rewards/with_right_answers/mean"]) == (0, 1)
