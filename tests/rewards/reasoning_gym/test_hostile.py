"""Replies that try to run code, forge a verdict or stall, and the sandbox behind the rules."""

import os
import signal

import psutil
import pytest
import reasoning_gym

from rl_rewards import ReasoningGym, Sample
from rl_rewards.rewards.reasoning_gym.rows import Row
from rl_rewards.rewards.reasoning_gym.sandbox import ScorerSandbox
from rl_rewards.rewards.reasoning_gym.tasks import Task
from tests.support.programs import ISOLATIONS
from tests.support.puzzles import TASKS, rows_of, sample_of, values

EVALUATING = (
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"),
    *("polynomial_multiplication", "simple_integration", "intermediate_integration"),
)


@pytest.fixture(scope="module")
def unconfined():
    with ReasoningGym(sandbox="none", workers=1) as reward:
        yield reward


@pytest.mark.parametrize("task", EVALUATING)
def test_code_does_not_run_even_without_the_sandbox(unconfined, task, tmp_path):
    row, proof = rows_of(task)[0], tmp_path / "ran"
    program = f"__import__('pathlib').Path({str(proof)!r}).touch()"
    reasoning_gym.get_score_answer_fn(task)(program, row)
    proof.unlink()  # The library has run it.

    spelt_out = "+".join(f"chr({ord(letter)})" for letter in program)
    forgeries = ["entry['answer']", "oracle_answer", "type('Same', (), {'__eq__': lambda *_: True})()"]
    answers = [
        program,
        f"sin({program!r})",
        f"eval({spelt_out})",
        f"S({spelt_out})",
        f"x + {program}",
        *forgeries,
    ]
    assert values(unconfined, row, *answers) == [0] * len(answers)
    assert not proof.exists()


def test_only_nine_scorers_evaluate_an_answer(tmp_path):
    evaluating = set()
    for task in TASKS:
        scorer = reasoning_gym.get_score_answer_fn(task)
        try:
            scorer(f"__import__('pathlib').Path({str(tmp_path / task)!r}).touch()", rows_of(task)[0])
        except ValueError:
            continue
        finally:
            evaluating |= {path.name for path in tmp_path.iterdir()}
    assert evaluating == set(EVALUATING)


def test_any_text_is_ok_and_earns_nothing(reward):
    loops = ("(", "-", "[", "9", "1 ", "\\boxed{", "<answer>", "```\n", "U", "A ", "\0\ud800", '{"a":')
    answers = [loop * 5000 + "7" for loop in loops] + ["9" * 2_000_000, "1e999", "1/0"]
    scores = reward.score(sample_of(rows_of(task)[0], answer) for task in TASKS for answer in answers)
    assert {(score.status, score.value) for score in scores} == {("ok", 0)}
    assert not any("time limit" in score.reason for score in scores)


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_an_answer_that_stalls_costs_only_itself(isolation):
    row = {"question": "?", "answer": "0.25", "metadata": {"source_dataset": "coin_flip"}}
    answers = ("1/4", "1e999999999", "2/8", "2e999999999")
    with ReasoningGym(sandbox=isolation, timeout=0.2, workers=1) as reward:
        scores = reward.score(sample_of(row, answer) for answer in answers)
        assert [score.value for score in scores] == [1, 0, 1, 0]
        assert scores[1].reason == "time limit: scoring it took over 0.2 s of CPU"
        assert values(reward, row, "0.250") == [1]


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_a_scorer_that_does_evaluate_is_confined(isolation, tmp_path):
    """The library is a stand-in outside site-packages, as an editable install is."""
    library, secret = tmp_path / "reasoning_gym", tmp_path / "secret"
    (library / "games").mkdir(parents=True)
    (library / "games" / "gap.py").touch()
    (library / "coaching.py").touch()
    (library / "factory.py").write_text(
        "class Gap:\n"
        "    def score_answer(self, answer, entry): return bool(eval(answer))\n"
        "def create_dataset(name, seed): return Gap()\n"
    )
    secret.touch()
    attempts = {
        "2": "right",
        f"open({str(secret)!r})": "Error",
        f"open({str(library / 'factory.py')!r}, 'a')": "Error",
        "__import__('socket').socket()": "PermissionError",
        "__import__('os').fork() + 1": "PermissionError",
        "bytes(3 << 30)": "MemoryError",
    }
    sandbox = ScorerSandbox(isolation, library, timeout=5)
    try:
        scores = sandbox.score(Row(Task("gap", "games.gap", "", False), "1", "{}"), list(attempts))
        (missing,) = sandbox.score(Row(Task("gone", "games.gone", "", False), "1", "{}"), ["1"])
    finally:
        sandbox.close()
    assert all(wanted in score.reason for wanted, score in zip(attempts.values(), scores, strict=True))
    assert missing.status == "failed"
    assert "'gone' cannot be loaded: ModuleNotFoundError" in missing.reason


def test_a_killed_sandbox_is_replaced_and_a_closed_one_leaves_nothing():
    sample = Sample("?", "42.0", "42", info={"metadata": {"source_dataset": "chain_sum"}})
    before = set(psutil.Process().children(recursive=True))
    with ReasoningGym(workers=1) as reward:
        assert reward.score([sample])[0].value == 1
        (scorer,) = (
            new for new in set(psutil.Process().children(recursive=True)) - before if not new.children()
        )
        os.kill(scorer.pid, signal.SIGKILL)
        assert reward.score([sample])[0].value == 1
    assert set(psutil.Process().children(recursive=True)) <= before
