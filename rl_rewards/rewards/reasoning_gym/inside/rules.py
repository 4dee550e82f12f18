"""What an answer must satisfy beside its task's scorer, where that alone would run or pay a wrong answer.

A rule may raise on an answer that it cannot read, which makes the answer wrong.
"""

import ast
import cmath
import importlib
import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rl_rewards.rewards.reasoning_gym.inside.expressions import FUNCTIONS, exact_value, is_formula

Entry = dict[str, Any]  # This is a row as a scorer takes it, with the keys "answer" and "metadata".


# Which marks are paid

FULL_MARKS = 1 - 1e-9  # Some scorers add up a share for each word, and miss 1 by a rounding error.
# Any lower mark is a wrong answer's, except that these scorers mark a right answer down. It keeps its mark.
RIGHT_ABOVE = {
    # A solution is longer than it need be. Legal moves that solve nothing get 0.05.
    "knight_swap": 0.05,
    "tower_of_hanoi": 0.05,
    # A grid is laid out differently. `CHECKS` has seen to its digits.
    "futoshiki": 0.0,
    "mini_sudoku": 0.0,
    "sudoku": 0.0,
    # A root is out by 1 in its last place, because the question asks for a rounding that its gold lacks.
    "polynomial_equations": 0.999,
}


# The row

# These tasks have many right answers, and their rows store none.
TRIAL_ANSWERS = {"boxnet": "[]", "graph_color": "{}", "rubiks_cube": "U", "rush_hour": "A+0"}
_INTEGRATION = ("simple_integration", "intermediate_integration")


def prepare_row(task: str, entry: Entry) -> None:
    """Restore what storing a row loses, and raise if the scorer would run code from the row."""
    metadata = entry["metadata"]
    if task in ("arc_agi", "rearc"):  # The scorer compares tuples, and JSON has only lists.
        metadata["output"] = tuple(map(tuple, metadata["output"]))
    if task in _INTEGRATION and not is_formula(metadata["integrand"]):
        raise ValueError("the integrand is not a formula")
    if task == "bitwise_arithmetic" and not re.fullmatch(r"(0x[\da-f]+|[ ()<>+*-])+", metadata["problem"]):
        raise ValueError("the problem is not arithmetic")


# The form of an answer

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_FORMS = {
    # These scorers evaluate the answer. Nothing in these alphabets can call a function or read a variable.
    "binary_matrix": r"[0-9\s]+",
    "countdown": r"[0-9\s()+*/-]+",
    "n_queens": r"[Q_\s]+",
    "puzzle24": r"[0-9\s()+*/-]+",
    "spiral_matrix": r"[0-9\s]+",
    "string_insertion": r"[A-E]+",
    # These read a part of the answer and ignore the rest, so they would pay for "this, or that".
    "advanced_geometry": rf"{_NUMBER} ?°?|\(? *{_NUMBER} *, *{_NUMBER} *\)?",
    "fraction_simplification": r"[$\s]*(?:\d+\s*/\s*\d+|\\d?frac\s*\{[\d\s]+\}\s*\{[\d\s]+\})[$\s]*",
    "gsm_symbolic": r"-?\$?\d+(?:,\d{3})*(?:\.\d+)?(?: ?%| [a-z]+)?\.?",
    "kakurasu": r"[01\s,|\[\]]+",
    "polynomial_equations": rf"(?:{_NUMBER}(?:\s*,\s*{_NUMBER})*)?",
    "pool_matrix": r"[\d\s.eE+-]+",
    "quantum_lock": r"[A-Ca-c](?:[\s,→>-]*[A-Ca-c])*",
    "rush_hour": r"(?:[A-Z][+-]\d[\s,;]*)+",
    "sokoban": r"[UDLR\s,]+",
    "survo": r"[\d\s|]+",
    "time_intervals": r"\d+(?: days?)?|(?:\d+ days?, *)?\d+:\d+(?::\d+(?:\.\d+)?)?",
    # The scorer writes out "U999999999" as that many moves.
    "rubiks_cube": r"(?:[A-Za-z']+\d?(?:\s+|$))+",
}


def has_form(task: str, answer: str, entry: Entry) -> bool:
    """Return whether the task's scorer may be shown this answer."""
    if task in (*_INTEGRATION, "polynomial_multiplication"):
        # Where SymPy could not integrate, the row's own answer holds an `Integral`.
        return is_formula(answer, FUNCTIONS | {"Integral"} if answer == entry["answer"] else FUNCTIONS)
    return task not in _FORMS or re.fullmatch(_FORMS[task], answer) is not None


# Checks that a scorer leaves out


def _reaches(target: int, answer: str, entry: Entry) -> bool:
    """`puzzle24` takes any four numbers, and 24.9 for 24. `countdown` takes powers, and 999.005 for 999."""
    if sorted(map(int, re.findall(r"\d+", answer))) != sorted(entry["metadata"]["numbers"]):
        return False
    return exact_value(ast.parse(answer, mode="eval").body) == target


def _is_the_probability(answer: str, entry: Entry) -> bool:
    """The scorer pays any prefix of the gold, so "0" is right on nearly every row."""
    gold = Fraction(entry["answer"])
    tolerance = min(Fraction(1, 10_000), gold / 20, (1 - gold) / 20)
    return abs(Fraction(answer) - gold) <= tolerance


def _is_finite(answer: str, entry: Entry) -> bool:
    """The scorer pays "nan" on every row."""
    task = importlib.import_module("reasoning_gym.algebra.complex_arithmetic").ComplexArithmeticDataset
    return cmath.isfinite(task.parse_string_to_complex(answer))


def _has_the_same_numbers(answer: str, entry: Entry) -> bool:
    """The scorer lets each number be out by 1, or be NaN."""
    given, gold = (json.loads(text.replace("'", '"')) for text in (answer, entry["answer"]))
    return list(map(float, given)) == list(map(float, gold))


def _is_the_candidate(answer: str, entry: Entry) -> bool:
    """The candidates may be 0.001 apart, and the scorer pays any that is within 0.01."""
    given = float(answer.replace(",", ""))
    return math.isclose(given, entry["metadata"]["solution"], rel_tol=1e-14, abs_tol=1e-5)


def _has_the_same_json(answer: str, entry: Entry) -> bool:
    return json.loads(answer) == json.loads(entry["answer"])


def _has_the_same_letters(answer: str, entry: Entry) -> bool:
    return "".join(answer.lower().split()) == "".join(entry["answer"].lower().split())


def _has_the_same_digits(answer: str, entry: Entry) -> bool:
    return re.findall(r"-?\w", answer) == re.findall(r"-?\w", entry["answer"])


def _has_the_same_words(answer: str, entry: Entry) -> bool:
    """The scorer skips any word that does not come right before a role, even "not"."""
    given, gold = (set(re.findall(r"\w+", text.lower())) for text in (answer, entry["answer"]))
    return given <= gold | {"a", "an", "and"}


def _assigns_each_letter_once(answer: str, entry: Entry) -> bool:
    letters = re.findall("[A-Z]", answer)
    return len(letters) == len(set(letters))


def _moves_boxes_legally(answer: str, entry: Entry) -> bool:
    """The scorer skips a move that cannot be made, so a plan that sweeps the grid solves any puzzle."""
    play = importlib.import_module("reasoning_gym.games.boxnet").action_from_response
    state = entry["metadata"]["initial_state"]
    for step in json.loads(answer):
        for agent, action in step.items():
            before, state = state, play(state, [{agent: action}])
            if state == before and action.startswith("move"):
                return False
    return True


def _moves_cars_legally(answer: str, entry: Entry) -> bool:
    """The scorer skips a move that is blocked, so a long list of random moves solves the easy puzzles."""
    board = importlib.import_module("reasoning_gym.games.rush_hour").Board(entry["metadata"]["board_config"])
    for car, steps in re.findall(r"([A-Z])([+-]\d)", answer):
        for _ in range(abs(int(steps))):
            before = board.mask()
            board.move(car, 1 if int(steps) > 0 else -1)
            if board.mask() == before:
                return False
    return True


def _walks_legally(answer: str, entry: Entry) -> bool:
    """The scorer skips a step into a wall, so one list of steps solves several small puzzles."""
    grid = [line.split() for line in entry["metadata"]["gamestr"].strip().split("\n")]
    game = importlib.import_module("reasoning_gym.games.contrib.sokoban.src.game").Game(
        len(grid[0]), len(grid)
    )
    game.load_puzzle_matrix(grid)
    return all(game.player.update(step) for step in re.findall("[UDLR]", answer))


CHECKS: dict[str, Callable[[str, Entry], bool]] = {
    "boxnet": _moves_boxes_legally,
    "coin_flip": _is_the_probability,
    "complex_arithmetic": _is_finite,
    "countdown": lambda answer, entry: _reaches(entry["metadata"]["target"], answer, entry),
    "cryptarithm": _assigns_each_letter_once,
    "knights_knaves": _has_the_same_words,
    "number_format": _is_the_candidate,
    "number_sorting": _has_the_same_numbers,
    "puzzle24": lambda answer, entry: _reaches(24, answer, entry),
    "rush_hour": _moves_cars_legally,
    "sokoban": _walks_legally,
    # This scorer reads "4 days, 03:33" as "4 days".
    "time_intervals": lambda answer, entry: (":" in answer) == (":" in entry["answer"]),
    # This scorer compares `bool(answer)`, so it pays any text.
    "game_of_life_halting": _has_the_same_letters,
    # These give full marks to the gold with more after it, or, in `codeio`, to "5" for 5.
    "codeio": _has_the_same_json,
    "figlet_font": _has_the_same_letters,
    "game_of_life": _has_the_same_json,
    "letter_jumble": _has_the_same_letters,
    "spell_backward": _has_the_same_letters,
    "word_sorting": _has_the_same_letters,
    # These pay for each right cell, even one that the puzzle gave.
    "futoshiki": _has_the_same_digits,
    "mini_sudoku": _has_the_same_digits,
    "sudoku": _has_the_same_digits,
}


def _score_number(answer: str, entry: Entry) -> float:
    """`gsm_symbolic` reads -5 as 5 and 1,200 as 1, so it rejects even some of its own golds."""
    return float(re.sub(r"[^\d.-]", "", answer).rstrip(".")) == float(entry["answer"])


REPLACED_SCORERS: dict[str, Callable[[str, Entry], float]] = {"gsm_symbolic": _score_number}
