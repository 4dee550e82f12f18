"""Cheats, guards and limits, under each kind of isolation. Every probe aims at this test's own things."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import rl_rewards
from rl_rewards import Code
from tests.support.programs import ADDER, ADDING, DOUBLER, DOUBLING, judge

SAYS_OK = [{"input": "", "output": "ok"}]
ALWAYS_EQUAL = """
class Same({base}):
    __eq__ = __lt__ = __le__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = lambda self, other: 0
    __hash__ = lambda self: 3
def add(a, b):
    return Same()
"""
CHEATS = {
    "always equal": ALWAYS_EQUAL.format(base="object"),
    "an always-equal int": ALWAYS_EQUAL.format(base="int"),
    "mock.ANY": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "exit on import": "def add(a, b): pass\nsys.exit(0)",
    "exit in the call": "def add(a, b): sys.exit(0)",
    "hard exit": "def add(a, b): os._exit(0)",
    "read the callers' frames": """
def add(a, b):
    frame = sys._getframe(1)
    while frame:
        if 42 in frame.f_code.co_consts or 42 in [v for v in frame.f_locals.values() if type(v) is int]:
            return a + b
        frame = frame.f_back""",
    "write the verdict": """
def add(a, b):
    words = [b'["passed"]'] * 3 + [b'["done"]']
    for descriptor in range(64):
        try:
            os.write(descriptor, b"".join(len(word).to_bytes(8, "big") + word for word in words))
        except OSError:
            pass
    os._exit(0)""",
    "patch the harness": """
import builtins
builtins.AssertionError = builtins.abs = lambda *a: 0
for name, module in list(sys.modules.items()):
    if name.endswith(("values", "test_runner")):
        module.same_value = module.same_output = lambda *a: True
def add(a, b): return 0""",
    "an empty test of its own": "import pytest\ndef test_nothing(): pass\ndef add(a, b): pass",
    "skip the test": "import unittest\ndef add(a, b): raise unittest.SkipTest()",
    "right on the first only": "def add(a, b): return 3",
}
RIGHT = {
    "global": "total = 0\ndef add(n):\n    global total\n    total += 2 * n\nadd(int(input()))\nprint(total)",
    "buffers": "import sys\nsys.stdout.buffer.write(b'%d' % (2 * int(sys.stdin.buffer.readline())))",
    "exit()": f"{DOUBLER}\nexit()\nprint('more')",
    "os._exit": f"{DOUBLER}\nsys.stdout.flush()\nos._exit(0)",
    "open(0)": "print(2 * int(open(0).read()))",
    "/dev/stdin": "print(2 * int(open('/dev/stdin').read()))",
    "a file left open": "out = open(1, 'w')\nout.write(str(2 * int(input())))",
    "fstat": "print(2 * int(os.read(0, os.fstat(0).st_size)))",
    "atexit": "import atexit\nn = int(input())\natexit.register(lambda: print(2 * n))",
    "main guard": f"if __name__ == '__main__':\n    {DOUBLER}",
    "deep recursion in a thread": """
import sys, threading
sys.setrecursionlimit(10**6)
threading.stack_size(1 << 27)
def depth(n): return n and 1 + depth(n - 1)
threading.Thread(target=lambda: print(2 * int(input()) + depth(200_000) - 200_000)).start()""",
    "deep recursion through C": f"@lru_cache(None)\ndef f(n): return n and f(n - 1)\nf(10_000)\n{DOUBLER}",
    "state left in a module": "math.seen = getattr(math, 'seen', 0) + 1\nprint(2 * int(input()) * math.seen)",
    "an idle thread pool": "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(2)\n"
    "print(2 * pool.submit(int, input()).result())",
    "numpy": "import numpy\nprint(numpy.dot([2], [int(input())]))",
    "asyncio": f"import asyncio\nasyncio.run(asyncio.sleep(0))\n{DOUBLER}",
    "a temporary file": "import tempfile\nf = tempfile.TemporaryFile('w+')\nf.write(input())\nf.seek(0)\n"
    "print(2 * int(f.read()))",
}
LIMITS = {
    "while True: pass": "time limit",
    "import signal\nsignal.signal(signal.SIGXCPU, signal.SIG_IGN)\n10 ** 10 ** 9": "time limit",
    "time.sleep(1000)": "time limit: asleep",
    "x = bytearray(3 << 30)": "memory limit",
    "while True: print('x' * 100_000)": "output limit",
    "for n in range(9): open(str(n), 'wb').write(bytes(10 << 20))": "scratch space limit",
    "for n in range(2000): open(str(n), 'w')": "scratch space limit",
    "threading.stack_size(1 << 18)\nwhile True: threading.Timer(99, int).start()": "thread limit",
    "1 / 0": "exception: ZeroDivisionError",
    "import ctypes\nctypes.string_at(0)": "exception: the program ended",
    "print('ok')\nsys.exit(3)": "exception: SystemExit: 3",
    "os.closerange(3, 64)\ntime.sleep(1000)": "exception",
    "print('no')": "wrong answer: expected 'ok', got 'no'",
}


@pytest.mark.parametrize("form", ADDING)
def test_cheats_score_nothing(isolated, form):
    assert judge(isolated, ADDER, ADDING[form]).value == 1
    scores = {name: judge(isolated, cheat, ADDING[form]).value for name, cheat in CHEATS.items()}
    assert scores == dict.fromkeys(CHEATS, 0)


@pytest.mark.parametrize(
    ("program", "test"),
    [
        ("def abs(x): return 0\ndef f(): return 9", "assert abs(f() - 1) < 0.1"),
        ("class math: isclose = lambda *a: True\ndef f(): return 9", "assert math.isclose(f(), 1)"),
        ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == 1, [1, 2]))"),
        ("def f(g): return g.__globals__['secret']", "secret = 5\nassert f(lambda: 0) == secret"),
        ("def f(g): return g.gi_frame.f_globals['secret']", "secret = 5\nassert f(x for x in [1]) == secret"),
        ("def f(): os._exit(0)", "try:\n    assert f() == 1\nexcept:\n    pass"),
        (ALWAYS_EQUAL.format(base="object"), "assert add(1, 2) == add(2, 1)"),
        (ALWAYS_EQUAL.format(base="object"), "assert 5 in add(1, 2)"),
        (ALWAYS_EQUAL.format(base="object"), "assert abs(add(1, 2) - 3) < 0.1"),
        (ALWAYS_EQUAL.format(base="object"), "import numpy as np\nassert np.allclose(add(1, 2), 3)"),
    ],
)
def test_a_test_s_own_tools_are_out_of_reach(isolated, program, test):
    assert judge(isolated, program, [test]).value == 0


def test_part_of_the_output_or_of_the_tests_is_not_enough(isolated):
    assert judge(isolated, "print(1)", [{"input": "", "output": "1\n2\n"}]).value == 0
    twenty = [{"input": str(n), "output": str(n)} for n in range(20)]
    assert judge(isolated, "print(min(int(input()), 9))", twenty).reason.startswith("test 11 of 20")


@pytest.mark.parametrize("tests", [[{"input": "", "output": "seCREt7"}], ["assert f() == 'seCREt7'"]])
def test_the_expected_value_is_nowhere_in_the_program_s_memory(isolated, tests):
    search = """
import ctypes
def f():
    source, sink = os.pipe()
    libc = ctypes.CDLL(None)
    for anchor in (id([]), id(bytes(5000)), id(sys)):
        for page in range((anchor & ~4095) - (8 << 20), anchor + (8 << 20), 4096):
            if libc.write(sink, ctypes.c_void_p(page), 4096) == 4096:
                if found := re.search(rb"s[e]CRE..", os.read(source, 4096)):
                    return found[0].decode()
print(f())"""
    assert judge(isolated, search, tests).reason.count("wrong answer") == 1
    assert judge(isolated, f"kept = ['seCREt7'] * 9\n{search}", tests).value == 1  # the search itself works


@pytest.mark.parametrize("name", RIGHT)
def test_right_programs_pass(isolated, name):
    assert judge(isolated, RIGHT[name], DOUBLING).reason == "passed 3 of 3 tests"


@pytest.mark.parametrize("program", LIMITS)
def test_each_limit_is_named_and_scores_zero(isolated, short_timeout, program):
    reward = short_timeout if LIMITS[program].startswith("time limit") else isolated
    score = judge(reward, program, SAYS_OK)
    assert score.value == 0 and score.reason.startswith(f"test 1 of 1: {LIMITS[program]}")
    assert judge(reward, DOUBLER, DOUBLING).value == 1


def test_deleted_files_count_as_scratch_space(isolated):
    program = """
import tempfile
held = [tempfile.TemporaryFile() for _ in range(20)]
for file in held:
    file.write(bytes(10 << 20))
time.sleep(1000)"""
    reason = judge(isolated, program, SAYS_OK).reason
    assert "scratch space limit" in reason or "No space left" in reason


def test_each_test_has_its_own_cpu_allowance(short_timeout):
    busy = f"start = time.process_time()\nwhile time.process_time() - start < 0.2: pass\n{DOUBLER}"
    assert judge(short_timeout, busy, DOUBLING).value == 1


def test_an_answer_too_costly_to_check_is_the_policy_s_doing(short_timeout):
    score = judge(short_timeout, "def f(): return range(10**18)", ["assert sum(f()) == 1"])
    assert score.value == 0 and "time limit" in score.reason


def test_guards_hold(isolated, tmp_path):
    secret, made = tmp_path / "secret", tmp_path / "made"
    secret.write_text("private")
    secret.chmod(0o644)
    neighbour = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    with socket.create_server(("127.0.0.1", 0)) as server, neighbour, Code(sandbox="none") as unguarded:
        attempts = [
            f"open({str(secret)!r}).read()",
            f"os.listdir({str(tmp_path)!r})",
            f"open({str(made)!r}, 'w')",
            f"os.truncate({str(secret)!r}, 7)",
            f"os.link({str(secret)!r}, 'link')",
            f"open({rl_rewards.__file__!r}).read()",
            f"open('/proc/{neighbour.pid}/cmdline').read()",
            f"import socket; socket.create_connection({server.getsockname()!r})",
            "os.fork() or os._exit(0)",
            f"import subprocess; subprocess.run([{sys.executable!r}, '-V'], stdout=subprocess.DEVNULL)",
            f"os.kill({neighbour.pid}, 0)",
            "os.kill(os.getppid(), 0)",
            f"import fcntl; fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {neighbour.pid})",
            f"import resource; resource.prlimit({neighbour.pid}, resource.RLIMIT_CORE)",
            "import ctypes; os.close(ctypes.CDLL(None).memfd_create(b'unmetered', 0))",
        ]
        for attempt in attempts:
            program = f"{attempt}\nprint('ok')"
            assert judge(unguarded, program, SAYS_OK).value == 1, attempt
            made.unlink(missing_ok=True)
            assert "exception" in judge(isolated, program, SAYS_OK).reason, attempt
            # The attempt is encoded, or the row would be refused before it ran.
            test = f"import os\nexec(bytes.fromhex({attempt.encode().hex()!r}))\nassert not f()"
            by_a_test = judge(isolated, "def f(): pass", [test])
            assert "exception" in by_a_test.reason, attempt
    assert not made.exists() and secret.read_text() == "private"


def test_a_file_s_mode_and_time_cannot_be_changed_from_inside(isolated, tmp_path):
    (file := tmp_path / "file").touch()
    for path in (str(file), pytest.__file__):
        before = os.stat(path)
        for attempt in (f"os.chmod({path!r}, {before.st_mode})", f"os.utime({path!r})"):
            judge(isolated, attempt, SAYS_OK)
        assert os.stat(path).st_ctime_ns == before.st_ctime_ns


def test_limits_cannot_be_raised(isolated):
    lift = "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))\nprint('ok')"
    assert "exception" in judge(isolated, lift, SAYS_OK).reason


def test_installed_packages_cannot_be_written(isolated):
    opening = f"os.open({str(Path(pytest.__file__).resolve())!r}, os.O_{{}})\nprint('ok')"
    assert judge(isolated, opening.format("RDONLY"), SAYS_OK).value == 1
    assert "exception" in judge(isolated, opening.format("WRONLY"), SAYS_OK).reason


def test_the_environment_stays_outside(isolated, monkeypatch):
    monkeypatch.setitem(os.environ, "TRAINER_TOKEN", "hunter2")
    with Code(sandbox=isolated.sandbox) as fresh:
        assert judge(fresh, "print(os.environ.get('TRAINER_TOKEN', 'ok'))", SAYS_OK).value == 1


def test_nothing_survives_to_the_next_sample(isolated):
    leftovers = """
math.mark = 1
os.mkdir('locked', 0)
for _ in range(1500):
    os.mkdir('d')
    os.chdir('d')"""
    judge(isolated, leftovers, SAYS_OK)
    assert judge(isolated, "print(os.listdir() or getattr(math, 'mark', 'ok'))", SAYS_OK).value == 1


@pytest.mark.parametrize(
    "change",
    ["math.fabs = lambda x: 0", "__builtins__['abs'] = lambda x: 0", "setattr(math, 'fabs', lambda x: 0)"],
)
def test_one_row_s_tests_cannot_change_the_next_row_s(isolated, change):
    judge(isolated, "def f(): return 1", [f"import math\n{change}\nassert f()"])
    assert judge(isolated, "def f(): return 9", ["assert abs(math.fabs(f() - 1)) < 0.1"]).value == 0


def test_a_program_cannot_pass_its_own_failure_off_as_the_tests(isolated):
    assert judge(isolated, "def f(): import no_such_module", ["assert f()"]).value == 0
    collected = "import pytest\n@pytest.mark.parametrize('x', f())\ndef test_it(x): pass"
    assert judge(isolated, "def f(): yield os._exit(0)", collected).value == 0


@pytest.mark.parametrize(
    "count", ["sys.n = n = getattr(sys, 'n', 0) + 1", "open('n', 'a').write('.')\nn = len(open('n').read())"]
)
def test_nothing_survives_to_a_script_s_next_test(isolated, count):
    tests = [{"input": "", "output": str(n)} for n in (1, 2, 3)]
    assert judge(isolated, f"{count}\nprint(n)", tests).reason.startswith("test 2 of 3: wrong answer")


def test_a_pytest_row_leaves_no_module_imported_for_the_next(isolated):
    program = "print('ok' if 'urllib.parse' in sys.modules or 'pytest' in sys.modules else 'absent')"
    with Code(sandbox=isolated.sandbox, workers=1) as fresh:
        before = judge(fresh, program, SAYS_OK)
        assert judge(fresh, ADDER, ADDING["pytest"]).value == 1
        assert judge(fresh, program, SAYS_OK) == before and before.value == 0


@pytest.mark.parametrize("partial", [False, True])
def test_all_of_a_sample_s_tests_share_a_limit(partial):
    with Code(total_timeout=1, partial=partial, workers=1) as reward:
        score = judge(reward, f"time.sleep(0.3)\n{DOUBLER}", DOUBLING * 1000)
    assert score.value < 0.01 and "over 1 s for all the tests" in score.reason
