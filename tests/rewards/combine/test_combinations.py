import asyncio

import numpy as np
import pytest

from rl_rewards import (
    Cascade,
    Gate,
    Log,
    Normalize,
    RewardError,
    Route,
    Sample,
    Score,
    Sum,
    Tolerate,
    Verifier,
    as_reward,
    load,
)
from tests.support.rewards import Slow, characters, number, samples, values


def test_a_sum_runs_its_parts_together_and_keeps_them():
    arrived = asyncio.Event()

    async def waits(sample):
        return await arrived.wait()

    async def wakes(sample):
        arrived.set()
        return 2

    (score,) = Sum([as_reward(waits, timeout=30), as_reward(wakes)], weights={"wakes": 0.25}).score(
        samples("a")
    )
    assert (score.value, score.parts) == (1.5, {"waits": Score(1), "wakes": Score(2)})


def test_a_sum_that_overflows_has_failed():
    assert Sum([number, number]).score(samples("1e308"))[0].status == "failed"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Sum({"length": characters}, {"lenght": 2}), "Did you mean 'length'"),
        (lambda: Sum([characters], [1, 2]), "2 weights for 1 parts"),
        (lambda: Sum([characters], [float("nan")]), "finite"),
        (lambda: Sum({}), "at least one part"),
        (lambda: Sum({"a": len}), "as_reward"),
        (lambda: Cascade([]), "at least 1"),
        (lambda: Gate(number, number, otherwise=float("-inf")), "finite"),
        (lambda: Normalize(number, by="prompt"), "'group' or 'batch'"),
    ],
)
def test_bad_settings_are_refused_when_built(build, message):
    with pytest.raises(RewardError, match=message):
        build()


def test_a_gate_has_no_default_for_otherwise():
    with pytest.raises(TypeError, match="otherwise"):
        Gate(number, number)


def test_costly_rewards_see_only_the_samples_left_to_them():
    gated, later = Slow(lambda _: 9), Slow(lambda _: 0.25)
    assert values(Gate(number, gated, otherwise=-1), samples("0.5", "1")) == [-1, 9]
    assert values(Cascade([number, later]), samples("0.5", "1")) == [0.25, 1]
    assert (gated.seen, later.seen) == (samples("1"), samples("0.5"))


def test_routes_match_as_text_and_an_unknown_value_is_skipped_only_on_purpose(tmp_path):
    reward = Route("task", {1: number, "True": characters}, default="skip")
    batch = [Sample("p", "10", info={"task": task}) for task in ("1", " 1", 1.0, True, "chat", "chat")]
    assert values(reward, batch) == [10, 10, 10, 2, None, None]
    with pytest.raises(RewardError, match=r"no route for task = 'chat'.*set default"):
        Sum([Route("task", reward.routes), characters]).score(batch)
    (tmp_path / "reward.yaml").write_text("{type: route, column: task, routes: {a: format}, default: Skip}")
    assert load(tmp_path / "reward.yaml").default == "skip"
    with pytest.raises(RewardError, match="Did you mean 'tasks'"):
        reward.score(samples("1", info={"tasks": 1}))


@pytest.mark.parametrize("reward", [number, Sum([characters, number]), Tolerate(number)])
def test_skipping_part_of_a_group_is_an_error(reward):
    with pytest.raises(RewardError, match="number' skipped only part of the group"):
        reward.score(samples("1", "skip"))
    with pytest.raises(RewardError, match="skipped only part of the group"):
        reward(prompts=["p", "p"], completions=["1", "skip"])


def standardized(numbers):
    return list((np.array(numbers) - np.mean(numbers)) / np.std(numbers, ddof=1))


def test_normalize_by_group_batch_and_size():
    batch = [Sample(p, c) for p, c in zip("abababab", ["1", "0", "2", "5", "4", "5", "9", "6"], strict=True)]
    by_group = values(Normalize(number), batch)
    assert by_group[::2] == pytest.approx(standardized([1, 2, 4, 9]))
    assert by_group[1::2] == pytest.approx(standardized([0, 5, 5, 6]))
    assert values(Normalize(number, by="batch"), batch) == pytest.approx(
        standardized([1, 0, 2, 5, 4, 5, 9, 6])
    )
    assert values(Normalize(number, scale=False, group_size=2), batch) == [
        -0.5,
        -2.5,
        0.5,
        2.5,
        -2.5,
        -0.5,
        2.5,
        0.5,
    ]


@pytest.mark.parametrize("group", [["3"], ["0.1"] * 3, ["0.3", str(0.1 + 0.2)], ["0", "0"]])
def test_flat_and_single_groups_give_zero(group):
    assert values(Normalize(number), samples(*group)) == [0] * len(group)


def test_normalize_counts_only_ok_scores_and_keeps_the_raw_one():
    scores = Normalize(Tolerate(number), scale=False).score(samples("1", "boom", "3"))
    assert [(score.value, score.parts["raw"].value) for score in scores] == [(-1, 1), (None, None), (1, 3)]


@pytest.mark.parametrize(
    "parent",
    [
        lambda inner: Gate(number, inner, 0),
        lambda inner: Gate(inner, number, 0),
        lambda inner: Cascade([inner]),
        lambda inner: Route("task", {"a": inner}),
    ],
)
def test_normalize_is_refused_where_groups_are_not_whole(parent):
    with pytest.raises(RewardError, match="Normalize needs whole groups"):
        parent(Log(Tolerate(Sum([Normalize(number)])), "unused.jsonl"))


def test_tolerate_allows_its_share_of_the_last_thousand_samples(caplog):
    reward = Tolerate(number, fallback=-1)
    assert values(reward, samples(*["boom"] * 50)) == [-1] * 50
    assert "failed on 50 of 50" in caplog.text
    reward.score(samples(*["1"] * 950))
    assert values(reward, samples(*["boom"] * 50)) == [-1] * 50  # as the first fifty leave the window
    with pytest.raises(RewardError, match=r"51 times.*could not convert"):
        Tolerate(reward).score(samples("boom"))
    assert values(reward, samples("1")) == [1]


def test_a_burst_inside_one_large_batch_is_noticed():
    with pytest.raises(RewardError, match="max_rate"):
        Tolerate(number).score(samples(*["boom"] * 51, *["1"] * 2000))


def test_parts_that_cancel_leave_a_flat_group():
    reward = Sum({"a": number, "b": number, "c": number}, weights=[0.1, 0.2, -0.3])
    assert values(Normalize(reward), samples("1", "0")) == [0, 0]
    tiny = samples("1e-30", "2e-30", "3e-30")
    assert values(Normalize(Sum([number]), min_std=0), tiny) == pytest.approx([-1, 0, 1])


def test_normalize_does_not_scale_noise_up_to_the_size_of_a_verdict():
    noise = dict(zip(["4", "4.0", "5", "5.0"], [0.999990, 0.999990, 0.999991, 0.999992], strict=True))
    judge = as_reward(lambda sample: noise[sample.completion])
    batch = samples(*noise, reference="4")
    assert values(Normalize(judge), batch) == pytest.approx([-0.0075, -0.0075, 0.0025, 0.0125])
    scores = values(Sum([Normalize(Verifier()), Normalize(judge)]), batch)
    assert min(scores[:2]) > max(scores[2:])


def test_normalize_may_hold_normalized_parts():
    def standardized(numbers):
        return (numbers - numbers.mean(-1, keepdims=True)) / numbers.std(-1, ddof=1, keepdims=True)

    numbers, lengths = np.array([[1, 20, 4], [300, 5, 60]]), np.array([[1, 2, 1], [3, 1, 2]])
    batch = [Sample(f"prompt {row}", str(value)) for row in (0, 1) for value in numbers[row]]
    scores = Normalize(Sum([Normalize(number), Normalize(characters)]), by="batch").score(batch)
    expected = standardized((standardized(numbers) + standardized(lengths)).flatten())
    assert [score.value for score in scores] == pytest.approx(list(expected))
    assert [score.raw_value for score in scores] == list((numbers + lengths).flatten())


def test_one_prompt_with_different_pictures_is_two_groups():
    from PIL import Image

    pictures = [Image.new("RGB", (4, 4), colour) for colour in ("red", "red", "blue", "blue")]
    normalized = Normalize(number, scale=False)
    values = normalized(prompts=["How many?"] * 4, completions=["0", "1", "10", "11"], image=pictures)
    assert values == [-0.5, 0.5, -0.5, 0.5]
