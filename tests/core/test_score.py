import dataclasses
import json
import pickle
from decimal import Decimal

import numpy as np
import pytest

from rl_rewards import RewardError, Sample, Score
from rl_rewards.plain import json_line


@pytest.mark.parametrize(
    ("value", "status"),
    [
        (None, "ok"),
        (float("nan"), "ok"),
        (float("inf"), "ok"),
        (0.0, "failed"),
        (0.0, "skipped"),
        (None, "good"),
    ],
)
def test_a_value_is_finite_exactly_when_ok(value, status):
    with pytest.raises(ValueError):
        Score(value, status)


@pytest.mark.parametrize("result", [True, 1, np.float32(1), Decimal(1)])
def test_any_number_becomes_a_float(result):
    assert type(Score.of(result).value) is float
    assert Score.of(result) == Score(1.0)


@pytest.mark.parametrize("result", [float("nan"), -float("inf"), "1", [1], 10**400, 1j])
def test_what_is_not_a_finite_number_has_failed(result):
    assert Score.of(result).status == "failed"


def test_samples_and_scores_are_frozen():
    for item, field in ((Sample("p", "c"), "prompt"), (Score(1), "value")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(item, field, 0)


def test_a_score_survives_json_and_pickle():
    score = Score(None, "failed", "why", {"a": Score(2, reason="two")}, error=ValueError(lambda: 0))
    assert Score.from_dict(json.loads(json_line(score.to_dict()))) == score
    assert pickle.loads(pickle.dumps(score)) == score


@pytest.mark.parametrize("completion", [None, 3, ["text"], [{"content": "no role"}]])
def test_a_sample_names_what_is_not_text(completion):
    with pytest.raises(RewardError, match="completion must be a string or a list of messages"):
        Sample("p", completion)


def test_groups_follow_the_group_or_else_prompt_and_reference():
    def key(*arguments, **fields):
        return Sample(*arguments, **fields).group_key

    assert key("p", "a", "1") == key("p", "b", "1") != key("p", "a", "2")
    assert key("p", "a", group=0) == key("q", "b", group=0) != key("p", "a", group=1)
    assert key([{"role": "user", "content": "p"}], "a") == key([{"content": "p", "role": "user"}], "a")
