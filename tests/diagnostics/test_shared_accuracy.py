"""`audit` and `compare` give the same figures, whose intervals hold on correlated completions."""

import math
import random
from statistics import NormalDist, fmean

import pytest

from rl_rewards.diagnostics.audit.measures import Labelled, pooled_auc
from rl_rewards.diagnostics.stats import rate_by_prompt, rate_of
from tests.support.comparisons import compare
from tests.support.pages import audit

WILSON_13_OF_20 = [0.4328543, 0.8188082]  # These are SciPy's.


def written(sample):
    """A completion such as "=3" is its own score, and "=skip" has none. The audit's replies get 0."""
    if not sample.text.startswith("="):
        return 0.0
    return None if sample.text == "=skip" else float(sample.text.split()[0][1:])


def ends(rate):
    return [rate["low"], rate["high"]]


def test_both_commands_give_one_accuracy_on_preference_rows(tmp_path):
    rng = random.Random(0)
    rows = [
        {
            "prompt": f"q{n}",
            "chosen": f"={rng.randint(1, 3) + n % 3}",
            "rejected": ["=2", f"={rng.randint(1, 3)}"],
        }
        for n in range(30)
        for _ in range(rng.randint(1, 6))
    ]
    rows.append({"prompt": "skipped", "chosen": "=skip", "rejected": "=skip"})
    rows.append({"prompt": "rounding error", "chosen": f"={0.1 + 0.2}", "rejected": "=0.3"})
    audited, compared = audit(tmp_path, written, rows)["preferences"], compare(tmp_path, rows, a=written)
    wins = sum(row["chosen"] > max(row["rejected"]) for row in rows[:-2])
    assert audited["accuracy"]["rate"] == compared["a"]["accuracy"] == wins / len(rows)
    assert ends(audited["accuracy"]) == pytest.approx(compared["a"]["interval"])
    assert audited["accuracy_where_scored"]["rate"] == pytest.approx(compared["a"]["accuracy_where_scored"])
    assert audited["ties"] / len(rows) == compared["a"]["ties"]
    assert audited["chance"] == pytest.approx(compared["chance"])


def test_without_ties_the_auc_is_the_accuracy_over_all_rows(tmp_path):
    rows = [
        {"prompt": f"q{n}", "completion": f"={9 + value}", "correct": label}
        for n, group in enumerate(correlated_groups(random.Random(0), 30))
        for label, value in group
    ]
    labels, compared = audit(tmp_path, written, rows)["labels"], compare(tmp_path, rows, a=written)["a"]
    assert labels["auc"] == pytest.approx(compared["all_rows"]["accuracy"])
    assert labels["auc_interval"] == pytest.approx(compared["all_rows"]["interval"])
    assert labels["auc_within_prompts"] == pytest.approx(compared["accuracy"])


def test_copies_of_a_prompts_completions_narrow_none_of_the_audits_intervals(tmp_path):
    rows = [
        {"prompt": f"q{n}", "completions": [f"={int(n >= 13)}", f"={int(n < 13)}"], "correct": [True, False]}
        for n in range(20)
    ]
    once, repeated = (audit(tmp_path, written, rows * copies)["labels"] for copies in (1, 10))
    assert repeated["auc_interval"] == pytest.approx(once["auc_interval"])
    for errors in (repeated["false_accepts"], repeated["false_rejects"]):
        assert (errors["count"], errors["total"], ends(errors)) == (130, 200, pytest.approx(WILSON_13_OF_20))

    pairs = [{"prompt": f"q{n}", "chosen": "=2" if n < 13 else "=0.5", "rejected": "=1"} for n in range(20)]
    assert ends(audit(tmp_path, written, pairs * 10)["preferences"]["accuracy"]) == pytest.approx(
        WILSON_13_OF_20
    )

    groups = [
        {"prompt": f"q{n}", "completions": ["=1", "=1" if n < 13 else "=2"], "group": f"{n} {copy}"}
        for copy in range(10)
        for n in range(20)
    ]
    flat = audit(tmp_path, written, groups)["groups"]["flat"]
    assert (flat["total"], ends(flat)) == (200, pytest.approx(WILSON_13_OF_20))


def test_one_prompt_with_many_false_accepts_is_no_finding(tmp_path):
    rows = [{"prompt": f"q{n}", "completions": ["=1", "=0"], "correct": [True, False]} for n in range(30)]
    rows += [{"prompt": "q0", "completion": "=1", "correct": False}] * 15
    result = audit(tmp_path, written, rows)
    assert result["labels"]["false_accepts"]["rate"] == pytest.approx(1 / 3)
    assert "false_accepts" not in result["found"]


# Coverage. A prompt's completions share its difficulty, and each label's scores share an offset.

LEAD, OFFSET, NOISE = 1.5, 1.0, 0.4
TRUE_AUC = NormalDist().cdf(LEAD / math.sqrt(2 * (OFFSET**2 + NOISE**2)))


def correlated_groups(rng, prompts):
    """Each prompt's labels and scores. Many prompts have only right completions, or only wrong ones."""
    groups = []
    for _ in range(prompts):
        ease, means = rng.betavariate(0.6, 0.6), {True: rng.gauss(LEAD, OFFSET), False: rng.gauss(0, OFFSET)}
        labels = [rng.random() < ease for _ in range(rng.randint(4, 12))]
        groups.append([(label, rng.gauss(means[label], NOISE)) for label in labels])
    return groups


def auc_interval(groups):
    completions = [Labelled(n, *pair, None, None) for n, group in enumerate(groups) for pair in group]
    return pooled_auc(completions).interval()


@pytest.mark.parametrize("prompts", [15, 50])
def test_the_intervals_hold_the_truth_where_independent_ones_do_not(prompts):
    rng, true_rate = random.Random(0), 1 - NormalDist(0, math.hypot(OFFSET, NOISE)).cdf(0.75)
    held = {"auc": [], "rate": [], "independent auc": [], "independent rate": []}
    for _ in range(1000):
        groups = correlated_groups(rng, prompts)
        for name, units in (("auc", groups), ("independent auc", [[pair] for g in groups for pair in g])):
            low, high = auc_interval(units)
            held[name].append(low <= TRUE_AUC <= high)
        accepts = [[value > 0.75 for label, value in group if not label] for group in groups]
        independent = rate_of(accept for of_prompt in accepts for accept in of_prompt)
        for name, rate in (("rate", rate_by_prompt(accepts)), ("independent rate", independent)):
            held[name].append(rate.low <= true_rate <= rate.high)
    coverage = {name: fmean(outcomes) for name, outcomes in held.items()}
    print(coverage)
    assert 0.93 <= coverage["auc"] <= 0.99 and 0.93 <= coverage["rate"] <= 0.97
    assert coverage["independent auc"] < 0.8 and coverage["independent rate"] < 0.8


def test_a_perfect_auc_on_a_few_prompts_proves_little():
    # These are Wilson's intervals for 5 of 5 and for 50 of 50.
    assert auc_interval([[(True, 1), (False, 0)] * 8] * 10) == pytest.approx((0.5655175, 1))
    assert auc_interval([[(True, 1), (False, 0)]] * 100) == pytest.approx((0.9286524, 1))
