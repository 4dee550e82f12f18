"""A float32 reference means its shortest decimal, whichever way it comes."""

import json

import numpy as np
import pytest
import torch

from rl_rewards import Sample, Verifier
from rl_rewards.plain import json_line
from rl_rewards.trainers import verl_compute_score
from tests.support.policy import Trainer


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        (np.float32(0.1), 0.1),
        (np.float16(0.1), 0.1),
        (torch.tensor(2.7, requires_grad=True), 2.7),
        (torch.tensor([[0.1, 3]]), [[0.1, 3.0]]),
        ([np.float32(0.1), "a tenth"], [0.1, "a tenth"]),
        (np.array([np.float32(0.1), "a tenth"], dtype=object), [0.1, "a tenth"]),
        ({"target": np.array([1e-7], dtype="float32")}, {"target": [1e-7]}),
        (np.float64(0.10000000149011612), 0.10000000149011612),
    ],
    ids=["NumPy", "float16", "torch", "matrix", "list", "objects", "dict", "float64"],
)
def test_a_sample_and_json_hold_the_shortest_decimal(stored, meant):
    # The texts are compared, because NumPy finds its float32 equal to 0.1.
    assert json.dumps(Sample("p", "c", stored).reference) == json.dumps(meant)
    assert json.loads(json_line({"column": stored})) == {"column": meant}


def test_any_other_reference_stays_the_same_object():
    circle = []
    circle.append(circle)
    for reference in (("a", 0.1), {"tests": [[1, 2]]}, np.arange(3), circle):
        assert Sample("p", "c", reference).reference is reference


@pytest.mark.parametrize("make", [np.float32, torch.tensor])
@pytest.mark.parametrize("column", [None, "gold"])
def test_the_right_answer_is_paid_under_trl_and_verl(make, column):
    reward = Verifier(prefill="", reference_column=column)
    replies = ["0.1", "1/10", "0.2"]
    assert reward(prompts=["p"] * 3, completions=replies, **{column or "answer": make([0.1] * 3)}) == [
        1,
        1,
        0,
    ]
    compute_score = verl_compute_score(reward)
    truth, extra_info = (None, {column: make(0.1)}) if column else (make(0.1), None)
    assert [compute_score("d", reply, truth, extra_info)["score"] for reply in replies] == [1, 1, 0]


@pytest.mark.parametrize("is_list", [False, True])
def test_a_float32_column_of_the_trainers_data_set_is_paid(is_list):
    from datasets import Dataset, Features, Sequence, Value

    features = Features({"answer": Sequence(Value("float32")) if is_list else Value("float32")})
    rows = Dataset.from_dict({"answer": [[0.1] if is_list else 0.1, None]}, features)
    log_metric = Trainer(None, train_dataset=rows).log_metric
    answers = [row["answer"] for row in rows]
    scores = Verifier()(prompts=["p", "q"], completions=["0.1"] * 2, answer=answers, log_metric=log_metric)
    assert scores == [1, None]
