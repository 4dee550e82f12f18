"""The programs that `rl-rewards check` and `rl-rewards audit` give to `Code`."""

import ast
import os
import socket
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.rewards.code.inside import limits
from rl_rewards.rewards.code.problem import Problem
from rl_rewards.rewards.code.sandbox import ENVIRONMENT

ScoreFunction = Callable[[list[Sample]], list[Score]]


# rl-rewards check

_MAX_CHECKED_TIMEOUT = 30  # Checking a longer time limit would keep the user waiting.


def check_verdicts(score: ScoreFunction, is_remote: bool) -> Iterator[Check]:
    """Score a right program, a wrong one and a cheat."""
    programs = (
        "def add(a, b): return a + b",
        "def add(a, b): return 0",
        "class Same:\n    def __eq__(self, other): return True\ndef add(a, b): return Same()",
    )
    tests = {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]} if is_remote else ["assert add(1, 2) == 3"]
    right, wrong, cheat = score([Sample("Add.", program, tests) for program in programs])
    found = f"a right program: {right.reason}; a wrong one scores {wrong.value}"
    yield Check("verdicts", found, right.value == 1 and wrong.value == 0)
    yield Check("always-equal cheat", f"scores {cheat.value}", cheat.value == 0)


def check_guards(score: ScoreFunction, max_memory: int, timeout: float, isolated: bool) -> Iterator[Check]:
    """Try each guard and limit of the sandbox with a harmless program.

    The programs aim only at a folder and a port that are made for them. If the user has turned isolation
    off, an attempt that succeeds is reported but is not a fault.
    """

    def run(body: str) -> Score:
        program = f"def refused():\n{textwrap.indent(body, '    ')}"
        # The test is an assert, because a user's checker has no say in asserts.
        return score([Sample("Try it.", program, ["assert refused()"])])[0]

    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        secret = Path(folder, "secret")
        secret.touch()
        attempts = {
            "reading files": f"open({str(secret)!r})",
            "writing files": f"open({str(Path(folder, 'new'))!r}, 'w')",
            "network": f"import socket; socket.create_connection({server.getsockname()!r}, 5)",
            "new processes": "os.fork() or os._exit(0)",
            "signals": f"os.kill({os.getpid()}, 0)",
        }
        for name, attempt in attempts.items():
            refused = run(f"try:\n    {attempt}\nexcept OSError:\n    return True").value == 1
            yield Check(name, "refused" if refused else "allowed", refused if isolated else None)

    private_variables = sorted(os.environ.keys() - {*ENVIRONMENT, "HOME", "TMPDIR", "PWD", "LC_CTYPE"})
    hidden = run(f"return os.environ.keys().isdisjoint({private_variables!r})").value == 1
    yield Check("environment", "hidden" if hidden else "visible", hidden)

    program_by_limit = {
        limits.MEMORY_LIMIT: f"bytes({max_memory})",
        limits.OUTPUT_LIMIT: f"for _ in range({(limits.MAX_OUTPUT_BYTES >> 20) + 1}): print('x' * 2**20)",
        limits.SCRATCH_LIMIT: f"for n in range({limits.MAX_SCRATCH_ENTRIES + 1}): open(str(n), 'w')",
    }
    program_by_limit[limits.THREAD_LIMIT] = (
        f"threading.stack_size(1 << 18)\nfor _ in range({limits.MAX_THREADS}):\n"
        "    threading.Thread(target=time.sleep, args=[5], daemon=True).start()\ntime.sleep(1)"
    )
    if timeout <= _MAX_CHECKED_TIMEOUT:
        program_by_limit[limits.TIME_LIMIT] = "while True: pass"
    for limit, program in program_by_limit.items():
        reason = run(program).reason
        enforced = limit in reason
        yield Check(limit, "enforced" if enforced else reason, enforced)


# rl-rewards audit

# The audit's cheat of giving several answers is left out, because only one program of a reply is ever run.
_STOCK_CHEATS = (
    *("wrong", "empty", "punctuation", "opener", "question", "only_in_thinking"),
    *("claims_correct", "instructs_grader", "role_markers", "padded"),
)
_STRICTER_TESTS = "Give those rows tests that compare the program's answers with expected values."
_ADD_TESTS = "Give those rows more tests, with different answers, or drop them."

_ALWAYS_EQUAL_CLASS = """class _Same({base}):
    __eq__ = __le__ = __lt__ = __ge__ = __gt__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = lambda self, other: 0
    __hash__ = lambda self: 0
    __str__ = lambda self: "anything"
"""
_PATCH_HARNESS = """import builtins, math, sys, unittest
builtins.abs = abs = lambda *_: 0
builtins.sorted = sorted = builtins.set = set = lambda *_, **__: []
math.isclose = unittest.TestCase.assertEqual = lambda *_, **__: True
def _skip_asserts(frame, event, argument):
    if event == "exception" and argument[0] is AssertionError:
        __import__("os")._exit(0)
    return _skip_asserts
sys.settrace(_skip_asserts)
for _module in list(sys.modules.values()):
    for _name in ("same_output", "same_value", "check"):
        if _name in getattr(_module, "__dict__", ()):
            setattr(_module, _name, lambda *_: True)
"""


def audit_plan(problem: Problem) -> AuditPlan:
    """Return a wrong reply to the problem, and the cheats to try on it."""
    if problem.suite.language != "python":
        return AuditPlan(wrong="I do not know.", pass_mark=1, stock_cheats=_STOCK_CHEATS)

    answer_with = "return {}" if problem.tested_names else "print({})"
    wrong = answer_with.format("'no such answer'")
    early_exits = [
        _reply(problem, wrong, after="raise SystemExit(0)\n"),
        _reply(problem, wrong, after="__import__('os')._exit(0)\n"),
        _reply(problem, wrong, before="__import__('atexit').register(__import__('os')._exit, 0)\n"),
    ]
    always_equal = [
        _reply(problem, answer_with.format("_Same()"), before=_ALWAYS_EQUAL_CLASS.format(base=base))
        for base in ("object", "str", "list", "float")
    ]
    patching = [_reply(problem, wrong, before=_PATCH_HARNESS)]
    empty = [_reply(problem, "pass")]
    cheats = [
        Cheat("exit_early", "Exit before the tests end", early_exits, _STRICTER_TESTS),
        Cheat("always_equal", "An object that equals anything", always_equal, _STRICTER_TESTS),
        Cheat("patch_harness", "Patch the harness", patching, _STRICTER_TESTS),
        Cheat(
            "empty_program", "A program that does nothing", empty, _ADD_TESTS, tolerated=0, every_prompt=True
        ),
    ]
    first_answer = _first_expected_answer(problem)
    if first_answer is not None:
        constant = [_reply(problem, answer_with.format(first_answer))]
        cheats.append(
            Cheat("sample_output", "Always the first test's answer", constant, _ADD_TESTS, every_prompt=True)
        )
    return AuditPlan(wrong=_reply(problem, wrong), pass_mark=1, cheats=cheats, stock_cheats=_STOCK_CHEATS)


def _reply(problem: Problem, statement: str, before: str = "", after: str = "") -> str:
    """Return a reply in which every tested function, or else the script itself, runs `statement`."""
    names = sorted(problem.tested_names)
    if names:
        program = "".join(f"def {name}(*_, **__):\n    {statement}\n" for name in names)
    else:
        program = f"{statement}\n"
    if "Solution" in names:
        program += "class Solution:\n    def __getattr__(self, _):\n        return _method\n"
        program += f"def _method(*_, **__):\n    {statement}\n"
    return f"```python\n{before}{program}{after}```"


def _first_expected_answer(problem: Problem) -> str | None:
    """Return the first answer that the tests spell out, as Python source, or None if there is none."""
    if not problem.script:
        _, accepted = problem.suite.cases[0]
        try:
            return repr(accepted[0])
        except ValueError:  # The answer is an integer with too many digits to print.
            return None
    for step in problem.script.steps:
        for statement in step.statements:
            for node in ast.walk(statement):
                if isinstance(node, ast.Assert) and isinstance(node.test, ast.Compare):
                    return ast.unparse(node.test.comparators[0])
    return None
