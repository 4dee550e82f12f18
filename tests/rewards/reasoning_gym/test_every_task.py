"""Every task of the installed release, on rows from its own generator."""

import json

import datasets
import pyarrow
import pytest
import reasoning_gym
from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import DATASETS

from rl_rewards import RewardError, Sample
from rl_rewards.rewards.reasoning_gym import tasks
from tests.support.puzzles import TASKS, right_answer, rows_of, sample_of, values

CONSTANTS = ("", ".", "0", "1", "nan", "[]", "{}", "[[]]", "True", "No", "x", "None", "8*3*1*1", "infeasible")
# On these, the library pays for another row's answer.
PAYS_ANY_ROW = {"game_of_life_halting", "puzzle24", "sokoban"}


def test_every_task_has_been_reviewed_as_it_is_installed():
    installed = {}
    for name in TASKS:
        module = DATASETS[name][0].__module__.removeprefix("reasoning_gym.")
        installed[name] = (module, tasks.source_digest(tasks.library_folder(), module))
    assert {task.name: (task.module, task.digest) for task in tasks.reviewed_tasks().values()} == installed

    inherits = {name for name in TASKS if DATASETS[name][0].score_answer is ProceduralDataset.score_answer}
    exact = {task.name for task in tasks.reviewed_tasks().values() if task.is_exact}
    assert exact == inherits | {"ab", "circuit_logic", "self_reference"}


@pytest.mark.parametrize("task", TASKS)
def test_a_task_pays_its_right_answers_and_no_others(reward, task):
    rows, library = rows_of(task), reasoning_gym.get_score_answer_fn(task)
    for row, other_row in zip(rows, [*rows[1:], rows[0]], strict=True):
        right, other = right_answer(row), right_answer(other_row)
        assert values(reward, row, right) == [library(right, row)] == [pytest.approx(1)]
        if other != right:
            assert values(reward, row, other, f"{right} or {other}", f"{other} or {right}") == [0, 0, 0]
            assert library(other, row) < 1 or task in PAYS_ANY_ROW
        assert values(reward, row, f"not {right}", f"{right} or maybe not", row["question"]) == [0, 0, 0]
        assert reward.score([Sample("", "", row["answer"], info=row)])[0].value == 0

    # A constant may be a row's answer, but it must not also be paid on a row with a different one.
    for constant in CONSTANTS:
        paid = {right_answer(row) for row in rows if values(reward, row, constant) != [0]}
        assert len(paid) <= 1
        assert all(right.startswith(constant) for right in paid)


def test_propositional_logic_is_refused_because_repeating_a_premise_solves_it(reward):
    row = rows_of("propositional_logic")[0]
    repeated = "({0} ∧ {0})".format(row["metadata"]["premises"][0])
    assert reasoning_gym.get_score_answer_fn("propositional_logic")(repeated, row) == 1
    with pytest.raises(RewardError, match=r"refuses the task 'propositional_logic'.*repeats a premise"):
        values(reward, row, repeated)


def through_json(rows):
    return [json.loads(json.dumps(row)) for row in rows]


def with_metadata_as_text(rows):
    return [{**row, "metadata": json.dumps(row["metadata"])} for row in rows]


def through_one_table(rows):
    return list(datasets.Dataset.from_list(through_json(rows), on_mixed_types="use_json"))


def through_structs(rows, read=list):
    """Put each task in the first table that Arrow lets it share, where other tasks' keys are null."""
    rows, tables = through_json(rows), []
    for task in TASKS:
        own = [row for row in rows if row["metadata"]["source_dataset"] == task]
        table = next((table for table in tables if fits_one_struct(table + own)), None)
        if table is None:
            tables.append(own if fits_one_struct(own) else with_metadata_as_text(own))
        else:
            table += own
    assert len(tables) < 20
    return [row for table in tables for row in read(datasets.Dataset.from_list(table))]


def through_pandas(rows):
    return through_structs(rows, lambda table: table.to_pandas().to_dict("records"))


def fits_one_struct(rows):
    try:
        pyarrow.Table.from_pylist(rows)
    except (ValueError, TypeError, OverflowError):
        return False
    return True


@pytest.mark.parametrize(
    "store", [through_json, with_metadata_as_text, through_one_table, through_structs, through_pandas]
)
def test_rows_work_as_they_are_stored(reward, store):
    rows = [{**row, "right": right_answer(row)} for task in TASKS for row in rows_of(task)[:2]]
    stored = store(rows)
    assert len(stored) == len(rows)
    scores = reward.score(sample_of(row, answer) for row in stored for answer in (row["right"], "7 8 9"))
    assert [score.value for score in scores] == [1, 0] * len(rows)
