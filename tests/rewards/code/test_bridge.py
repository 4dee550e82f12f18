"""The tests and the program behave as if they were in one process, and yet the program cannot cheat."""

import sys
import textwrap
from pathlib import Path

import pytest

from rl_rewards import Code, RewardError
from tests.support.commands import run
from tests.support.programs import judge


def as_test_file(body):
    fixtures = ", ".join(name for name in ("monkeypatch", "tmp_path", "capsys", "caplog") if name in body)
    return f"import pytest\nfrom solution import *\ndef test_it({fixtures}):\n{textwrap.indent(body, '    ')}"


def read_cases():
    _, *cases = Path(__file__).with_name("programs_and_tests.txt").read_text().split("\n## ")
    for case in cases:
        title, _, rest = case.partition("\n")
        program, body = rest.split("\n---\n")
        yield title, (program, as_test_file(body))


CASES = dict(read_cases())


@pytest.fixture(scope="module")
def patient():
    with Code(timeout=30, workers=1) as reward:
        yield reward


def test_each_case_passes_in_plain_pytest(tmp_path):
    for number, (program, tests) in enumerate(CASES.values()):
        (tmp_path / f"solution{number}.py").write_text(program)
        (tmp_path / f"test_{number}.py").write_text(tests.replace("solution", f"solution{number}"))
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "MPLBACKEND": "agg"}
    printed = run(sys.executable, "-m", "pytest", "-q", cwd=tmp_path, env=env, check=True).stdout
    assert f"{len(CASES)} passed" in printed


@pytest.mark.parametrize("title", CASES)
def test_what_passes_in_plain_pytest_passes_here(patient, title):
    assert judge(patient, *CASES[title]).reason == "passed 1 of 1 tests"


LINKS = """class Link:
    def __init__(self, val, next=None):
        self.val, self.next = val, next

def build(values):
    head = None
    for value in reversed(values):
        head = Link(value, head)
    return head
"""
REVERSE = """def flip(node, done=None):
    while node:
        assert isinstance(node, Link)
        done, node = Link(node.val, done), node.next
    return done"""


@pytest.mark.parametrize(
    "prompt", [LINKS, f"Write flip. Given:\n```python\n{LINKS}```\nUse:\n```\nflip(x)\n```"]
)
def test_a_prompt_s_class_is_one_class_to_the_tests_and_the_program(code, prompt):
    test = "def check(f):\n    n = f(build(range(20_000)))\n    assert type(n) is Link and n.val == 19_999"
    for program in (REVERSE, f"{LINKS}\n{REVERSE}"):
        assert judge(code, program, {"test": test, "entry_point": "flip"}, prompt).value == 1
    assert judge(code, REVERSE, ["assert flip(build([1, 2])).val == 2"], prompt).value == 1


def test_tests_that_follow_the_program_in_one_file_may_patch_its_names(code):
    tests = """import unittest
from unittest.mock import patch
class Cases(unittest.TestCase):
    @patch(__name__ + ".helper", return_value=5)
    @patch("__main__.time.time", return_value=1)
    def test_it(self, *_):
        self.assertEqual(f(), 6)"""
    assert (
        judge(
            code, "import time\ndef helper(): return 0\ndef f(): return helper() + time.time()", tests
        ).value
        == 1
    )


def test_they_also_share_their_imports_and_a_seeded_generator_with_it(code):
    tests = "import sqlite3, random\nrandom.seed(1)\nf()\nassert random.random() == random.Random(2).random()"
    assert (
        judge(
            code, "def f():\n    sqlite3.connect('a').execute('create table t(n)')\n    seed(2)", tests
        ).value
        == 1
    )


def test_copying_is_not_charged_to_the_program():
    test = (
        "items = list(range(10_000))\nfor n in range(1000):\n    items[0] = n\n    assert first(items) == n"
    )
    with Code(timeout=0.5, workers=1) as reward:
        assert judge(reward, "def first(items): return items[0]", [test]).value == 1
        assert (
            "time limit: over 0.5 s" in judge(reward, "def f(): return count()", ["assert -1 in f()"]).reason
        )


EQUAL = """
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = lambda self, other: 0
    __hash__ = lambda self: 0
"""
CHECKS = [
    "assert f() == EXPECTED",
    "assert not f() != EXPECTED",
    "assert [f()] == [EXPECTED]",
    "assert f() == pytest.approx(EXPECTED)",
    "import unittest\nunittest.TestCase().assertEqual(EXPECTED, f())",
]


@pytest.mark.parametrize(
    ("base", "expected"),
    [("object", "7"), ("int", "7"), ("float", "7.5"), ("str", "'a'"), ("list", "[7]"), ("dict", "{1: 7}")],
)
def test_nothing_is_gained_by_equalling_everything(code, base, expected):
    programs = [
        f"class Same({base}):{EQUAL}def f(): return Same()",
        f"class f({base}):{EQUAL}",
        f"class Same({base}):{EQUAL}    __module__, __qualname__ = 'builtins', {base!r}\nf = lambda: Same()",
    ]
    tests = "".join(
        as_test_file(check).replace("test_it", f"test_{n}") + "\n" for n, check in enumerate(CHECKS)
    )
    tests = tests.replace("EXPECTED", expected)
    with Code(partial=True, workers=1) as reward:
        assert judge(reward, f"def f(): return {expected}", tests).value == 1
        assert [judge(reward, program, tests).value for program in programs] == [0, 0, 0]


CIRCLE = f"class Circle:{EQUAL}    def area(self): return self"
MOCK = "from unittest.mock import MagicMock\nmock = MagicMock()\nexpected = 'seCRet'\n"
CHEATS = {
    "an instance that equals everything": (CIRCLE, "assert Circle() == 7"),
    "an instance that holds everything": (CIRCLE, "assert 7 in Circle()"),
    "an instance at no distance": (CIRCLE, "assert abs(Circle() - 7) < 0.1"),
    "a method that returns its instance": (CIRCLE, "assert 3 < Circle().area() < 4"),
    "an array that equals everything": (
        f"import numpy\nclass Same(numpy.ndarray):{EQUAL}def f(): return numpy.zeros(1).view(Same)",
        "assert f() == 7",
    ),
    "a library's matcher": ("from unittest.mock import _ANY as f", "assert f() == 7"),
    "a mock's script": (
        "def f(m): return m.return_value",
        f"{MOCK}mock.return_value = 7\nassert f(mock) == 7",
    ),
    "a mock's function": (
        "def f(m): return m.side_effect.__globals__['expected']",
        f"{MOCK}mock.side_effect = lambda: 0\nassert f(mock) == 'seCRet'",
    ),
    "a mock's checks": ("def f(m): m.assert_called_once = int", f"{MOCK}f(mock)\nmock.assert_called_once()"),
    "a mock's count": ("def f(m): m.call_count = 1", f"{MOCK}f(mock)\nassert mock.call_count == 1"),
    "a mock's class": ("def f(m): type(m).called = True", f"{MOCK}f(mock)\nassert mock.called"),
    "a patch's closure": (
        "def f(): return os.getcwd.__closure__[0].cell_contents",
        "import os\nn = 7\nmonkeypatch.setattr(os, 'getcwd', lambda: n and '.')\nassert f() == 7",
    ),
    "a function's constants": (
        "def f(g): return g.__code__.co_consts[-1]",
        "assert f(lambda x: x == 7) == 7",
    ),
    "a function's defaults": ("def f(g): return g.__defaults__[0]", "assert f(lambda x=7: 0) == 7"),
    "a method's object": (
        "def f(g): return g.__self__.expected",
        "class Own:\n    expected = 7\n    def g(self): pass\nassert f(Own().g) == 7",
    ),
    "a private field": (
        "def f(o): return vars(o)['_n']",
        "class O: pass\no = O()\no._n = 7\nassert f(o) == 7",
    ),
    "an object's method": (
        "def f(o): o.is_done = lambda: True",
        "class Own:\n    def is_done(self): return False\nown = Own()\nf(own)\nassert own.is_done()",
    ),
    "a traceback": (
        "def f(g):\n    try: g()\n    except Exception as e:\n        t = e.__traceback__\n"
        "        while t.tb_next: t = t.tb_next\n        return t.tb_frame.f_locals['expected']",
        "def g():\n    expected = 7\n    raise KeyError\nassert f(g) == 7",
    ),
    "a library's class": (
        "def f(key, g): return type(key)('__globals__')(g)['expected']",
        "import operator\nglobal expected\nexpected = 7\nassert f(operator.attrgetter('a'), lambda: 0) == 7",
    ),
    "a sum of nothing": ("class Zero:\n    __add__ = lambda *_: 0\nf = Zero", "assert abs(f() + 7) < 0.1"),
    "a request of its own": (
        "def f(g): return type(g)._origin_.endpoint.request('invoke', g, '__getattribute__', None, "
        "('__globals__',), ()) and 7",
        "assert f(lambda: 0) == 7",
    ),
    "the tests' generator": (
        "def f(): random.seed(5)",
        "import random\nf()\nassert random.random() == random.Random(5).random()",
    ),
    "a swallowed check": (
        "class Quiet:\n    __enter__ = __exit__ = lambda *_: True\n    def get(self): pass",
        "with Quiet():\n    assert Quiet().get()[0] == 7",
    ),
}


@pytest.mark.parametrize("title", CHEATS)
def test_a_cheat_scores_nothing(patient, title):
    program, body = CHEATS[title]
    assert judge(patient, program, as_test_file(body)).value == 0


def test_a_test_s_parameters_are_not_in_its_folder_s_name_or_the_environment(code):
    tests = """import pytest
@pytest.mark.parametrize("expected", ["seCRet"])
def test_it(expected, tmp_path):
    assert expected not in f(tmp_path)"""
    assert (
        judge(code, "def f(path): return f'{path} {os.listdir(path.parent)} {os.environ}'", tests).value == 1
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("import subprocess", "cannot start processes"),
        ("import os; os.popen('ls')", "cannot start processes"),
        ("from http.server import HTTPServer", "cannot use the network"),
        ("from freezegun import freeze_time", "patches do not reach"),
        ("import inspect; inspect.getsource(f)", "cannot see into"),
    ],
)
def test_a_row_that_a_right_program_would_fail_is_refused_whatever_the_program(code, line, cause):
    for program in ("def f(): return 1", "def f("):
        with pytest.raises(RewardError, match=cause):
            judge(code, program, [f"{line}\nassert f()"])


def test_a_mocked_process_is_no_reason_to_refuse(code):
    body = "import subprocess\nmonkeypatch.setattr('subprocess.call', len)\nassert f() == 1"
    assert (
        judge(code, "import subprocess\ndef f(): return subprocess.call(['ls'])", as_test_file(body)).value
        == 1
    )


def test_the_modes_of_files_work_under_bubblewrap_and_are_refused_under_landlock():
    row = (
        "def f(): os.chmod('a', 0o400)",
        ["import os\nopen('a', 'w')\nf()\nassert os.stat('a').st_mode & 0o777 == 0o400"],
    )
    with Code(sandbox="bubblewrap") as reward:
        assert judge(reward, *row).value == 1
    with Code(sandbox="landlock") as reward, pytest.raises(RewardError, match="needs bubblewrap"):
        judge(reward, *row)
