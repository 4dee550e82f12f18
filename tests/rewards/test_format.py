import pytest

from rl_rewards import Format, RewardError
from tests.support.rewards import samples, values


def turn(content, **fields):
    return {"role": "assistant", "content": content, **fields}


TOOL = {"role": "tool", "content": "<think> from a web page"}


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>a</think>4", 1),
        ("\n<think>\na\n</think>\n\n<answer>4</answer>\n", 1),
        ("a\n</think>\n4", 1),
        ([turn("4", reasoning_content="a")], 1),
        ([turn("<think>a</think>", tool_calls=[{}]), TOOL, turn("4")], 1),
        ("4", 0),
        ("", 0),
        ([], 0),
        ("<think>a", 0),
        ("<think>a</think> ", 0),
        ("4 <think>a</think>4", 0),
        ("<think><think>a</think>4", 0),
        ("<think>a</think>4</think>4", 0),
        ("<think>a</think><answer>4", 0),
        ([turn("", reasoning_content="a")], 0),
        ([turn("4", reasoning_content=None)], 0),
        ([turn("4", reasoning_content="")], 0),
        ([turn("<think>b</think>4", reasoning_content="a")], 0),
        ([turn("<think>a</think>"), TOOL], 0),
    ],
)
def test_thinking_then_an_answer(completion, expected):
    assert values(Format(), samples(completion)) == [expected]


def test_answer_tags_can_be_demanded():
    replies = [
        "<answer>4</answer>",
        "4",
        "<answer> </answer>",
        "</answer>4<answer>",
        "<answer>4</answer> or 5",
    ]
    assert values(Format(think=False, answer=True), samples(*replies)) == [1, 0, 0, 0, 0]
    assert values(Format(answer=True), samples("<think><answer>4</answer></think>4")) == [0]


def test_a_pattern_is_searched_for_across_lines():
    assert values(Format(r"^Plan:.*\\boxed\{\d+\}"), samples("Plan:\n\\boxed{4}.", "\\boxed{4}")) == [1, 0]
    with pytest.raises(RewardError, match="not a regular expression"):
        Format("(")


@pytest.mark.parametrize(
    ("pattern", "reply"),
    [
        (r"^(a|aa)+$", "a" * 200 + "b"),
        ("<think>.*?</think>.*?<answer>.*?</answer>", "<think></think><answer>" * 5000),
        (r"<think>.*?</think>.*?\b(\w+)(?!x).*?</answer>\1", "<think></think><answer>é" * 5000),
    ],
    ids=["nested", "looping tags", "beyond RE2"],
)
def test_a_reply_that_would_make_a_pattern_backtrack_gets_its_true_verdict(pattern, reply):
    (score,) = Format(pattern).score(samples(reply))
    assert (score.value, score.reason) == (0, "the pattern does not match")


def test_a_match_is_found_behind_a_stretch_that_would_backtrack():
    assert values(Format(r"(a|aa)+$"), samples("a" * 30_000 + "ba")) == [1]


def test_a_search_that_has_to_backtrack_and_never_ends_scores_zero():
    (score,) = Format(r"^(a|aa)+(?!.)").score(samples("a" * 200 + "b"))
    assert (score.value, score.reason) == (0, "the pattern did not match within 1 s")


def test_a_pattern_may_count_on_the_prefill_or_not():
    for pattern in (r"^<think>\n\w</think>\d$", r"^\w</think>\d$"):
        assert values(Format(pattern), samples("a</think>4", "a", prefill="<think>\n")) == [1, 0]


def test_a_call_is_a_reply():
    call = {"name": "f", "arguments": {}}
    assert values(Format(), samples([turn("", reasoning_content="a", tool_calls=[call])])) == [1]


def test_other_thinking_hides_nothing():
    assert values(Format(), samples("<think>a</think><answer>4</answer>[THINK]or 5")) == [0]
    assert values(Format(think=False, answer=True), samples("<answer>4</answer>", prefill="<think>")) == [0]
