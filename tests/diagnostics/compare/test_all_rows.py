"""The figure over all labelled rows, which counts the groups whose completions all have one label."""

import random
import sqlite3
from contextlib import closing
from statistics import fmean

import pytest

from rl_rewards import Reward, Verifier
from rl_rewards.diagnostics.compare.accuracy import measure_accuracy
from rl_rewards.diagnostics.compare.store import SampleStore
from rl_rewards.diagnostics.stats import wilson_interval
from tests.support.comparisons import compare, field, preferences


def mostly_unmixed_rows():
    """400 rows in 50 groups, of which 8 are mixed. Only in the all-wrong groups does a substring mislead."""
    rows = []
    for n in range(50):
        answer = str(100 + n)
        labels = [True, False] * 4 if n < 8 else [n % 2 == 0] * 8
        wrong = rf"\boxed{{{answer}0}}" if n >= 8 else r"\boxed{7}"
        for label in labels:
            completion = rf"\boxed{{{answer}}}" if label else wrong
            rows.append({"prompt": f"q{n}", "reference": answer, "completion": completion, "correct": label})
    return rows


def test_it_tells_a_verifier_from_a_substring_match_where_the_mixed_groups_cannot(tmp_path):
    page = tmp_path / "page.html"
    rewards = {"verifier": Verifier(), "contains": lambda sample: sample.reference in sample.text}
    result = compare(tmp_path, mostly_unmixed_rows(), "--html", page, **rewards)
    assert (result["basis"], result["count"]) == ("groups", 8)
    assert result["all_rows"] == {"count": 400, "in_mixed_groups": 64}
    assert [reward["accuracy"] for reward in result["rewards"]] == [1, 1]
    assert [reward["all_rows"]["accuracy"] for reward in result["rewards"]] == pytest.approx([1, 32 / 200])
    [pair] = result["pairs"]
    assert (pair["difference"], pair["all_rows"]["difference"]) == (0, pytest.approx(0.84))
    # The evidence is the 29 prompts that have each label, and not their 200 completions.
    prompts = 200**2 / (21 * 8**2 + 8 * 4**2)
    assert result["verifier"]["all_rows"]["interval"] == pytest.approx(wilson_interval(1, prompts / 2))
    for shown in (result["stdout"], page.read_text()):
        assert "Within the 8 mixed groups, verifier is the most accurate, but this input cannot" in shown
        assert "Over all labelled rows, verifier is the most accurate, by more than chance" in shown
        assert "16.0%" in shown and "+84.0" in shown


def test_it_is_the_share_of_all_pairs_in_the_file_and_in_each_subset(tmp_path):
    rng = random.Random(0)
    texts = ["fail", "0", "0.3", str(0.1 + 0.2), "1", "2"]
    rows = [
        {
            "prompt": f"q{n // 3}",
            "completion": rng.choice(texts),
            "correct": rng.random() < 0.6,
            "set": n // 45,
        }
        for n in range(90)
    ]

    def expected(rows):
        right, wrong = (
            [row["completion"] for row in rows if row["correct"] is label] for label in (True, False)
        )
        return fmean("fail" not in (r, w) and float(r) > float(w) + 1e-9 for r in right for w in wrong)

    # Preference rows have no place in the figure, because a rejected reply may be correct.
    others = preferences(("9", "8"), prompt="other", set=0)
    result = compare(tmp_path, rows + others, "--by", "set")
    assert result["a"]["all_rows"]["accuracy"] == pytest.approx(expected(rows))
    for name, subset in (("0", rows[:45]), ("1", rows[45:])):
        assert result["a"]["subsets"][name]["all_rows"]["accuracy"] == pytest.approx(expected(subset))
        assert result["subsets"][name]["all_rows"]["count"] == 45
    assert result["stdout"].count("45 completions") == 2


def test_offsets_between_prompts_get_no_verdict_where_no_row_was_left_out(tmp_path):
    rows = [
        {"prompt": f"q{n}", "completions": [f"{n}1", f"{n}0"], "correct": [True, False]} for n in range(40)
    ]
    result = compare(tmp_path, rows)
    assert (result["a"]["accuracy"], result["a"]["all_rows"]["accuracy"]) == (1, pytest.approx(41 / 80))
    assert "random scores, which" not in result["stdout"]


class Ranks(Reward):
    scope = "group"

    async def evaluate(self, samples):
        return [sum(sample.text > other.text for other in samples) for sample in samples]


def test_a_reward_that_ranks_within_a_group_has_none(tmp_path):
    result = compare(tmp_path, mostly_unmixed_rows(), a=Verifier(), b=Ranks())
    assert result["a"]["all_rows"]["accuracy"] == pytest.approx(1)
    assert (result["b"]["all_rows"], result["pairs"][0]["all_rows"]) == (None, None)


def test_preference_rows_have_none(tmp_path):
    result = compare(tmp_path, preferences(("2", "1"), ("1", "2")), a=field(0))
    assert (result["all_rows"], result["a"]["all_rows"]) == (None, None)
    assert "all labelled rows" not in result["stdout"]


def test_the_interval_of_a_difference_holds_the_truth_on_correlated_groups():
    """The first reward is perfect. The second accepts all the wrong completions of three prompts in ten."""
    rng, held = random.Random(0), []
    for _ in range(150):
        with closing(sqlite3.connect(":memory:")) as database:
            store = SampleStore(database, config_count=2)
            for prompt in range(30):
                ease, is_fooled = rng.betavariate(0.6, 0.6), rng.random() < 0.3
                for _ in range(8):
                    label = rng.random() < ease
                    store.query(
                        "INSERT INTO samples "
                        "(prompt_key, group_number, is_preference, label, value0, value1) "
                        "VALUES (?1, ?1, 0, ?2, ?2, ?3)",
                        *(prompt, label, label or is_fooled),
                    )
            low, high = measure_accuracy(store, [False, False]).differences[0, 1].all_rows.interval
        held.append(low <= 0.3 <= high)
    assert 0.92 <= fmean(held) < 1
