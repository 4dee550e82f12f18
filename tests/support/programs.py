"""Problems for `Code`, and a way to score one reply."""

from rl_rewards import Sample

ISOLATIONS = ("bubblewrap", "landlock")

DOUBLING = [{"input": f"{n}\n", "output": f"{2 * n}\n"} for n in (1, 20, 300)]
DOUBLER = "print(2 * int(input()))"
ASSERTS = ["assert add(1, 2) == 3", "assert add(20, 22) == 42", "assert abs(add(0.5, 0.25) - 0.75) < 1e-9"]
ADDER = "def add(a, b):\n    return a + b"
ADDING = {
    "asserts": ASSERTS,
    "check": {
        "test": "def check(candidate):\n"
        + "".join(f"    {a.replace('add', 'candidate')}\n" for a in ASSERTS),
        "entry_point": "add",
    },
    "calls": {"fn_name": "add", "inputs": [[1, 2], [20, 22]], "outputs": [3, 42]},
    "pytest": "from solution import *\n"
    + "".join(f"def test_{n}():\n    {a}\n" for n, a in enumerate(ASSERTS)),
}


def fenced(program):
    return f"Here it is.\n```python\n{program}\n```"


def judge(reward, program, tests, prompt="Solve it.", **info):
    (score,) = reward.score([Sample(prompt, fenced(program), tests, info=info)])
    return score


# Nothing uses the import that fails. The class can be defined only under the __future__ import.
BROKEN_PROMPT = '''from __future__ import annotations
import no_such_module
from os import no_such_name

class Node:
    def link(self, other: Node):
        return other

def encode(s):
    return Node().link(s[::-1])

def decode(s):
    """Undo it."""
'''
DECODING = {
    "calls": {"fn_name": "decode", "inputs": [["cba"]], "outputs": ["abc"]},
    "asserts": ["assert decode('cba') == 'abc'"],
    "with the prompt's helper": {
        "test": "def check(f):\n    assert f(encode('abc')) == 'abc'",
        "entry_point": "decode",
    },
}
DECODERS = {"def decode(s): return encode(s)": 1, "    return encode(s)": 1, "    return s": 0}
