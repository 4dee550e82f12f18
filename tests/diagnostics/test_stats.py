"""The statistics, against SciPy's values, the textbook formulas and simulation."""

import math
import random
from statistics import NormalDist

import pytest

from rl_rewards.diagnostics.compare.agreement import kendall_tau
from rl_rewards.diagnostics.stats import ClusteredMean


def estimate(prompts):
    result = ClusteredMean()
    for prompt, values in enumerate(prompts):
        for value in values:
            result.add(prompt, value)
    return result


# scipy.stats.binomtest(wins, rows).proportion_ci(method="wilson")
@pytest.mark.parametrize(
    ("wins", "rows", "expected"),
    [
        (0, 7, (0, 0.3543304)),
        (7, 7, (0.6456696, 1)),
        (13, 20, (0.4328543, 0.8188082)),
        (1, 3, (0.0614919, 0.7923404)),
    ],
)
@pytest.mark.parametrize("copies", [1, 50])
def test_the_interval_is_wilsons_and_copies_of_a_prompt_add_nothing(wins, rows, expected, copies):
    found = estimate([row < wins] * copies for row in range(rows)).interval()
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("wins", "losses", "rows"), [(12, 4, 50), (0, 0, 20), (3, 9, 15)])
def test_the_paired_interval_is_bonett_and_prices(wins, losses, rows):
    first, second = (wins + 1) / (rows + 2), (losses + 1) / (rows + 2)
    reach = NormalDist().inv_cdf(0.975) * math.sqrt((first + second - (first - second) ** 2) / (rows + 2))
    found = estimate([[1]] * wins + [[-1]] * losses + [[0]] * (rows - wins - losses)).difference_interval()
    assert found == pytest.approx((first - second - reach, first - second + reach), abs=1e-6)


def test_intervals_hold_the_truth_19_times_in_20_when_prompts_differ_in_difficulty():
    rng, held = random.Random(0), 0
    for _ in range(400):
        ease = [rng.betavariate(0.7, 0.3) for _ in range(40)]  # whose mean is 0.7
        low, high = estimate([rng.random() < p for _ in range(rng.randint(1, 9))] for p in ease).interval()
        held += low <= 0.7 <= high
    assert 0.92 <= held / 400 <= 0.98


def test_a_few_prompts_that_agree_prove_little():
    low, high = estimate([[0.6], [0.6]]).interval()
    assert low < 0.3 and high > 0.8


def test_tau_allows_for_ties():
    # scipy.stats.kendalltau
    assert kendall_tau(zip([1, 2, 2, 3, 5, 5], [2, 1, 4, 4, 9, 3], strict=True)) == pytest.approx(
        0.4447495899966
    )
    assert kendall_tau([(1, 2), (1, 3)]) is None
