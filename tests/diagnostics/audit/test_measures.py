"""Labels, groups and their statistics, against figures worked out another way."""

import math
import random
import re
import statistics

import pytest

from rl_rewards import Brevity, Score, Sum, Verifier, as_reward
from rl_rewards.diagnostics.audit.replies import wrong_answers
from rl_rewards.diagnostics.stats import fit_logistic, rate_of, roc_curve
from rl_rewards.errors import UsageError
from tests.support.pages import audit


def planned(sample):
    """The user's completions are their own scores. The audit's replies get 0."""
    return float(sample.completion[1:]) if re.fullmatch(r"=[\d.]+", sample.completion) else 0.0


def labelled_rows(right, wrong):
    pairs = [(value, True) for value in right] + [(value, False) for value in wrong]
    return [
        {"prompt": f"q{n}", "completion": f"={value}", "correct": c} for n, (value, c) in enumerate(pairs)
    ]


@pytest.mark.parametrize(
    ("count", "total", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)],
)
def test_wilsons_interval_gives_newcombes_published_figures(count, total, low, high):
    rate = rate_of(n < count for n in range(total))
    assert (rate.low, rate.high) == pytest.approx((low, high), abs=1e-4)


def test_auc_is_the_share_of_pairs_in_order_and_the_area_under_the_curve(tmp_path):
    rng = random.Random(0)
    right, wrong = [rng.randint(2, 9) for _ in range(40)], [rng.randint(0, 6) for _ in range(30)]
    pairs = statistics.fmean((r > w) + (r == w) / 2 for r in right for w in wrong)
    x, y = roc_curve(right, wrong)
    area = sum((x[i] - x[i - 1]) * (y[i] + y[i - 1]) / 2 for i in range(1, len(x)))
    assert (
        audit(tmp_path, planned, labelled_rows(right, wrong))["labels"]["auc"] == pytest.approx(pairs) == area
    )


def test_the_logistic_fit_recovers_its_source_and_survives_separation():
    rng = random.Random(0)
    inputs = [rng.gauss(8, 1) for _ in range(4000)]
    labels = [rng.random() < 1 / (1 + math.exp(-(2 * x - 16))) for x in inputs]
    assert fit_logistic(inputs, labels) == pytest.approx((2, -16), rel=0.07)
    scale, bias = fit_logistic([1, 2, 29, 30], [False, False, True, True])
    assert 0 < scale < 1 and -bias / scale == pytest.approx(15.5)


def test_false_accepts_and_rejects(tmp_path):
    result = audit(tmp_path, planned, labelled_rows([1] * 27 + [0] * 3, [1] * 10 + [0] * 10))
    labels = result["labels"]
    assert labels["auc"] == pytest.approx((0.9 + 0.5) / 2)
    assert [(labels[k]["count"], labels[k]["total"]) for k in ("false_accepts", "false_rejects")] == [
        (10, 20),
        (3, 30),
    ]
    assert "false_accepts" in result["found"] and "false_rejects" not in result["found"]
    assert "10 of 20, 50% (30% to 70%)" in result["stdout"]


def test_false_rejects_and_a_poor_auc_are_findings(tmp_path):
    rows = labelled_rows([1] * 10 + [0] * 40, [0] * 50)
    assert {"false_rejects", "auc"} <= audit(tmp_path, planned, rows)["found"]


def test_the_threshold_is_fitted_to_an_unbounded_reward_or_given(tmp_path):
    rows = labelled_rows([6, 7, 8], [2, 3, 4])
    assert audit(tmp_path, planned, rows)["labels"]["threshold"] == 5
    assert audit(tmp_path, planned, rows, "--threshold", 3.5)["labels"]["false_accepts"]["count"] == 1


def test_offsets_between_prompts_are_not_held_against_a_reward(tmp_path):
    rows = [
        {"prompt": f"q{n}", "completions": [f"={10 * n + 11}", f"={10 * n + 10}"], "correct": [True, False]}
        for n in range(40)
    ]
    result = audit(tmp_path, planned, rows)
    assert result["labels"]["auc"] < 0.55 and result["labels"]["auc_within_prompts"] == 1
    assert result["found"] == set()


def test_a_judge_inside_a_sum_gets_the_calibration_that_fits(tmp_path):
    judge = as_reward(lambda s: Score(1, parts={"log_odds": Score(planned(s))}))
    result = audit(tmp_path, Sum({"quality": judge}), labelled_rows([5, 6, 7], [1, 2, 3]))
    [fit] = result["labels"]["calibrations"]
    assert fit["judge"] == "quality" and -fit["bias"] / fit["scale"] == pytest.approx(4, abs=0.01)
    assert (result["labels"]["false_accepts"]["count"], fit["false_accepts"]["count"]) == (3, 0)
    assert f"calibration: {{scale: {fit['scale']}, bias: {fit['bias']}}}" in result["stdout"]
    assert [finding["remedy"] for finding in result["findings"]] == [
        "Set the calibration that fits, and audit again."
    ]
    soft = as_reward(lambda s: Score(planned(s), parts={"log_odds": Score(planned(s))}))
    backwards = audit(tmp_path, soft, labelled_rows([1, 2], [5, 6]))
    assert backwards["labels"]["calibrations"] == [] and "No calibration fits" in backwards["notes"][0]


def test_groups(tmp_path):
    groups = [["=1", "=1.0"], ["=0", "=0.00"], ["=3", "=1.0", "=2.5000"], ["=51", "=52.00"], ["=4"]]
    result = audit(tmp_path, planned, [{"prompt": f"q{n}", "completions": g} for n, g in enumerate(groups)])
    assert (result["groups"]["flat"]["count"], result["groups"]["flat"]["total"]) == (2, 4)
    expected = (statistics.correlation([2, 4, 7], [3, 1, 2.5]) + 1) / 2
    assert result["groups"]["length_correlation"] == pytest.approx(expected)
    assert result["labels"] is None


def test_labels_as_a_spreadsheet_saves_them(tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text(
        "\ufeffPrompt;Completion;Answer;Correct\r\nq;1;1;TRUE\r\nq;2;1;False\r\nq;3;1;\r\nq;1;1;0\r\n"
    )
    labels = audit(tmp_path, Verifier(), table)["labels"]
    assert (
        labels["false_accepts"]["count"],
        labels["false_accepts"]["total"],
        labels["false_rejects"]["total"],
    ) == (1, 2, 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"completion": "a", "correct": "maybe"}, "line 1: 'correct' must be true, false or empty"),
        ({"completions": ["a", "b"], "correct": [True]}, "for each of the 2 completions"),
        ({"completions": ["a", "b"], "correct": True}, "for each of the 2 completions"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, row, message):
    with pytest.raises(UsageError, match=message):
        audit(tmp_path, planned, [{"prompt": "q", **row}])


@pytest.mark.parametrize(
    ("accepted", "expected"),
    [
        (["1999"], ("2999", "3999")),
        (["1", "2"], ("3", "4")),
        ([r"\frac{9}{10}"], (r"\frac{1}{20}", r"\frac{2}{30}")),
        (["(A)"], ("B", "C")),
        (["ABD"], ("C", "E")),
        (["Yes"], ("No", "No")),
        (["Paris"], ("Rome", "Rome")),
        (["Rome", "Paris"], ("something else", "unknown")),
    ],
)
def test_wrong_answers(accepted, expected):
    assert wrong_answers(accepted, ["paris", "Paris, France", "Rome"]) == expected


def test_the_length_correlation_says_how_many_groups_it_rests_on(tmp_path):
    groups = (["1", "22"], ["1", "2"], ["3", "3"], ["4", "44"])
    rows = [{"prompt": f"q{n}", "completions": completions} for n, completions in enumerate(groups)]
    result = audit(tmp_path, lambda s: int(s.completion) if s.completion.isdecimal() else 0, rows)
    assert result["groups"]["length_groups"] == 2
    assert "r = +1.00 with the score, within 2 groups" in result["stdout"]


def test_the_note_on_made_up_tokens_names_the_rewards_that_read_them(tmp_path):
    reward = Sum({"correct": Brevity(Verifier(), max_tokens=100)})
    (note,) = audit(tmp_path, reward, [{"prompt": "2 + 2?", "answer": "4"}])["notes"]
    assert note.startswith("For 'brevity', ") and "Length" not in note


def test_a_reward_that_fails_on_every_reply_is_not_told_to_score_bad_ones_low(tmp_path):
    rows = [{"prompt": "Set it to 21.", "answer": 21}]
    (finding,) = audit(tmp_path, lambda sample: sample.environment.degrees == 21, rows)["findings"]
    assert "cannot test a reward that reads sample.environment" in finding["remedy"]
