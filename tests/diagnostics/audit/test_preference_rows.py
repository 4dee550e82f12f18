import random
import re

import pytest

from rl_rewards import Route, Score, as_reward
from tests.support.pages import audit

LAYOUTS = {
    "pairs": lambda asked, good, bad: {"prompt": asked, "chosen": good, "rejected": bad},
    "lists": lambda asked, good, bad: {"prompt": asked, "chosen": [good], "rejected": [bad, bad + "!", "No"]},
    "transcripts": lambda asked, good, bad: {
        "chosen": f"\n\nHuman: {asked}\n\nAssistant: {good}",
        "rejected": f"\n\nHuman: {asked}\n\nAssistant: {bad}",
    },
}


def rows(count, layout="pairs"):
    return [LAYOUTS[layout](f"Task {n}?", f"A sound plan {n}", f"A hasty plan {n}") for n in range(count)]


def noise(sample):
    return random.Random(sample.question + sample.text).random()


def good(sample):
    return 2 * ("sound" in sample.final_text) + ("plan" in sample.final_text) + 1.5 * noise(sample)


@pytest.mark.parametrize(("layout", "chance"), [("pairs", 0.5), ("lists", 0.25), ("transcripts", 0.5)])
def test_a_good_scorer_passes_and_a_random_one_does_not(tmp_path, layout, chance):
    passed = audit(tmp_path, good, rows(60, layout))
    assert passed["findings"] == [] and "Chosen wins    60 of 60" in passed["stdout"]
    assert passed["preferences"]["chance"] == chance and passed["labels"] is None
    assert "preferences" in audit(tmp_path, noise, rows(60, layout))["found"]


def test_the_figures_count_rows_and_a_tie_or_a_failure_is_no_win(tmp_path):
    def planned(sample):
        if sample.text == "=fail":
            return Score(None, "failed", "down")
        return float(sample.text[1:]) if sample.text.startswith("=") else 0.0

    sides = [(["=5", "=3"], ["=2"]), (["=5", "=1"], ["=2"]), ("=2", "=2"), ("=1", "=9"), ("=1", "=fail")]
    shared_prompt = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    result = audit(tmp_path, planned, shared_prompt)
    fit = result["preferences"]
    assert (fit["accuracy_where_scored"]["count"], fit["accuracy_where_scored"]["total"]) == (1, 4)
    assert re.search(r"1 of 4, 25% .* where every reply has a score", result["stdout"])
    assert (fit["accuracy"]["count"], fit["accuracy"]["total"], fit["ties"]) == (1, 5, 1)
    assert fit["chance"] == pytest.approx((1 / 3 + 1 / 3 + 1 / 2 + 1 / 2 + 1 / 2) / 5)
    assert [
        (row["place"][-6:], row["chosen"]["score"], row["rejected"]["score"]) for row in fit["worst"]
    ] == [
        ("line 4", 1, 9),
        ("line 2", 1, 2),
    ]


@pytest.mark.parametrize(
    ("count", "wins", "found"), [(100, 70, False), (300, 174, True), (10, 7, True), (3, 3, False)]
)
def test_the_lead_over_chance_must_be_both_sure_and_of_some_size(tmp_path, count, wins, found):
    def reward(sample):
        if "plan" not in sample.text:
            return 0.0
        return 2.0 + (("sound" in sample.text) == (int(sample.text.split()[-1]) < wins))

    assert audit(tmp_path, reward, rows(count))["found"] == ({"preferences"} if found else set())


def test_a_bad_route_does_not_hide_behind_a_good_one(tmp_path):
    reward = Route("subset", {"a": as_reward(good), "b": as_reward(noise)})
    routed = [row | {"subset": "b" if n < 30 else "a"} for n, row in enumerate(rows(150))]
    findings = audit(tmp_path, reward, routed)["findings"]
    assert [finding["route"] for finding in findings if finding["check"] == "preferences"] == ["b"]


def test_rows_that_the_reward_skips_are_lost_but_are_no_finding(tmp_path):
    result = audit(tmp_path, lambda s: good(s) if int(s.prompt[5:-1]) < 30 else None, rows(90))
    assert (result["preferences"]["accuracy"]["rate"], result["found"]) == (pytest.approx(1 / 3), set())
