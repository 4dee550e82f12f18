"""Rows from reasoning-gym's own generators, right answers to them, and a way to score an answer."""

import decimal
import functools
import itertools
import json

import reasoning_gym
from reasoning_gym.factory import DATASETS

from rl_rewards import Sample

TASKS = sorted(DATASETS.keys() - {"composite", "propositional_logic"})
# These keep the slowest generators quick.
SMALL = {
    "futoshiki": {"max_board_size": 5, "max_difficulty": 0},
    "knight_swap": {"min_pieces": 1, "max_pieces": 1, "min_steps": 2},
    "rush_hour": {"min_moves": 1, "max_moves": 4},
    "sokoban": {"min_w": 6, "max_w": 6, "min_h": 6, "max_h": 6, "min_boxes": 2, "max_boxes": 3},
}


@functools.cache
def rows_of(task, size=4, **settings):
    with decimal.localcontext():  # One generator lowers the precision for all the others.
        return list(reasoning_gym.create_dataset(task, seed=1, size=size, **SMALL.get(task, {}), **settings))


def sample_of(row, answer):
    return Sample(
        row["question"], f"<answer>{answer}</answer>", row["answer"], info={"metadata": row["metadata"]}
    )


def values(reward, row, *answers):
    return [score.value for score in reward.score(sample_of(row, answer) for answer in answers)]


def right_answer(row):
    metadata = row["metadata"]
    match metadata["source_dataset"]:
        case "graph_color":
            return json.dumps(metadata["possible_answer"])
        case "rubiks_cube":
            return metadata["example_correct_answer"]
        case "boxnet":
            return json.dumps(carry_boxes(metadata["initial_state"]))
        case "rush_hour":
            return free_the_car(row["question"].partition("Board:\n")[2].replace("\n", ""))
    return row["answer"]


def carry_boxes(state):
    """Carry each box to its target, first along the rows and then along the columns."""
    places = {item: list(map(float, square.split("_"))) for square, items in state.items() for item in items}
    plan = []
    for box in (item for item in places if item.startswith("box")):
        here, target = places[box], box.replace("box", "target")
        for axis in (0, 1):
            while here[axis] != places[target][axis]:
                agent = f"Agent{here}"
                here[axis] += 1 if here[axis] < places[target][axis] else -1
                plan.append({agent: f"move({box}, square{here})"})
        plan.append({f"Agent{here}": f"move({box}, {target})"})
    return plan


def free_the_car(start):
    """Search a board of 36 cells, breadth first, for moves that bring the car A to the exit."""
    queue, seen = [(start, [])], {start}
    for board, moves in queue:
        if board[17] == "A":
            return " ".join(moves)
        for car, step in itertools.product(sorted(set(board) - set(".x")), (1, -1)):
            cells = [cell for cell, owner in enumerate(board) if owner == car]
            stride = cells[1] - cells[0]
            front, back = (cells[-1], cells[0]) if step == 1 else (cells[0], cells[-1])
            entered = front + step * stride
            if not 0 <= entered < 36 or (stride == 1 and entered // 6 != front // 6) or board[entered] != ".":
                continue
            moved = list(board)
            moved[entered], moved[back] = car, "."
            if "".join(moved) not in seen:
                seen.add("".join(moved))
                queue.append(("".join(moved), [*moves, f"{car}{step:+}"]))
    raise AssertionError("the board has no solution")
