"""ShortAnswer beside verl's Search-R1 reward, and SQuAD's metrics as transformers shipped them."""

import pytest

from rl_rewards import Sample, ShortAnswer
from tests.support.short_answers import questions

CASES = list(questions(500, group_size=4))


def ours(layout, partial=False):
    samples = [Sample("Who?", layout.format(answer), {"target": aliases}) for aliases, answer in CASES]
    return [score.value for score in ShortAnswer(partial).score(samples)]


def test_exact_match_is_verls():
    from verl.utils.reward_score.search_r1_like_qa_em import compute_score

    layout = "<think>I know this.</think>\n<answer> {} </answer>"
    expected = [compute_score(layout.format(answer), {"target": aliases}) for aliases, answer in CASES]
    assert 0.2 < sum(expected) / len(expected) < 0.8
    assert ours(layout) == expected


@pytest.mark.parametrize("layout", ["{}", "<answer>{}</answer>", "Answer: {}"])
def test_exact_match_and_f1_are_squads(layout):
    from transformers.data.metrics.squad_metrics import compute_exact, compute_f1

    for partial, metric in ((False, compute_exact), (True, compute_f1)):
        expected = [max(metric(alias, answer) for alias in aliases) for aliases, answer in CASES]
        assert ours(layout, partial) == pytest.approx(expected)
