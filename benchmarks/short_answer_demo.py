"""SmolLM2-135M learns from ShortAnswer to read a passage: python -m benchmarks.short_answer_demo

Each passage gives two things a colour, and the question asks for one of them. A model that only learnt to
answer with a colour from the passage would get 0.5. The reward is exact match, so its mean is the accuracy.
"""

import itertools
import random
from typing import Any

from benchmarks.demo import train

THINGS = ["car", "hat", "bag", "door", "boat", "pen", "coat", "bike", "desk", "lamp"]
COLOURS = ["red", "blue", "green", "white", "black", "yellow", "brown", "purple"]
# Without an example, the model almost never answers in one word, so there would be nothing to reward.
EXAMPLE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Al has a pink cup. Cup color?"},
    {"role": "assistant", "content": "pink"},
]
FLAGS = "--max_steps 8 --num_generations 4 --max_completion_length 3 --held_out 32 --held_out_tries 2"


def row(things: tuple[str, ...], chance: random.Random) -> dict[str, Any]:
    colours = chance.sample(COLOURS, 2)
    asked = chance.randrange(2)
    passage = f"Tom has a {colours[0]} {things[0]} and a {colours[1]} {things[1]}."
    question = {"role": "user", "content": f"{passage} {things[asked].title()} color?"}
    return {"prompt": [*EXAMPLE, question], "answer": colours[asked]}


if __name__ == "__main__":
    chance = random.Random(0)
    # No two rows have the same things in the same order, so no held-out passage is trained on.
    rows = [row(things, chance) for things in itertools.permutations(THINGS, 2)]
    train(rows, "short_answer", f"{FLAGS} --held_out_measure reward")
