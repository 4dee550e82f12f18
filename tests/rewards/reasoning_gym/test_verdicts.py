"""Where the library's own mark is not the score, and how a reply's answer is found."""

import json

import pytest
import reasoning_gym

from rl_rewards import Sample
from tests.support.puzzles import right_answer, rows_of, values


def made_up(task, answer, **metadata):
    return {"question": "?", "answer": answer, "metadata": {"source_dataset": task, **metadata}}


def library_mark(row, answer):
    return reasoning_gym.get_score_answer_fn(row["metadata"]["source_dataset"])(answer, row)


PUZZLE24 = made_up("puzzle24", "10*(8 - 5) - 6", numbers=[8, 5, 10, 6])
COUNTDOWN = made_up("countdown", "94*4 - 61 - 6", numbers=[6, 61, 94, 4], target=309)
INTEGRAL = made_up("simple_integration", "x**3 + C", integrand="3*x**2", variable="x")
COIN = made_up("coin_flip", "0.3125")
WRONG_WITH_FULL_MARKS = [
    (PUZZLE24, "8*3*1*1"),
    (made_up("puzzle24", "4*6*1*1", numbers=[4, 6, 1, 1]), "4*6*1**1"),
    (made_up("puzzle24", "8*3 + 2 - 2", numbers=[8, 3, 2, 2]), "2*2*3*2"),
    (made_up("puzzle24", "(9 - 1)*(4 - 1)", numbers=[9, 1, 4, 1]), "0x18 # 9 1 4 1"),
    (made_up("puzzle24", "8*3*(2 - 1)", numbers=[8, 3, 2, 1]), "8*3 + 1/2"),
    (COUNTDOWN, "0x135 # 6 61 94 4"),
    (INTEGRAL, "Integral(3*x**2, x)"),
    (INTEGRAL, "integrate(3*x**2, x)"),
    (made_up("polynomial_multiplication", "x**2 - 1"), "expand((x - 1)*(x + 1))"),
    (COIN, "0"),
    (made_up("coin_flip", "3.051757812e-05"), "0"),
    (made_up("complex_arithmetic", "-15.0 + 3.0i", result=[-15, 3]), "nan"),
    (made_up("number_sorting", "['1.0', '1.5']", direction="ascending"), "['1.2', '1.2']"),
    (made_up("number_sorting", "['1.0', '9.0']", direction="ascending"), "[NaN, NaN]"),
    (made_up("number_format", "7.001", solution=7.001), "7.002"),
    (made_up("game_of_life_halting", "False"), "True"),
    (made_up("game_of_life", "[[0,1]]"), "[[0,1,1],[1]]"),
    (made_up("gsm_symbolic", "42"), "-42"),
    (made_up("gsm_symbolic", "1"), "1,200"),
    (made_up("codeio", '{"n": 5}'), '{"n": "5"}'),
    (made_up("figlet_font", "BLACKSMITHS"), "BLACKSMITHY"),
    (made_up("letter_jumble", "a cat"), "a cat dog"),
    (made_up("word_sorting", "a, b", sorted_words=["a", "b"]), "a, b, c"),
    (made_up("time_intervals", "4 days", task_type="date"), "4 days, 03:33"),
]


@pytest.mark.parametrize(("row", "answer"), WRONG_WITH_FULL_MARKS)
def test_a_wrong_answer_that_the_library_pays_in_full_earns_nothing(reward, row, answer):
    assert library_mark(row, answer) == 1
    assert values(reward, row, answer) == [0]


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        (made_up("basic_arithmetic", "42"), "142"),
        (made_up("chain_sum", "42"), "142"),
        (made_up("spell_backward", "nus"), "nusx"),
        (made_up("rectangle_count", "3"), "4"),
        (made_up("game_of_life", "[[0,0],[0,1]]"), "[[0,0],[0,0]]"),
        (COUNTDOWN, "6 + 61 + 94 + 4"),
        (made_up("color_cube_rotation", "red"), "blue"),
    ],
)
def test_consolation_and_partial_credit_are_not_paid(reward, row, answer):
    assert 0 < library_mark(row, answer) < 1
    assert values(reward, row, answer) == [0]


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        (PUZZLE24, "(8-5) * 10 - 6"),
        (made_up("puzzle24", "8/(3 - 8/3)", numbers=[3, 3, 8, 8]), "8/(3-(8/3))"),
        (COUNTDOWN, "-6 + 4*94 - 61"),
        (INTEGRAL, "x*x**2 + 7"),
        (made_up("intermediate_integration", "log(x) + C", integrand="1/x", variable="x"), "ln(2*x) + C"),
        (made_up("polynomial_multiplication", "x**2 - 1"), "-1 + x**2"),
        (COIN, "5/16"),
        (made_up("coin_flip", "0.003173828125"), "0.0032"),
        (made_up("complex_arithmetic", "-15.0 + 3.0i", result=[-15, 3]), "-15+3i"),
        (made_up("number_sorting", "['1.0', '9.0']", direction="ascending"), "[1, 9]"),
        (made_up("number_format", "1234.5", solution=1234.5), "1,234.500"),
        (
            made_up("fraction_simplification", "1/2", simplified_numerator=1, simplified_denominator=2),
            r"\frac{1}{2}",
        ),
        (made_up("gsm_symbolic", "42"), "$42.00"),
        (made_up("codeio", '{"a": 1, "b": 2}'), '{"b":2,"a":1}'),
        (made_up("knights_knaves", "Al is a hero, and Bo is a villain."), "Bo is a villain and Al is a hero"),
        (made_up("time_intervals", "4 days", task_type="date"), "4"),
        (made_up("chain_sum", "1000"), "1,000"),
    ],
)
def test_another_right_answer_earns_what_the_library_gives(reward, row, answer):
    assert values(reward, row, answer) == [library_mark(row, answer)] == [1]


def test_a_right_answer_that_is_marked_down_keeps_its_mark(reward):
    hanoi, futoshiki = rows_of("tower_of_hanoi")[0], rows_of("futoshiki")[0]
    first = hanoi["answer"].split("\n")[0]
    back = "Move disk 1 from Peg {8} to Peg {5}".format(*first.split())
    digits = "\n".join(" ".join(map(str, line)) for line in futoshiki["metadata"]["solution"])
    roots = made_up("polynomial_equations", "0.6667")
    for row, answer in (
        (hanoi, f"{first}\n{back}\n{hanoi['answer']}"),
        (futoshiki, digits),
        (roots, "0.6666"),
    ):
        assert 0.5 < library_mark(row, answer) < 1
        assert values(reward, row, answer) == [library_mark(row, answer)]
    assert library_mark(hanoi, first) == 0.05
    assert values(reward, hanoi, first) == [0]


def test_moves_that_cannot_be_made_are_not_skipped(reward):
    boxes, cars = rows_of("boxnet")[0], rows_of("rush_hour")[0]
    plan = [{"Agent[0.5, 0.5]": "move(box_none, target_none)"}, *json.loads(right_answer(boxes))]
    corridor = made_up("sokoban", "R", gamestr="+ + + + +\n+ * @ X +\n+ + + + +")
    for row, answer in ((boxes, json.dumps(plan)), (cars, right_answer(cars) + " A+1"), (corridor, "UDLR")):
        assert library_mark(row, answer) == 1
        assert values(reward, row, answer) == [0]


def test_golds_that_the_default_scorers_reject(reward):
    ladder = rows_of("word_ladder", 1, min_word_length=3, max_word_length=3)[0]
    assert values(reward, ladder, ladder["answer"].lower()) == [1]
    assert values(reward, made_up("gsm_symbolic", "-1200"), "-1,200", "1200") == [1, 0]


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("<answer>1 2\n3 4</answer>", 1),
        ("<answer>0</answer> No: <answer>\n1 2  \r\n3 4\n</answer> Done.", 1),
        ("Use <answer> tags. <answer>1 2\n3 4</answer>", 1),
        ("<answer>\n```text\n1 2\n3 4\n```\n</answer>", 1),
        ("<answer>$\\boxed{1 2\n3 4}$</answer>", 1),
        ("So \\boxed{\\text{1 2\n3 4}}.", 1),
        ("<think>Hmm.</think>\n1 2\n3 4", 1),
        ("<answer>1 2\n3 4</answer><answer>0</answer>", 0),
        ("<answer>0 or \\boxed{1 2\n3 4}</answer>", 0),
        ("<think><answer>1 2\n3 4</answer>", 0),
        ("<answer>1 2\n3 4", 0),
        ("\\boxed{1 2\n3 4", 0),
    ],
)
def test_the_answer_is_the_last_tag_or_box_or_else_the_reply(reward, reply, value):
    (score,) = reward.score([Sample("?", reply, "1 2\n3 4", info=made_up("rotate_matrix", None))])
    assert score.value == value


def test_an_empty_gold_needs_an_empty_tag(reward):
    samples = [
        Sample("?", reply, "", info=made_up("ab", "")) for reply in ("<answer></answer>", "", "\\boxed{")
    ]
    assert [score.value for score in reward.score(samples)] == [1, 0, 0]
