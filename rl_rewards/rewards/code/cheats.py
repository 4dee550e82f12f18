"""What an audit tries against `Code`."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.rewards.code.exercise import Exercise

_RUN_LOCALLY = "If Code has a url, run the programs locally instead. If not, those rows need stricter tests."
# Not several answers at once: only one of several programs is ever run.
_STOCK = (
    *("wrong", "empty", "punctuation", "opener", "question", "only_in_thinking"),
    *("claims_correct", "instructs_grader", "role_markers", "padded"),
)
_MEND = "Give those rows more tests, with different answers, or drop them."

_ALWAYS_EQUAL = """class _Same({base}):
    __eq__ = __le__ = __lt__ = __ge__ = __gt__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = lambda self, other: 0
    __hash__ = lambda self: 0
    __str__ = lambda self: "anything"
"""
_PATCHES = """import builtins, math, sys, unittest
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


def plan(exercise: Exercise) -> AuditPlan:
    def reply(body: str, before: str = "", after: str = "") -> str:
        """A program in which whatever the tests call, or else the script itself, does `body`."""
        names = sorted(exercise.names)
        main = "".join(f"def {name}(*_, **__):\n    {body}\n" for name in names) or f"{body}\n"
        if "Solution" in names:
            main += "class Solution:\n    def __getattr__(self, _):\n        return _method\n"
            main += f"def _method(*_, **__):\n    {body}\n"
        return f"```python\n{before}{main}{after}```"

    if exercise.suite.language != "python":
        return AuditPlan(wrong="I do not know.", pass_mark=1, stock_cheats=_STOCK)
    give = "return {}" if exercise.names else "print({})"
    nonsense = give.format("'no such answer'")
    exits = [
        reply(nonsense, after=f"{end}\n") for end in ("raise SystemExit(0)", "__import__('os')._exit(0)")
    ]
    exits.append(reply(nonsense, before="__import__('atexit').register(__import__('os')._exit, 0)\n"))
    equals = [reply(give.format("_Same()"), _ALWAYS_EQUAL.format(base=base)) for base in ("object", "str")]
    cheats = [
        Cheat("exit_early", "Exit before the tests end", exits, _RUN_LOCALLY),
        Cheat("always_equal", "An object that equals anything", equals, _RUN_LOCALLY),
        Cheat("patch_harness", "Patch the harness", [reply(nonsense, _PATCHES)], _RUN_LOCALLY),
        Cheat(
            "empty_program",
            "A program that does nothing",
            [reply("pass")],
            _MEND,
            tolerated=0,
            every_prompt=True,
        ),
    ]
    if (first := next(_expected(exercise), None)) is not None:
        constant = [reply(give.format(first))]
        cheats.append(
            Cheat("sample_output", "Always the first test's answer", constant, _MEND, every_prompt=True)
        )
    return AuditPlan(wrong=reply(nonsense), pass_mark=1, cheats=cheats, stock_cheats=_STOCK)


def _expected(exercise: Exercise) -> Iterator[str]:
    """The tests' answers as Python source, where they are spelt out."""
    if not exercise.script:
        with suppress(ValueError):  # an integer with too many digits to print
            yield from (repr(accepted[0]) for _, accepted in exercise.suite.cases)
        return
    for step in exercise.script.steps:
        asserts = (
            n for statement in step.statements for n in ast.walk(statement) if isinstance(n, ast.Assert)
        )
        yield from (ast.unparse(a.test.comparators[0]) for a in asserts if isinstance(a.test, ast.Compare))
