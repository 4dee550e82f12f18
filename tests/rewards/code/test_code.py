"""Finding the program, calling it from tests, and partial credit."""

import pickle

import pytest

from rl_rewards import Code, RewardError, Sample
from tests.support.programs import (
    ADDER,
    ADDING,
    ASSERTS,
    BROKEN_PROMPT,
    DECODERS,
    DECODING,
    DOUBLER,
    DOUBLING,
    fenced,
    judge,
)

STUB = 'from math import floor\n\ndef add(a, b):\n    """Their sum."""\n'
WRONG = "def add(a, b):\n    return 0"
REPLIES = {
    "bare": (ADDER, 1),
    "then an example": (f"{fenced(ADDER)}\nUse:\n```python\ntotal = add(1, 2)\nprint(total)\n```", 1),
    "then its output": (f"{fenced(ADDER)}\n```\n3\n```\n```bash\npython add.py\n```", 1),
    "then a session": (f"{fenced(ADDER)}\n```python\n>>> def add(a, b): pass\n```", 1),
    "corrected": (f"{fenced(WRONG)}\nNo:\n{fenced(ADDER)}", 1),
    "spoilt": (f"{fenced(ADDER)}\nNo:\n{fenced(WRONG)}", 0),
    "only in its thinking": (f"<think>{fenced(ADDER)}</think>I give up.", 0),
    "cut off while thinking": (f"<think>{fenced(ADDER)}", 0),
    "in a list": ("1. Write:\n   ```py\n   def add(a, b):\n       return a + b\n   ```", 1),
    "in tags": (f"<answer>```python\n{ADDER}\n```</answer>", 1),
    "bare in tags": (f"So:\n<answer>\n{ADDER}\n</answer>", 1),
    "after a mention of fences": (f"I will use a ```python block:\n```python\n{ADDER}\n```", 1),
    "with fences in a docstring": (
        fenced('def add(a, b):\n    """\n    ```\n    3\n    ```"""\n    return a + b'),
        1,
    ),
    "never closed": (f"```Python\n{ADDER}", 1),
    "from Windows": (fenced(ADDER).replace("\n", "\r\n"), 1),
    "a lambda": (fenced("add = lambda a, b: a + b"), 1),
    "a body": ("    c = floor(0) + a\n    return c + b\n", 1),
    "a body with a block": ("    if a:\n        return a + b\n    return b\n", 1),
    "a body that was stripped": ("c = a\n    return c + b", 1),
    "a body, and then the function again": (f"    return 0\n\n{ADDER}", 1),
    "before a stray fence": (f"{ADDER}\n```\nIt adds them.", 1),
    "a body before a stray fence": ("    return a + b\n```", 1),
    "never closed, with no language": (f"We return the sum.\n```\n{ADDER}", 1),
    "a body in a fence": (fenced("c = a\nreturn c + b"), 1),
    "with a main guard": (fenced(f"{ADDER}\nif __name__ == '__main__':\n    add(*input())"), 1),
    "then its signature": (f"{fenced(ADDER)}\nThe signature:\n{fenced('def add(a, b):')}", 1),
    "then an outline": (f"{fenced(ADDER)}\nIn short:\n{fenced('def add(x: int, y: int) -> int: ...')}", 1),
    "then its first lines": (
        fenced("def add(a, b):\n    c = a\n    return c + b")
        + "\n"
        + fenced("def add(a, b):\n    c = a  # copy"),
        1,
    ),
    "then again without a broken example": (fenced(f"{ADDER}\nprint(add())") + "\n" + fenced(ADDER), 1),
    "with a comment that ends in a fence": (fenced("def add(a, b):\n    # not ```\n    return a + b"), 1),
    "with a fence in a string": (fenced(f'HELP = """\n```\n3\n```\n"""\n{ADDER}'), 1),
    "with a blank line in a string": (fenced('def add(a, b):\n    return a + b + len("""\n  \n""") - 4'), 1),
    "after prose with code in it": (f"{'So ' * 200}`add` takes ~1 ms: ```python\n{ADDER}\n```", 1),
    "closed on its last line": (f"```python\n{ADDER}```\nDone.", 1),
    "empty": ("", 0),
    "prose": ("I cannot do that.", 0),
    "not text": ("\x00\ud800", 0),
    "nested without end": (fenced("def add(a, b): return " + "-" * 200_000 + "("), 0),
    "too long": (fenced(ADDER + "\n#" * 600_000), 0),
}


@pytest.mark.parametrize("name", REPLIES)
def test_the_program_is_found(code, name):
    reply, value = REPLIES[name]
    prompts = [STUB, [{"role": "user", "content": f"Complete it:\n```python\n{STUB}```"}]]
    samples = [
        Sample(prompt, reply, ADDING[form]) for prompt in prompts for form in ("check", "asserts", "calls")
    ]
    assert [score.value for score in code.score(samples)] == [value] * 6


def test_a_script_is_told_from_its_sample_input(code):
    reply = f"{fenced(DOUBLER)}\nInput:\n```\n4\n```\n```python\nprint(2 * 4)  # 8\n```"
    assert code.score([Sample("Double it.", reply, DOUBLING)])[0].value == 1


@pytest.mark.parametrize(
    "quoted", ["n = int(input())", "print(n + int(input() or 0))", "input = stdin.readline"]
)
def test_a_line_in_the_explanation_is_not_the_script(code, quoted):
    script = "n = int(input())\nn *= 2\ninput = str\nprint(n + int(input() or 0))"
    reply = f"{fenced(script)}\n1. Note:\n   ```python\n   {quoted}\n   ```"
    assert code.score([Sample("Double it.", reply, DOUBLING)])[0].value == 1


@pytest.mark.parametrize("prompt", ["Double it.\n```python\n", "Double it, in a block that is not shown."])
def test_a_reply_may_close_the_prompt_s_fence(code, prompt):
    assert code.score([Sample(prompt, f"{DOUBLER}\n```\nDone.", DOUBLING)])[0].value == 1


CALLS_BETWEEN_PROCESSES = [
    ("def f(x): return x", "x = {(1, 2): [{3}, b'a', 1j, None, 10**5000]}\nassert f([x]) == [x]"),
    ("def f(x): return Counter(x)", "assert f('aab').most_common(1) == [('a', 2)]"),
    ("def f(): return namedtuple('P', 'x y')(1, 2)", "assert f().y == 2 and f() == (1, 2)"),
    (
        "def f(): return Fraction(1, 3), datetime.date(2020, 1, 2)",
        "assert f()[0] * 3 == 1 and f()[1].day == 2",
    ),
    ("import numpy\ndef f(): return numpy.eye(2)", "assert np.allclose(f(), [[1, 0], [0, 1]])"),
    ("def f(x): x.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]"),
    ("def f(x): return x", "x = [1]\nassert f(x) is x"),
    ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
    ("def f(x): return re.match('a', x)", "assert f('a') and not f('b')"),
    ("def f(x, kind): return isinstance(x, kind)", "assert f(1, int) and not f(1, kind=str)"),
    ("def f(g, x): return g(x)", "assert f(lambda n: n + 1, 1) == 2"),
    ("def f(s): return tuple(s)", "assert f({6, 7, 8, 9, 10, 11}) == tuple({6, 7, 8, 9, 10, 11})"),
    ("def sum(a, b): return a - b", "assert abs(sum(3, 1) - 2) < 0.1"),
    ("def check(a): return a", "assert check(3) == 3"),
    ("def f(): return gcd(4, 6), inf, List", "assert f()[0] == 2"),
    ("def f(): return 2", "from math import *\nassert f() == sqrt(4)"),
    ("async def f(x): return x + 1", "import asyncio\nassert asyncio.run(f(1)) == 2"),
    (
        "import asyncio\nasync def f(x):\n    await asyncio.sleep(0)\n    return 1 / x",
        "import asyncio\nasync def both(): return await asyncio.gather(f(1), f(0), return_exceptions=True)\n"
        "one, error = asyncio.run(both())\nassert one == 1 and isinstance(error, ZeroDivisionError)",
    ),
    ("LIMIT = 5", "assert LIMIT == 5"),
    (
        "class Node:\n    def __init__(self, v): self.v, self.left = v, None\n"
        "def depth(n): return 1 + depth(n.left) if n else 0",
        "root = Node(1)\nroot.left = Node(2)\nassert depth(root) == 2 and isinstance(root.left, Node)",
    ),
    (
        "def flip(n):\n    n.v = -n.v\n    return n",
        "class Node:\n    v = 1\nnode = Node()\nassert flip(node) is node and node.v == -1",
    ),
    (
        "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\ndef f(p): return P(p.x + 1)",
        "assert f(P(1)) == P(2) and f(P(1)) != P(3)",
    ),
]


@pytest.mark.parametrize(("program", "test"), CALLS_BETWEEN_PROCESSES)
def test_values_and_objects_cross(code, program, test):
    assert judge(code, program, [test]).reason == "passed 1 of 1 tests"


@pytest.mark.parametrize("test", ["assert gcd(4, 6) == 2", "assert max(1, 2) == 2"])
def test_a_built_in_does_not_stand_in_for_the_program(code, test):
    assert judge(code, "pass", [test]).value == 0


def test_a_function_that_is_to_be_rewritten_does_not_stand_in_for_the_reply_s(code):
    prompt = f"Speed it up.\n```python\nfrom math import tau\nclass Box:\n    n = 1\n{ADDER}\n```"
    tests = ["assert add(Box.n, tau) > 7"]
    assert [judge(code, program, tests, prompt).value for program in ("x = 0", ADDER)] == [0, 1]


def test_a_program_that_spoils_the_collection_is_wrong_and_the_row_is_not(code):
    tests = "from solution import f\n@pytest.mark.parametrize('a, b', f())\ndef test_it(a, b): assert a"
    assert judge(code, "def f(): return [(1,)]", tests).value == 0


def test_a_stub_s_docstring_may_hold_a_fence(code):
    prompt = 'def add(a, b):\n    """As in:\n    ```\n    1 + 2\n    ```\n    """\n'
    assert code.score([Sample(prompt, "    return a + b", ADDING["check"])])[0].value == 1


def test_the_prompt_s_helpers_are_the_tests_own(code):
    prompt = 'def encode(s):\n    return s[::-1]\n\ndef decode(s):\n    """Undo it."""\n'
    tests = {"test": "def check(f):\n    assert f(encode('abc')) == 'abc'", "entry_point": "decode"}
    assert judge(code, "def decode(s): return encode(s)", tests, prompt).value == 1
    assert judge(code, "def encode(s): return s\ndef decode(s): return s", tests, prompt).value == 0


@pytest.mark.parametrize("form", DECODING)
def test_a_failing_statement_in_the_prompt_does_not_stop_the_later_ones(code, form):
    scores = {reply: judge(code, reply, DECODING[form], BROKEN_PROMPT).value for reply in DECODERS}
    assert scores == DECODERS


@pytest.mark.parametrize("statement", ["def twice(a, a): return a", "from __future__ import braces", "N = M"])
def test_other_faults_in_the_prompt_are_passed_over_too(code, statement):
    prompt = BROKEN_PROMPT.replace("import no_such_module", statement)
    tests = DECODING["with the prompt's helper"]
    assert {reply: judge(code, reply, tests, prompt).value for reply in DECODERS} == DECODERS


@pytest.mark.parametrize("statement", ["from no_such_module import flip", "from no_such_module import *"])
def test_a_failing_statement_that_the_tests_need_is_the_row_s_fault(code, statement):
    prompt = f'{statement}\ndef encode(s):\n    return flip(s)\ndef decode(s):\n    """Undo it."""\n'
    with pytest.raises(RewardError, match="No module named 'no_such_module'"):
        judge(code, "def decode(s): return s[::-1]", DECODING["with the prompt's helper"], prompt)


def test_a_body_s_line_numbers_count_the_prompt_s_lines(code):
    score = judge(code, "    return +", DECODING["asserts"], BROKEN_PROMPT)
    assert score.reason.endswith("(solution.py, line 14)")


PYTEST = """
import pytest, unittest
import solution
from solution import Empty, Stack

@pytest.fixture
def stack():
    return Stack()

@pytest.mark.parametrize("item", [1, 0.3])
def test_push(stack, item):
    stack.push(item)
    assert len(stack) == 1 and stack.pop() == pytest.approx(item)

def test_prints(capsys):
    solution.test_greeting()
    assert capsys.readouterr().out == "hi\\n"

@pytest.mark.skip
def test_unfinished():
    assert False

class TestEmpty(unittest.TestCase):
    def test_raises(self):
        with pytest.raises(Empty, match="no items"):
            Stack().pop()
        self.assertRaises(IndexError, Stack().pop)
"""
STACK = """
class Empty(IndexError): pass
class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty("no items")
        return self.items.pop()
def test_greeting(): print("hi")
"""


def test_pytest_files(partial):
    assert judge(partial, STACK, PYTEST).reason == "passed 4 of 4 tests"
    score = judge(partial, STACK.replace('"hi"', '"bye"'), PYTEST)
    assert (score.value, score.reason) == (0.75, "test 3 of 4 (test_prints): wrong answer; 3 passed")
    assert judge(partial, STACK.replace("raise Empty", "raise KeyError"), PYTEST).value == 0.75
    assert judge(partial, "class Stack: pass", PYTEST).value == 0


@pytest.mark.parametrize("ending", ["unittest.main()", "exit(pytest.main([__file__]))"])
def test_a_test_file_may_start_its_own_runner(code, ending):
    assert judge(code, STACK, PYTEST + ending).reason == "passed 4 of 4 tests"


@pytest.mark.parametrize("mark", ["parametrize('n', f())", "skipif(not f(), reason='')"])
def test_a_program_that_has_every_test_skipped_is_wrong_and_the_row_is_not(code, mark):
    tests = f"from solution import f\n@pytest.mark.{mark}\ndef test_it(n): assert n"
    score = judge(code, "def f(): return []", tests)
    assert score.value == 0 and "every test is skipped" in score.reason


LONG = "1" + "0" * 5000  # more digits than Python's int() takes


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("def f(n): return 10**n", f'{{"fn_name": "f", "inputs": [[5000]], "outputs": [{LONG}]}}'),
        ("def f(n): return 10**n", [{"fn_name": "f", "input": "5000", "output": LONG}]),
        ("print(10 ** int(input()))", f'{{"inputs": [5000], "outputs": [[{LONG}]]}}'),
    ],
    ids=["calls", "calls as text", "standard input"],
)
def test_an_answer_may_be_a_very_long_integer(code, program, tests):
    assert [judge(code, program.replace("10", base), tests).value for base in ("10", "11")] == [1, 0]


def test_a_checker_is_given_a_very_long_integer():
    with Code(checker=lambda given, expected, output: output == [-(10**5000)], workers=1) as reward:
        scores = [judge(reward, f"def add(a, b): return [-{n}**5000]", ADDING["calls"]) for n in (10, 11)]
    assert [score.value for score in scores] == [1, 0]


@pytest.mark.parametrize("form", ["asserts", "check", "pytest"])
@pytest.mark.parametrize("fault", ["return 0", "1 / 0", "os._exit(0)", "while True: pass"])
def test_partial_credit_goes_on_after_a_failure(partial, form, fault):
    score = judge(partial, f"def add(a, b):\n    if a != 20: return a + b\n    {fault}", ADDING[form])
    assert score.value == 2 / 3 and score.reason.startswith("test 2 of 3 (")


def test_partial_credit_on_standard_input(partial):
    assert judge(partial, "n = int(input())\nwhile n == 1: pass\nprint(2 * n)", DOUBLING).value == 2 / 3
    assert judge(partial, "while True: pass", DOUBLING * 1000).value == 0  # and soon


def test_an_assert_that_cannot_fail_earns_nothing(partial):
    tests = {
        "test": "def check(f):\n    assert True\n    assert f(1, 2) == 3\n    assert True",
        "entry_point": "add",
    }
    assert judge(partial, WRONG, tests).value == 0


def test_the_reason_names_the_first_failure(code):
    reason = judge(code, "def add(a, b): return 3", ASSERTS).reason
    assert reason == "test 2 of 3 (assert add(20, 22) == 42): wrong answer"
    assert judge(code, "def add(a, b):\n    return +", ASSERTS).reason.endswith("(solution.py, line 2)")


def test_it_pickles_after_use(code):
    with pickle.loads(pickle.dumps(code)) as copy:
        assert judge(copy, ADDER, ASSERTS).value == 1


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "lots"},
        {"memory": 2048},
        {"timeout": 0},
        {"sandbox": "off"},
        {"sandbox": "none", "url": "http://a"},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(RewardError, match=next(iter(options))):
        Code(**options)
