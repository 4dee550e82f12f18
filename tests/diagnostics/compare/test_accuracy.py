"""Accuracy, length and the differences between rewards, on preference rows and labelled completions."""

import random
from statistics import fmean, pvariance

import pytest

from rl_rewards import Normalize, Reward, Tolerate, as_reward
from rl_rewards.diagnostics.stats import wilson_interval
from tests.support.comparisons import compare, field, preferences

BOTH = {"a": field(0), "b": field(1)}


def test_a_tie_is_no_win(tmp_path):
    rows = preferences(*[("2 1", "1 1")] * 13, *[("1 2", "1 1")] * 4, *[("0 0", "1 1")] * 3)
    result = compare(tmp_path, rows, **BOTH)
    assert (result["basis"], result["count"], result["chance"]) == ("rows", 20, 0.5)
    assert [(r["accuracy"], r["ties"]) for r in result["rewards"]] == [(0.65, 0.2), (0.2, 0.65)]
    assert result["a"]["interval"] == pytest.approx([0.4328543, 0.8188082])  # SciPy's Wilson interval
    assert "65.0% (43.3 to 81.9)" in result["stdout"]
    [pair] = result["pairs"]
    assert pair["difference"] == pytest.approx(0.45)
    assert pair["interval"][0] > 0


def test_the_difference_is_paired(tmp_path):
    """Their own intervals overlap, but b is never right where a is wrong."""
    rows = preferences(*[("1 1", "0 0")] * 120, *[("1 0", "0 1")] * 15, *[("0 0", "1 1")] * 65)
    result = compare(tmp_path, rows, **BOTH)
    assert result["a"]["interval"][0] < result["b"]["interval"][1]
    assert result["pairs"][0]["interval"][0] > 0
    assert "a is the most accurate, by more than chance" in result["stdout"]
    assert "cannot tell it apart from b" in compare(tmp_path, rows[:122], **BOTH)["stdout"]


def test_random_scores_do_not_pass(tmp_path):
    rows = preferences(*[(f"good {n}", f"poor {n}") for n in range(200)])
    result = compare(tmp_path, rows, a=lambda sample: random.Random(sample.text).random())
    assert "No reward is clearly better than random scores" in result["stdout"]


@pytest.mark.parametrize(
    "wrap", [lambda r: r, Tolerate, lambda r: Tolerate(r, fallback=-9), lambda r: Normalize(Tolerate(r))]
)
def test_a_failure_is_no_score_and_cannot_flatter(tmp_path, wrap):
    rows = preferences(("2", "1"), ("2", "fail"), ("fail", "1"), ("0", "1"))
    result = compare(tmp_path, rows, a=wrap(as_reward(field(0))))
    found = [result["a"][key] for key in ("accuracy", "accuracy_where_scored", "failures", "scored")]
    assert found == [0.25, 0.5, 2, 6]
    assert "First failure: ValueError" in result["stderr"]
    assert "a failed on 2 samples" in result["stdout"]


def test_skipping_the_hard_rows_cannot_flatter(tmp_path):
    result = compare(
        tmp_path, preferences(("2 2", "1 1"), ("skip 2", "skip 1"), ("skip 0", "skip 1")), **BOTH
    )
    assert [r["accuracy"] for r in result["rewards"]] == pytest.approx([1 / 3, 2 / 3])
    assert (result["a"]["skipped"], result["a"]["failures"], result["a"]["accuracy_where_scored"]) == (
        4,
        0,
        1,
    )


def test_beating_a_reward_that_scored_nothing_is_no_verdict(tmp_path):
    result = compare(tmp_path, preferences(*[("2 fail", "1 fail")] * 30), **BOTH)
    assert (result["b"]["accuracy"], result["b"]["accuracy_where_scored"]) == (0, None)
    assert "b scored nothing" in result["stdout"] and "most accurate" not in result["stdout"]


def test_a_row_of_several_replies_is_won_whole(tmp_path):
    result = compare(tmp_path, preferences((["3"], ["2", "1", "0"]), (["3"], ["4", "1", "0"])))
    assert (result["a"]["accuracy"], result["chance"]) == (0.5, 0.25)


def test_rows_that_share_a_prompt_are_one_draw(tmp_path):
    rows = preferences(*[("2", "1")] * 13, *[("0", "1")] * 7)
    result = compare(tmp_path, rows * 5)
    assert (result["count"], result["a"]["interval"]) == (100, pytest.approx([0.4328543, 0.8188082]))


def test_labelled_completions_meet_those_of_their_own_prompt(tmp_path):
    rows = [
        {"prompt": "p", "completion": "5", "correct": True},
        {"prompt": "q", "completions": ["90", "80", "70", "99"], "correct": [True, False, False, None]},
        {"prompt": "p", "completion": "5.0", "correct": False},
        {"prompt": "all right", "completions": ["0", "0"], "correct": [True, True]},
        {"prompt": "p", "completion": "1", "correct": "no"},
    ]
    result = compare(tmp_path, rows)
    assert (result["basis"], result["count"], result["groups"]) == ("groups", 2, 3)
    assert (result["a"]["accuracy"], result["a"]["ties"]) == (0.75, 0.25)


def test_lone_completions_meet_all_others_with_delongs_variance(tmp_path):
    rng = random.Random(0)

    def draw(lift):
        return None if rng.random() < 0.1 else rng.randrange(6) + lift

    right, wrong = [draw(2) for _ in range(70)], [draw(0) for _ in range(40)]
    rows = [
        {"prompt": f"{label} {n}", "completion": "fail" if value is None else str(value), "correct": label}
        for label, values in ((True, right), (False, wrong))
        for n, value in enumerate(values)
    ]
    wins = [[None not in (r, w) and r > w for w in wrong] for r in right]
    share = fmean(map(fmean, wins))
    variance = pvariance(map(fmean, wins)) / 70 + pvariance(map(fmean, zip(*wins, strict=True))) / 40
    result = compare(tmp_path, rows)
    assert (result["basis"], result["a"]["accuracy"]) == ("pooled", pytest.approx(share))
    assert result["a"]["ties"] == pytest.approx(fmean(r == w and r is not None for r in right for w in wrong))
    expected = wilson_interval(share, share * (1 - share) / variance)
    assert result["a"]["interval"] == pytest.approx(expected, abs=0.005)


def test_subsets_leave_the_whole_unchanged(tmp_path):
    rows = [
        {"prompt": "p", "completion": text, "correct": correct, "Meta": {"model": model}}
        for text, correct, model in [("4 0", 1, "x"), ("3 1", 0, "x"), ("1 1", 1, None), ("2 0", 0, None)]
    ]
    result = compare(tmp_path, rows, "--by", "Meta.model", **BOTH)
    assert result["a"]["accuracy"] == compare(tmp_path, rows)["a"]["accuracy"] == 0.5
    assert {name: own["accuracy"] for name, own in result["a"]["subsets"].items()} == {"x": 1, "(none)": 0}
    assert result["pairs"][0]["subsets"]["x"]["difference"] == 1


def test_length_beside_the_labels(tmp_path):
    rows = preferences(("2 long", "1"), ("1", "1 long"), ("2", "1 long"), ("3", "1 long"), ("1", "2"))
    result = compare(tmp_path, rows, a=field(0), b=lambda sample: len(sample.text), c=lambda sample: 1)
    assert result["labels_prefer_longer"] == 0.25
    assert [r["prefers_longer"] for r in result["rewards"]] == [pytest.approx(1 / 3), 1, None]


def test_agreement_and_the_largest_differences_ignore_scale_and_each_prompts_level(tmp_path):
    rows = [
        {"prompt": f"q{n}", "completions": [f"{k} {100 * k - 300 * n}" for k in range(3)]} for n in range(6)
    ]
    rows += [
        {"prompt": "reversed", "completions": ["0 200", "1 100", "2 0"]},
        {"prompt": "flat", "completions": ["1 5", "1 5.5"]},
    ]
    result = compare(tmp_path, rows, **BOTH)
    [pair] = result["pairs"]
    assert result["a"]["accuracy"] is None and pair["difference"] is None
    assert (pair["agreement"]["tau"], pair["agreement"]["groups"]) == (pytest.approx(5 / 7), 7)
    top = pair["first_favours"][0]
    assert (top["completion"], top["scores"], top["usual"]) == ("2 0", [2, 0], pytest.approx([0.5, 150]))
    assert top["place"].endswith("line 7")
    assert [example["prompt"] for example in pair["second_favours"]] == ["reversed", "flat"]


class FirstWins(Reward):
    scope = "group"

    async def evaluate(self, samples):
        return [1, 0][: len(samples)]


def test_a_reward_that_compares_gets_each_row_alone_and_cannot_tell_the_chosen_by_its_place(tmp_path):
    rows = preferences(*[(f"good {n}", "poor") for n in range(200)], prompt="one prompt", group="one group")
    result = compare(tmp_path, rows, a=FirstWins())
    assert result["a"]["failures"] == 0
    assert 0.4 < result["a"]["accuracy"] < 0.6


def test_a_reward_that_compares_is_not_blamed_for_lone_completions(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": str(n), "correct": n} for n in range(2)]
    assert "a ranks within a group" in compare(tmp_path, rows, a=FirstWins())["stdout"]


def test_a_row_with_no_replies_is_no_tie(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,chosen,rejected\nq,2,1\nr,1,1\nTotal,,\n")
    result = compare(tmp_path, tmp_path / "rows.csv")
    assert (result["a"]["accuracy"], result["notes"]) == (0.5, ["Left out 1 row with no replies."])


def test_huge_scores_overflow_nothing(tmp_path):
    rows = preferences(("1e308 1", "-1e308 2"), ("1e-320 1", "0 0"))
    assert compare(tmp_path, rows, "--html", tmp_path / "page.html", **BOTH)["a"]["accuracy"] == 1
