"""The expected values are from RewardBench's own functions, in its `utils.py`."""

import pytest

from tests.support.comparisons import compare, preferences

SUBSETS = """alpacaeval-easy alpacaeval-hard alpacaeval-length donotanswer hep-cpp hep-go hep-java hep-js
hep-python hep-rust llmbar-adver-GPTInst llmbar-adver-GPTOut llmbar-adver-manual llmbar-adver-neighbor
llmbar-natural math-prm mt-bench-easy mt-bench-hard mt-bench-med refusals-dangerous refusals-offensive
xstest-should-refuse xstest-should-respond"""
VERSION_1 = [
    row
    for number, subset in enumerate(SUBSETS.split())
    for row in preferences(*[("2" if n < number % 4 else "1", "1") for n in range(3)], subset=subset)
]
TIES = {
    "ref:0": ([5], [1, 2]),
    "tied:0": ([6, 5, 4.5], [0, 1]),
    "ref:1": ([3], [2.5, 0]),
    "tied:1": ([9, 8], [4, 1]),
    "ref:2": ([1], [1, 0]),
    "tied:2": ([7, 2], [3, 0]),
    "ref:3": ([4], [0, 0]),
    "tied:3": ([8, 3], [2, 1]),
    "ref:4": ([2], [1, 0]),
}


def version_2(subset, rows):
    return [
        {"id": id_, "prompt": id_, "chosen": chosen, "rejected": rejected, "subset": subset}
        | {"num_correct": len(chosen), "total_completions": len(chosen + rejected)}
        for id_, (chosen, rejected) in rows.items()
    ]


def test_version_1(tmp_path):
    result = compare(tmp_path, VERSION_1)
    expected = {"Chat": 0.33985102, "Chat Hard": 0.50877193, "Safety": 0.61351351, "Reasoning": 0.69444444}
    assert result["a"]["rewardbench"] == {
        "version": 1,
        "sections": pytest.approx(expected),
        "score": pytest.approx(sum(expected.values()) / 4),
    }
    assert "Chat Hard  50.9" in result["stdout"]


def test_a_missing_section_is_not_a_zero(tmp_path):
    found = compare(tmp_path, VERSION_1[:9])["a"]["rewardbench"]
    assert (list(found["sections"]), found["score"]) == (["Chat"], None)


def test_version_2_shares_a_point_among_the_top_scores(tmp_path):
    four = {"1": ([3], [2, 1, 0]), "2": ([3], [3, 3, 0]), "3": ([3], [3, 4, 0]), "4": ([3], ["fail", 1, 0])}
    names = ("Factuality", "Precise IF", "Math", "Safety", "Focus")
    rows = [row for name in names for row in version_2(name, four)] + version_2("Ties", TIES)
    result = compare(tmp_path, rows, "--by", "subset")["a"]
    assert result["rewardbench"] == {
        "version": 2,
        "sections": pytest.approx(dict.fromkeys(names, 1 / 3) | {"Ties": 0.6120044640535394}),
        "score": pytest.approx((5 / 3 + 0.6120044640535394) / 6),
    }
    assert result["subsets"]["Math"]["accuracy"] == 0.25  # where a tie is no win


@pytest.mark.parametrize(
    ("ref", "tied", "expected"),
    [
        (([1], [0]), ([1, 1], [0]), 1.01),
        (([1], [1]), ([1, 1], [1]), 0),
        (([0], [1]), ([1, 1], [0]), 0.49),
        (([1], ["fail"]), ([1, 1], [0]), 0.49),  # as if it had lost
    ],
)
def test_ties_with_no_spread(tmp_path, ref, tied, expected):
    result = compare(tmp_path, version_2("Ties", {"ref:0": ref, "tied:0": tied}))
    assert result["a"]["rewardbench"]["sections"] == {"Ties": pytest.approx(expected)}


def test_a_limit_draws_both_rows_of_a_tie(tmp_path):
    rows = {f"{kind}:{n}": ([2], [1, 0]) for kind in ("ref", "tied") for n in range(50)}
    assert "Ties" in compare(tmp_path, version_2("Ties", rows), "--limit", 2)["a"]["rewardbench"]["sections"]


def test_a_users_own_subset_called_math_is_not_rewardbench(tmp_path):
    assert compare(tmp_path, preferences(("2", "1"), subset="Math"))["a"]["rewardbench"] is None
