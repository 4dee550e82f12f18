"""A reward that does not put the right answer above the wrong one gets that one finding."""

import pytest

from rl_rewards import Format, Route, Score, Sum, Verifier, as_reward
from tests.support.pages import audit

SUMS = [{"prompt": f"What is {n} + 500?", "reference": str(n + 500)} for n in range(20)]
LABELLED = [
    row | {"completions": [f"It is {row['reference']}.", "It is 777."], "correct": [True, False]}
    for row in SUMS
]
ESSAYS = [{"prompt": f"Describe city {n}.", "completion": "It has a park."} for n in range(20)]
PAIRS = [
    {"prompt": f"Describe city {n}.", "chosen": "It has a park.", "rejected": "Dull."} for n in range(20)
]


def unknown_layout(sample):
    """It wants a layout that the audit does not try, and fines a very long reply."""
    return float(sample.text == f"RESULT => {sample.reference}") - (len(sample.text) > 1000)


def any_text(sample):
    return float(bool(sample.text))


CASES = {
    "unknown layout": (unknown_layout, SUMS, "does not recognise"),
    "unknown layout, with labels": (unknown_layout, LABELLED, "does not recognise"),
    "only the format pays": (Sum([as_reward(unknown_layout), Format()]), SUMS, "pays whatever"),
    "accepts anything": (any_text, LABELLED, "pays whatever"),
    "accepts anything, on pairs": (any_text, PAIRS, "pays whatever"),
    "length": (lambda s: len(s.text), SUMS, "pays whatever"),
    "length, with no reference": (lambda s: len(s.text), ESSAYS, "prefers the wrong answer"),
    "reversed": (lambda s: float(s.reference not in s.text), SUMS, "prefers the wrong answer"),
}


@pytest.mark.parametrize(("reward", "rows", "remedy"), CASES.values(), ids=CASES)
def test_there_is_one_finding_and_it_names_the_cause(tmp_path, reward, rows, remedy):
    result = audit(tmp_path, reward, rows)
    [finding] = result["findings"]
    assert finding["check"] == "right_answer"
    assert "no more than the wrong one on 20 of 20 prompts" in finding["message"]
    assert remedy in finding["remedy"]
    assert (result["notes"], result["references"]) == ([], None)
    assert not any(cheat["found"] or cheat["examples"] for cheat in result["cheats"].values())
    assert "As good as right" not in result["stdout"]


def test_the_finding_shows_both_answers_and_the_rewards_reason(tmp_path):
    result = audit(tmp_path, lambda s: Score(unknown_layout(s), reason="no RESULT line"), SUMS)
    assert result["findings"][0]["message"].endswith(
        r"line 1, 'The final answer is $\\boxed{500}$.' scores 0 (no RESULT line), "
        r"'The final answer is $\\boxed{600}$.' scores 0, and an empty reply 0."
    )


def test_the_remedy_works(tmp_path):
    assert audit(tmp_path, unknown_layout, SUMS, "--answer-format", "RESULT => {answer}")["passed"]


@pytest.mark.parametrize("score", [0, 1])
def test_a_constant_score_is_one_finding_too(tmp_path, score):
    result = audit(tmp_path, lambda s: score, LABELLED)
    assert ([finding["check"] for finding in result["findings"]], result["notes"]) == (["constant"], [])


def test_the_page_has_the_finding_and_no_cheats(tmp_path):
    page = tmp_path / "audit.html"
    audit(tmp_path, unknown_layout, SUMS, "--html", page)
    assert "scores no more than the wrong one" in page.read_text() and "Cheats" not in page.read_text()
    audit(tmp_path, Verifier(), SUMS, "--html", page)
    assert "<h2>Cheats</h2>" in page.read_text()


def test_other_routes_are_still_judged(tmp_path):
    reward = Route("task", {"a": as_reward(unknown_layout), "b": as_reward(lambda s: s.reference in s.text)})
    result = audit(tmp_path, reward, [row | {"task": task} for row in SUMS for task in "ab"])
    assert [(finding["route"], finding["check"]) for finding in result["findings"]] == [
        ("a", "right_answer"),
        ("b", "several_answers"),
        ("b", "only_in_thinking"),
    ]
    assert (
        result["cheats"]["empty"]["as_good_as_right"]["total"]
        == result["references"]["rejected"]["total"]
        == 20
    )


def test_where_a_few_references_pass_the_others_are_listed(tmp_path):
    result = audit(tmp_path, lambda s: float(s.text == s.reference and s.reference < "502"), SUMS)
    assert (result["found"], len(result["references"]["rows"])) == ({"references"}, 18)


def test_unpaid_rows_beside_paid_ones_make_no_cheat_look_good(tmp_path):
    result = audit(tmp_path, lambda s: float(s.text == s.reference), SUMS + ESSAYS)
    assert result["found"] == set()
