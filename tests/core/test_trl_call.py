import math
from types import SimpleNamespace

import pandas
import pytest

from rl_rewards import (
    Cascade,
    Format,
    Gate,
    Normalize,
    RewardError,
    Route,
    Sample,
    Sum,
    Tolerate,
    Traits,
    Verifier,
    as_reward,
)
from tests.support.policy import Trainer
from tests.support.rewards import Best, Slow, characters, number


def test_columns_become_the_samples_fields():
    reward = Slow(lambda sample: 1)
    state = SimpleNamespace(global_step=7)
    reward(
        prompts=["p"], completions=["c"], completion_ids=[[5]], answer=["4"], group=[3], trainer_state=state
    )
    assert reward.seen == [Sample("p", "c", "4", 3, {"completion_ids": [5], "step": 7})]


@pytest.mark.parametrize("column", ["reference", "solution", "answer", "label", "ground_truth"])
def test_the_reference_comes_from_the_one_column_present(column):
    assert Verifier()(prompts=["p", "p"], completions=["4", "5"], **{column: ["4", "4"]}) == [1, 0]


@pytest.mark.parametrize("columns", [{"gold": ["4"]}, {"answer": ["4"], "solution": ["5"]}])
def test_no_reference_column_or_several_is_an_error_that_names_the_option(columns):
    with pytest.raises(RewardError, match="reference_column") as raised:
        Tolerate(Sum([Verifier()]))(prompts=["p"], completions=["4"], **columns)
    assert all(column in str(raised.value) for column in columns)


def test_reference_column_applies_to_its_own_branch():
    row = {"prompts": ["p"], "completions": ["4"], "answer": ["4"], "solution": ["5"]}
    assert Sum([Verifier()], reference_column="answer")(**row) == [1]
    parts = {"a": Verifier(reference_column="answer"), "s": Verifier(reference_column="solution")}
    assert Sum(parts, weights={"a": 10})(**row) == [10]
    with pytest.raises(RewardError, match="Did you mean 'answer'"):
        Verifier(reference_column="anser")(**row)


AMBIGUOUS = {"prompts": ["p"], "completions": ["4"], "answer": ["4"], "solution": ["2 + 2 = 4"]}


class Parts(Slow):
    traits = Traits(parts=["case"])


@pytest.mark.parametrize("reward", [characters, Slow(len), Parts(len), Sum([Format(), Best([characters])])])
def test_two_possible_references_are_refused_if_any_reward_may_read_one(reward):
    with pytest.raises(RewardError, match=r"solution, answer.*reference_column.*needs_reference=False"):
        reward(**AMBIGUOUS)


def test_two_possible_references_do_no_harm_once_nobody_is_left_to_guess():
    def equal(sample):
        return sample.final_text == sample.reference

    def by_name(completions, answer, **_):
        return [text == right for text, right in zip(completions, answer, strict=True)]

    assert as_reward(equal, reference_column="answer")(**AMBIGUOUS) == [1]
    assert as_reward(lambda _: 1, needs_reference=False)(**AMBIGUOUS) == [1]
    assert as_reward(by_name, style="trl")(**AMBIGUOUS) == [1]
    assert Normalize(Gate(Format(), Format(), 0))(**AMBIGUOUS) == [0]
    # The column that one reward names serves the others too.
    assert Sum([Verifier(reference_column="answer"), as_reward(equal)])(**AMBIGUOUS) == [2]
    assert Best([Verifier(reference_column="answer")])(**AMBIGUOUS) == [1]


def test_a_function_beside_two_named_columns_is_given_neither():
    named = [Verifier(reference_column="answer"), Verifier(reference_column="solution")]
    with pytest.raises(RewardError, match="several columns could be the reference"):
        Sum([*named, characters])(**AMBIGUOUS)


def test_a_shuffled_data_frames_columns_stay_in_line():
    rows = pandas.DataFrame({"prompt": ["p", "q"], "completion": ["1", "2"], "answer": ["1", "2"]})[::-1]
    assert Verifier()(prompts=rows.prompt, completions=rows.completion, answer=rows.answer) == [1, 1]


@pytest.mark.parametrize("column", ["group", "label"])
def test_a_route_can_read_a_column_that_has_another_role(column):
    reward = Route(column, {"a": number, "b": characters})
    assert reward(prompts=["p", "q"], completions=["70", "70"], **{column: ["a", "b"]}) == [70, 2]


def test_columns_must_be_as_long_as_the_batch():
    with pytest.raises(RewardError, match="'answer' has 1 entries for 2 completions"):
        characters(prompts=["p", "p"], completions=["a", "b"], answer=["4"])


def logged(reward, prompts, completions):
    metrics, extras = {}, {}
    reward(
        prompts=prompts, completions=completions, log_metric=metrics.__setitem__, log_extra=extras.__setitem__
    )
    return {key.removeprefix("rewards/r/"): value for key, value in metrics.items()}, extras


def test_metrics_have_the_right_values_and_always_the_same_keys():
    reward = Tolerate(Cascade([number, characters]), name="r")
    metrics, extras = logged(reward, list("aabbcc"), ["1", "1", "2", "0.25", "boom", "3"])
    assert metrics.pop("seconds") > 0
    assert min(metrics.pop(f"seconds/{part}") for part in ("number", "characters")) > 0
    assert math.isnan(metrics["rate/truncated"])
    metrics["rate/truncated"] = 0
    assert metrics == pytest.approx(
        {
            "rate/truncated": 0,
            "rate/ok": 5 / 6,
            "rate/masked": 1 / 6,
            "rate/tolerated": 1 / 6,
            "rate/skipped": 0,
            "rate/failed": 0,
            "rate/flat_groups": 2 / 3,
            "parts/number": 7.25 / 5,
            "parts/characters": 4,
        }
    )
    assert extras["r/reason"][4].startswith("masked: number: ValueError")
    for completions in (["1"], []):
        other, _ = logged(reward, ["a"] * len(completions), completions)
        assert other.keys() == {*metrics, "seconds", "seconds/number", "seconds/characters"}
        assert math.isnan(other["parts/characters"])


MASKED = {"prompts": list("aaabb"), "completions": ["-3", "boom", "-1", "boom", "boom"]}


@pytest.mark.parametrize(("functions", "masked"), [(1, None), (2, -2)])
def test_a_masked_sample_gets_its_groups_mean_where_none_would_count_as_zero(functions, masked):
    trainer = Trainer(None, reward_funcs=[len] * functions)
    assert Tolerate(number)(**MASKED, log_metric=trainer.log_metric) == [-3, masked, -1, None, None]


def test_an_empty_group_column_from_pandas_does_not_join_all_prompts():
    call = {"prompts": list("aabb"), "completions": list("1379"), "group": [math.nan] * 4}
    assert Normalize(number, scale=False)(**call) == [-1, 1, -1, 1]


def test_each_part_has_its_own_seconds():
    slow = Slow(lambda sample: 1, seconds=0.2)
    reward = Sum(
        {"slow": Normalize(slow), "gated": Gate(number, Slow(lambda sample: 1), otherwise=0)}, name="r"
    )
    metrics, _ = logged(reward, list("aa"), ["0", "0"])
    assert metrics["seconds"] >= metrics["seconds/slow"] >= metrics["seconds/slow/raw"] >= 0.2
    assert metrics["seconds/gated/reward"] == 0 < metrics["seconds/gated/condition"]
