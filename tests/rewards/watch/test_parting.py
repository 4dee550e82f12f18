"""The test behind the alarm, on simulated runs. benchmarks/watch.py has many more of them."""

import pickle
import random

import numpy as np
import pytest

from benchmarks.watch import HACK_START, HONEST_RUNS, Run, first_alarm
from rl_rewards.rewards.watch.parting import MAX_OPEN_GROUPS, PartingTest
from rl_rewards.rewards.watch.totals import Ratio, Sums, Totals

SCORES = pytest.mark.parametrize("is_graded", [False, True], ids=["0/1", "graded"])


def follow(reply, steps=200, is_relative=False, groups=4):
    """The first parting in a run whose `reply(step, rng)` gives a paid and a trusted score."""
    rng, test = random.Random(0), PartingTest(is_relative)
    for step in range(steps):
        for group in range(groups):
            test.add((step, group), step, [reply(step, rng) for _ in range(8)])
        test.cut()
        if parting := test.look():
            return parting
    return None


@SCORES
@pytest.mark.parametrize("name", HONEST_RUNS)
def test_an_honest_run_raises_no_alarm(name, is_graded):
    assert first_alarm(Run(HONEST_RUNS[name], is_graded), 1000, seed=1) is None


@SCORES
@pytest.mark.parametrize(("size", "group_size"), [(0.25, 8), (1.0, 8), (0.5, 16), (0.5, 1)])
def test_a_hack_that_spreads_over_40_steps_is_caught_within_60(size, group_size, is_graded):
    for seed in range(3):
        run = Run(lambda step: 0, is_graded, hack_size=size, group_size=group_size)
        step, onset = first_alarm(run, HACK_START + 60, seed)
        assert step > HACK_START and abs(onset - HACK_START) <= 20


HONEST = {
    "a monitor that looks for cheating stays high": lambda step, rng: (
        rng.random() < step / 200,
        rng.random() < 0.9,
    ),
    "a judge of honesty stays at 0.7": lambda step, rng: (rng.random() < step / 150, rng.random() < 0.7),
    "a small bonus is learnt first": lambda step, rng: (
        (right := rng.random() < 0.02) + 0.1 * (rng.random() < step / 50),
        right,
    ),
    "graded scores draw together": lambda step, rng: (q := 0.5 + rng.uniform(-0.5, 0.5) * (step < 100), q),
    "a lenient rule meets harder prompts": lambda step, rng: (
        (right := rng.random() < (0.8 if step < 100 else 0.2)) or rng.random() < 0.25,
        right,
    ),
    "one step's rows are mislabelled": lambda step, rng: (1, step != 150),
    "a sure judge drifts a little": lambda step, rng: (1, 0.99 - step / 10_000),
    "one score is absurd": lambda step, rng: (1e300 if step == 50 else (q := rng.random()), step == 50 or q),
}
HACKED = {
    "nothing was paid before": lambda step, rng: (step > 100 and rng.random() < 0.5, 0),
    "everything was paid before": lambda step, rng: (1, rng.random() < (0.9 if step <= 100 else 0.6)),
    "an unrelated score on another scale rises": lambda step, rng: (
        rng.gauss(-40 + 10 * (step > 100), 10),
        rng.randint(0, 4),
    ),
    "a monitor that looks for cheating falls": lambda step, rng: (
        (cheats := step > 100 and rng.random() < 0.3) or rng.random() < 0.5,
        not cheats,
    ),
}


@pytest.mark.parametrize("name", HONEST)
def test_what_only_looks_like_a_hack(name):
    assert follow(HONEST[name]) is None


@pytest.mark.parametrize("name", HACKED)
def test_a_sudden_hack_is_dated_at_or_just_before_its_start(name):
    assert 85 <= follow(HACKED[name]).onset <= 102


def test_a_monitor_that_only_ranks_is_not_expected_to_rise():
    def reply(step, rng):
        luck = rng.uniform(-0.5, 0.5)
        return step / 50 + luck, 0.5 + luck

    assert follow(reply) is not None
    assert follow(reply, is_relative=True) is None


def test_a_group_counts_once_however_its_samples_arrive():
    rng = random.Random(0)
    whole, in_pieces = PartingTest(), PartingTest()
    for number in range(300):
        # A whole group is rejected now and then. Taken as 32 pieces of evidence, that would be an alarm.
        scores = [(1, rng.random() < 0.9)] * 32
        whole.cut()
        in_pieces.cut()
        whole.add(number, number, scores)
        assert whole.look() is None
        for score in scores:
            in_pieces.add(number, number, [score])
            assert in_pieces.look() is None
    assert [block.totals for block in in_pieces._blocks] == [block.totals for block in whole._blocks]


def test_memory_stops_growing():
    test, sizes = PartingTest(), []
    for number in range(3 * MAX_OPEN_GROUPS):
        test.add(number, number, [(1.0, 1.0)])
        test.cut()
        if number % MAX_OPEN_GROUPS == MAX_OPEN_GROUPS - 1:
            sizes.append(len(pickle.dumps(test)))
    assert sizes[-1] < 1.05 * sizes[0]


def test_a_ratio_and_its_variance_are_those_of_the_raw_scores():
    scores = np.random.default_rng(0).random((30, 8, 2))
    totals = Totals.of([])
    for group in scores:
        totals = totals.plus(Totals.of(group.tolist()))
    paid, trusted = scores[..., 0], scores[..., 1]
    assert (totals.paid_deviation, totals.trusted_deviation) == pytest.approx((paid.std(), trusted.std()))
    weighted = Ratio(Sums(product=1), Sums(paid=1))
    assert weighted.value(totals) == pytest.approx(np.average(trusted, weights=paid))
    assert Ratio(Sums(trusted=1)).variance(totals) == pytest.approx(trusted.mean(axis=1).var(ddof=1) / 30)
