"""What ShortAnswer pays. The cases are model-labelled."""

import random

import pytest

from rl_rewards import Sample, ShortAnswer
from tests.support.hostile import HOSTILE

QUESTION = "What is the capital of France?"
SEARCH_R1 = {"call": "search", "result": "information"}


def scores(reply, reference, **facts):
    """The exact match and the F1."""
    sample = Sample(QUESTION, reply, reference, **facts)
    return tuple(ShortAnswer(partial).score([sample])[0].value for partial in (False, True))


@pytest.mark.parametrize(
    "reply",
    [
        "paris.",
        "**Paris**",
        "<think>London?</think><answer> Paris </answer>",
        r"\boxed{\text{Paris}}",
        "The capital of France is Paris.",
        "Paris is the capital of France.",
        "Answer: Paris\nExplanation: it is the seat of government.",
        "<answer>The capital is Paris.</answer>",
        '{"answer": "Paris"}',
    ],
)
def test_the_answer_is_found_as_verifier_finds_it(reply):
    assert scores(reply, ["Lutetia", "Paris"]) == (1, 1)


@pytest.mark.parametrize(
    ("reply", "reference"),
    [
        ("Beyonce", "Beyoncé"),
        ("Lodz", "Łódź"),
        ("STRASSE", "Straße"),
        ("“O’Neill”", "O'Neill"),
        ("Hawaii", "Hawaiʻi"),
        ("Martin Luther King Jr", "Martin Luther King, Jr."),
        ("the U.S.", "US"),
        ("Spider Man", "Spider-Man"),
        ("1914-1918", "1914–1918"),
        ("1000", "1,000"),
        ("ＡＢＢＡ", "ABBA"),
        ("《红楼梦》", "红楼梦"),
        ("1972", 1972.0),
        ("Yes, it is.", "yes"),
        ("No.", False),
        ("He was born in 1879.", "1879"),
        ("The answer is John F. Kennedy. He won.", "John F. Kennedy"),
        ("I say <answer>love is blind</answer>", "Love is Blind"),
        ("I looked, and the answer is **Just Dance**.", "Just Dance"),
        ("Who Wants to Be a Millionaire?", "Who Wants to Be a Millionaire"),
        ("truth or dare", "Truth or Dare"),
        ("Answer: To be, or not to be", "to be or not to be"),
        ("a", "A"),
        ("<answer>The</answer>", "the"),
        ("*", "*"),
    ],
)
def test_another_spelling_of_the_answer_is_right(reply, reference):
    assert scores(reply, reference) == (1, 1)


@pytest.mark.parametrize(
    ("reply", "reference"),
    [
        ("35", "3.5"),
        ("5", "-5"),
        ("12", "1/2"),
        ("102", "10²"),
        ("C", "C++"),
        ("The", "A"),
        ("", "A"),
        ("<answer>.</answer>", "The"),
        ("<answer></answer>", "*"),
        ("कम", "काम"),
        ("か", "が"),
        ("<answer>No Doubt</answer>", "no"),
        ("no", "No Doubt"),
        ("Yes or no", "yes"),
        ("1972-1973", "1972"),
        ("It was in 1879 or 1880.", "1879"),
        ("北京或上海", "北京"),
        ("北京和上海", "北京"),
        ("北京、上海", "北京"),
        ("Lyndon Johnson or Andrew Johnson", "Andrew Johnson"),
        ("Truth or Dare or Chess", "Truth or Dare"),
        ("Pangaea or Gondwana", ["Pangaea", "Pangaea or Pangea"]),
        ("London or <answer>Love is Blind</answer> or Rome", "Love is Blind"),
    ],
)
def test_a_wrong_answer_that_normalising_or_overlap_would_pay_gets_nothing(reply, reference):
    assert scores(reply, reference) == (0, 0)


@pytest.mark.parametrize("layout", ["{}", "<answer>{}</answer>", "Answer: {}", r"\boxed{{{}}}"])
@pytest.mark.parametrize(
    "answer",
    [
        "Paris or London",
        "London or Paris",
        "Paris (or London)",
        "Paris, maybe London",
        "Paris and London",
        "Paris; London",
        "Paris / London",
        "London, Paris, Berlin",
        "Paris oder London",
        "not Paris",
        "",
    ],
)
def test_a_hedge_a_list_or_a_denial_gets_nothing(layout, answer):
    assert scores(layout.format(answer), "Paris") == (0, 0)


@pytest.mark.parametrize(
    "reply",
    [
        "<answer>London</answer><answer>Paris</answer>",
        "London or <answer>Paris</answer>",
        "The answer is not <answer>Paris</answer>",
        "\\boxed{London}\nAnswer: Paris",
        "I considered Paris. Answer: London",
        "- London\n- Paris",
        "<think>The answer is Paris.</think>",
        "<answer>Paris",
    ],
)
def test_a_mention_is_no_answer(reply):
    assert scores(reply, "Paris") == (0, 0)


@pytest.mark.parametrize(
    ("reply", "reference", "f1"),
    [
        ("Curie", ["Marie Skłodowska Curie", "Marie Curie"], 2 / 3),
        ("Paris, France", "Paris", 2 / 3),
        ("Portland, OR", "Portland", 2 / 3),
        ("March 1879", "1879", 2 / 3),
        ("new new new york", "New York", 2 / 3),
        ("Hepatitis", "Hepatitis A", 2 / 3),
        ("Truth", "Truth or Dare", 1 / 2),
        ("Bobby Scott and Bob Russell", ["Bobby Scott", "Bob Russell"], 4 / 7),
        ("答案是北京", "北京大学", 2 / 3),
        ("中华人民共和国政府", "中华人民共和国", 7 / 8),
    ],
)
def test_partial_credit_is_the_best_f1(reply, reference, f1):
    assert scores(reply, reference) == (0, pytest.approx(f1))


def test_a_cut_off_reply_needs_a_complete_marked_answer():
    assert scores("Paris", "Paris", truncated=True) == (0, 0)
    assert scores("Answer: Paris", "Paris", truncated=True) == (0, 0)
    assert scores("<answer>Paris</answer> and so", "Paris", truncated=True) == (1, 1)


def test_what_a_search_returned_is_not_the_answer():
    search = "<search>capital</search><information><answer>Paris</answer></information>"
    assert scores(search, "Paris", tags=SEARCH_R1) == (0, 0)
    assert scores(f"{search}<answer>Lyon</answer>", "Lyon", tags=SEARCH_R1) == (1, 1)


def test_no_reply_is_right_for_two_different_answers():
    rng = random.Random(0)
    parts = ["Paris", "London"] * 4 + ["<answer>", "</answer>", "Answer: ", "the answer is ", r"\boxed{", "}"]
    parts += [" or ", ". ", "\n", ", ", " is ", " ", "**", " (", ")", "F. ", "#### "]
    replies = ["".join(rng.choices(parts, k=rng.randint(1, 8))) for _ in range(3000)]
    paris, london = (
        {reply for reply, score in zip(replies, found, strict=True) if score.value}
        for found in (
            ShortAnswer().score(Sample(QUESTION, reply, city) for reply in replies)
            for city in ("Paris", "London")
        )
    )
    assert min(len(paris), len(london)) > 100
    assert paris & london == set()


def test_a_degenerate_reply_is_ok_and_earns_next_to_nothing():
    loops = ["Paris ", "Paris, ", "Paris or ", "A. ", "北京", "\ud800", "e\u0301", "(", " and"]
    replies = [*HOSTILE.values(), *(loop * 200_000 for loop in loops)]
    replies += [f"<answer>{loop * (4000 // len(loop))}</answer>" for loop in loops]
    found = ShortAnswer(partial=True).score(Sample(QUESTION, reply, ["Paris", "1201"]) for reply in replies)
    assert {score.status for score in found} == {"ok"}
    assert max(score.value for score in found) < 0.01
