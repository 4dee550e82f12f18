"""What each rule gives a reply that was cut off."""

import pytest

from rl_rewards import Code, Finished, Format, Gate, Instructions, RewardError, Sample, ToolCalls, Verifier
from tests.support.rewards import values

CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
NO_COMMA = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}


def whole_and_cut(completion, reference=None):
    return [Sample("q", completion, reference, truncated=truncated) for truncated in (False, True)]


@pytest.mark.parametrize(
    ("completion", "cut_off_score"),
    [
        ("He starts with 12, so he has 18", 0),
        ("So he has 18. Then he", 0),
        ("18", 0),
        ("The answer is 18", 0),
        ("The answer is 18.", 0),
        ("#### 18", 0),
        ("So he has **18** and", 0),
        ("\\boxed 18", 0),
        ("So \\boxed{18}", 1),
        ("So \\boxed{18}. To check, we", 1),
        ("<answer>18</answer>", 1),
        ("The answer is 18. To check, we", 1),
        ("#### 18\nTo check, we", 1),
    ],
)
def test_the_verifier_counts_only_a_marked_and_complete_answer(completion, cut_off_score):
    assert values(Verifier(), whole_and_cut(completion, "18")) == [1, cut_off_score]


@pytest.mark.parametrize(
    ("reward", "completion", "reference", "cut_off_score"),
    [
        (Format(), "<think>Hm</think>It is", None, 0),
        (Format("It is"), "It is", None, 0),
        (Instructions(partial=True), "Rain falls and", NO_COMMA, 0),
        (ToolCalls(), "Let me", [], 0),
        (ToolCalls(), f"{CALL} And", [{"name": "f", "arguments": {}}], 1),
        (Finished(), "Hi", None, 0),
        (Gate(Finished(), Verifier(), otherwise=0), "\\boxed{18}", "18", 0),
    ],
)
def test_the_other_rules(reward, completion, reference, cut_off_score):
    scores = reward.score(whole_and_cut(completion, reference))
    assert [(score.value, score.status) for score in scores] == [(1, "ok"), (cut_off_score, "ok")]


def test_code_lets_the_tests_decide():
    replies = ["```python\ndef f():\n    return 1\n```\nThis", "```python\ndef f():\n    retu"]
    with Code(workers=1) as code:
        assert values(code, [Sample("q", text, ["assert f() == 1"], truncated=True) for text in replies]) == [
            1,
            0,
        ]


def test_finished_refuses_a_sample_that_does_not_say():
    with pytest.raises(RewardError, match=r"cannot tell.*`truncated` or `finish_reason`"):
        Finished().score([Sample("q", "Hi")])


def test_a_reply_that_ended_by_itself_is_no_draft():
    samples = [Sample("q", "Hm</think>4", 4), Sample("q", "4", 4, truncated=False)]
    assert values(Verifier(), samples) == [1, 1]
