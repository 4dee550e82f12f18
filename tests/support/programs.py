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
