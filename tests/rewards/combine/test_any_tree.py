"""Random trees of combinations, against a plain model of the rules that scores one sample at a time."""

import logging
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rl_rewards import Cascade, Gate, Log, Normalize, RewardError, Route, Sample, Score, Sum, Tolerate
from tests.support.rewards import Slow

LEAVES = 4
outcomes = st.sampled_from([-2.0, 0.0, 0.5, 1.0, 3.0, "skipped", "masked", "failed"])
rows = st.tuples(st.lists(outcomes, min_size=LEAVES, max_size=LEAVES), st.integers(0, 2))
fallbacks = st.sampled_from([None, -7.0])


def under_sum_tolerate_or_log(inner):
    weighted = st.lists(st.tuples(inner, st.sampled_from([1.0, 0.0, -0.5])), min_size=1, max_size=3)
    return st.one_of(
        st.tuples(st.just("sum"), weighted),
        st.tuples(st.just("tolerate"), inner, fallbacks),
        st.tuples(st.just("log"), inner),
    )


plain_trees = st.recursive(
    st.tuples(st.just("leaf"), st.integers(0, LEAVES - 1)),
    lambda inner: st.one_of(
        under_sum_tolerate_or_log(inner),
        st.tuples(st.just("gate"), inner, inner),
        st.tuples(st.just("cascade"), st.lists(inner, min_size=1, max_size=3)),
        st.tuples(st.just("route"), inner, inner),
    ),
    max_leaves=8,
)
trees = st.recursive(
    plain_trees | st.tuples(st.just("normalize"), plain_trees), under_sum_tolerate_or_log, max_leaves=3
)


def build(tree, log):
    def leaf(sample):
        result = sample.info["leaves"][tree[1]]
        return Score(None, result) if isinstance(result, str) else result

    match tree:
        case "leaf", _:
            return Slow(leaf)
        case "sum", parts:
            return Sum([build(part, log) for part, _ in parts], [weight for _, weight in parts])
        case "gate", condition, reward:
            return Gate(build(condition, log), build(reward, log), otherwise=-5)
        case "cascade", stages:
            return Cascade([build(stage, log) for stage in stages])
        case "route", first, second:
            return Route("task", {0: build(first, log), 1: build(second, log)}, default="skip")
        case "tolerate", inner, fallback:
            return Tolerate(build(inner, log), fallback)
        case "log", inner:
            return Log(build(inner, log), log)
        case "normalize", inner:
            return Normalize(build(inner, log), by="batch", scale=False)


def expect(tree, row, batch):
    """A number, or the name of another outcome."""
    leaves, task = row
    match tree:
        case "leaf", index:
            return leaves[index]
        case "sum", parts:
            results = [(expect(part, row, batch), weight) for part, weight in parts]
            for status in ("failed", "masked"):
                if any(result == status for result, _ in results):
                    return status
            terms = [result * weight for result, weight in results if result != "skipped"]
            return sum(terms) if terms else "skipped"
        case "gate", condition, reward:
            check = expect(condition, row, batch)
            return check if isinstance(check, str) else expect(reward, row, batch) if check > 0.5 else -5.0
        case "cascade", stages:
            last = "skipped"
            for result in (expect(stage, row, batch) for stage in stages):
                if result != "skipped":
                    last = result
                    if isinstance(result, str) or result > 0.5:
                        break
            return last
        case "route", *routes:
            return expect(routes[task], row, batch) if task < 2 else "skipped"
        case "tolerate", inner, fallback:
            result = expect(inner, row, batch)
            return result if result != "failed" else fallback or "masked"
        case "log", inner:
            return expect(inner, row, batch)
        case "normalize", inner:
            result = expect(inner, row, batch)
            numbers = [r for other in batch if not isinstance(r := expect(inner, other, batch), str)]
            return result if isinstance(result, str) else result - sum(numbers) / len(numbers)


@pytest.mark.filterwarnings("ignore:.*masked a sample")
def test_outcomes_pass_through_any_tree(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "rl_rewards")
    met = Counter()

    @settings(
        max_examples=400,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(trees, st.lists(rows, min_size=1, max_size=5))
    def check(tree, batch):
        expected = [expect(tree, row, batch) for row in batch]
        prompts = [f"question {i}" for i in range(len(batch))]
        columns = {"leaves": [leaves for leaves, _ in batch], "task": [task for _, task in batch]}
        samples = [
            Sample(p, "", info={"leaves": r[0], "task": r[1]}) for p, r in zip(prompts, batch, strict=True)
        ]
        with build(tree, tmp_path / "log.jsonl") as reward:
            scores = reward.score(samples)
            assert [s.status if s.value is None else s.value for s in scores] == pytest.approx(expected)
            met.update(score.status for score in scores)
            if "failed" in expected:
                with pytest.raises(RewardError):
                    reward(prompts, prompts, **columns)
            else:
                assert reward(prompts, prompts, **columns) == [score.value for score in scores]

    check()
    assert min(met[status] for status in ("ok", "skipped", "masked", "failed")) > 20
