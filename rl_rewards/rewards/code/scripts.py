"""Tests that are source code: their steps, and which of their names are the program's to define."""

import ast
import builtins
import math
import re
import sys
import textwrap
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType

from rl_rewards.rewards.code.inside.preload import STARRED, TEST_HELPERS, star_import
from rl_rewards.rewards.code.suites import BadTests, Suite
from rl_rewards.runtime.parsing import parse_python

_FILE = "<tests>"
warnings.filterwarnings("ignore", module=_FILE)  # of a row's bad escapes and the like

_BUILTINS = frozenset(vars(builtins)) | {"__file__"}
_IMPORTS = {name: f"from {module} import {name}" for module, names in TEST_HELPERS.items() for name in names}
_MODULES = {name: f"import {name}" for name in (*sys.stdlib_module_names, "numpy", "pytest")}
_MODULES |= {"np": "import numpy as np"}
_MATH = frozenset(name for name in vars(math) if not name.startswith("_"))
_HARMLESS = "abs all any bool dict float int len list max min range round set sorted str sum tuple"
_UNSAFE_BUILTINS = _BUILTINS.difference(_HARMLESS.split())
_RUNNER = re.compile(r"(?:(?:sys\.)?exit\()?(?:unittest|pytest)\.main\(")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Step:
    statements: list[ast.stmt]
    label: str | None  # None if it only prepares for the tests after it


@dataclass(frozen=True)
class Script:
    steps: list[Step]
    helpers: list[ast.stmt]  # what the tests use without defining it, and must not get from the program
    required: frozenset[str]  # the program must define these
    names: frozenset[str]  # these come from the program, if it has them
    inert: bool  # running it cannot read or change anything beyond its own variables


def parse(source: str) -> list[ast.stmt]:
    try:
        return parse_python(source, _FILE).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"they are neither JSON nor Python ({error})") from None


def compiled(statements: list[ast.stmt]) -> CodeType:
    try:
        return compile(ast.Module(statements, []), _FILE, "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"they are not valid Python ({error})") from None


def prompt_definitions(code: str, without: Collection[str]) -> list[ast.stmt]:
    """The prompt's imports and finished helpers."""
    return [s for s in _parse_prompt(code) if _is_helper(s) and getattr(s, "name", None) not in without]


def _parse_prompt(code: str) -> list[ast.stmt]:
    for ending in ("", "\n    pass", "\n        pass"):  # it may stop at a signature
        with suppress(BadTests):
            return parse(code.rstrip() + ending)
    return []


def ignore_failures(statements: list[ast.stmt], essential: Collection[ast.stmt] = ()) -> list[ast.stmt]:
    """Wrap each statement in its own `try`, so that one that raises does not stop the later ones.

    The `essential` statements are left to raise. Any other statement that does not compile is dropped.
    """
    future_imports, others = [], []
    for statement in statements:
        if statement not in essential:
            try:
                compiled([statement])
            except BadTests:
                continue
        if _is_future_import(statement):
            future_imports.append(statement)  # Python allows these only at the top, outside any block.
        elif statement in essential:
            others.append(statement)
        else:
            handler = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [ast.Pass()])
            others.append(ast.fix_missing_locations(ast.Try([statement], [handler], [], [])))
    return [*future_imports, *others]


def ignore_failures_before_last_definition(code: str) -> str:
    """Rewrite the prompt's code so that the definition which a reply continues is always reached."""
    statements = _parse_prompt(code)
    definitions = [statement for statement in statements if isinstance(statement, _DEFINITIONS)]
    if not definitions or definitions[-1] is statements[0]:
        return code
    last = definitions[-1]
    earlier = ignore_failures(statements[: statements.index(last)])
    # The earlier statements are folded into one line, so that the reply's line numbers stay the same.
    first_line = [ast.unparse(statement) for statement in earlier if _is_future_import(statement)]
    source = "\n".join(map(ast.unparse, earlier))
    first_line.append(f"exec({source!r})")
    start = min(node.lineno for node in (last, *last.decorator_list)) - 1
    lines = re.split(r"\r\n?|\n", code)
    return "; ".join(first_line) + "\n" * start + "\n".join(lines[start:])


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _needed_statements(statements: list[ast.stmt], names: set[str]) -> set[ast.stmt]:
    """Return the statements that define `names`, and the statements that those depend on in turn."""
    wanted = names | {"*"}  # A star import may define any name.
    needed: set[ast.stmt] = set()
    while True:
        count = len(needed)
        for statement in statements:
            defined = set(_bound_at_top(statement))
            # A statement such as `TABLE[0] = 1` defines no name, but may change any object.
            if defined & wanted or not defined:
                needed.add(statement)
                wanted.update(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
        if len(needed) == count:
            return needed


def _is_helper(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        return statement.name != "Solution" and any(map(_is_helper, statement.body))
    if isinstance(statement, ast.FunctionDef):
        return not all(isinstance(getattr(s, "value", s), ast.Constant | ast.Pass) for s in statement.body)
    if isinstance(statement, ast.Assign):
        return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return isinstance(statement, ast.Import | ast.ImportFrom)


def read_script(suite: Suite, prompt_code: str) -> Script:
    setup = parse(suite.setup)
    entries = [parse(textwrap.dedent(source)) for source in suite.sources]
    if suite.kind == "pytest":
        steps = [Step([*setup, *(s for entry in entries for s in entry if not _starts_a_runner(s))], None)]
    else:
        steps = [Step(setup, None), *_steps(entries, suite.function)]
    nodes = [node for step in steps for statement in step.statements for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    free = used - set(_bound(nodes))

    imports = {name: _IMPORTS[name] for name in free & _IMPORTS.keys()}
    owners = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
    imports |= {name: _MODULES[name] for name in free & owners & _MODULES.keys()}
    targets = set(re.findall(r"^\w+", suite.function))
    # Without an entry point, a function in the prompt may be the very one that is to be mended.
    given = prompt_definitions(prompt_code, targets) if targets else []
    provided = {name for statement in given for name in _bound_at_top(statement)} & free
    trusted = (_BUILTINS | imports.keys() | provided) - targets
    imported = {alias.name for node in nodes if _imports_solution(node) for alias in node.names}  # type: ignore[attr-defined]
    targets |= trusted & set(re.findall(r"^def (\w+)", prompt_code, re.MULTILINE)) - provided
    if not (free - trusted or targets or imported - {"*"} or any(map(_imports_module, nodes))):
        targets = set(_innermost_calls(nodes)) & free  # a function named like a built-in, such as sum
    required = (free - trusted) | targets | (imported - {"*"})
    if not required and not any(map(_imports_module, nodes)):
        raise BadTests("they never call the program. A check function needs an entry_point.")
    helpers = parse("\n".join(sorted(imports.values())))
    if provided:
        # If a statement that the tests need fails, the row is at fault, and the failure must show.
        essential = {*helpers, *_needed_statements(given, provided)}
        helpers = ignore_failures([*helpers, *given], essential)
    inert = suite.kind == "asserts" and not provided and imports.keys() <= {"math"}
    inert = inert and used.isdisjoint(_UNSAFE_BUILTINS - required) and all(map(_is_inert, nodes))
    return Script(steps, helpers, frozenset(required), frozenset((used - trusted) | required), inert)


def _starts_a_runner(statement: ast.stmt) -> bool:
    """A test file may do so with no main guard, and would then exit before its tests are collected."""
    return isinstance(statement, ast.Expr) and bool(_RUNNER.match(ast.unparse(statement)))


def _is_inert(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return isinstance(node.ctx, ast.Load) and node.attr in _MATH
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names] == ["math"]
    if isinstance(node, ast.Name):
        return not node.id.startswith("__")
    if isinstance(node, ast.stmt):
        return isinstance(node, ast.Assert | ast.Assign | ast.Expr | ast.For | ast.If | ast.Pass)
    return True


def _steps(entries: list[list[ast.stmt]], entry_point: str) -> list[Step]:
    """In a list, each entry that asserts is a test. In one script, each such statement is."""
    statements = [statement for entry in entries for statement in entry]
    opened = _with_check_opened(statements, entry_point)
    groups = entries if len(entries) > 1 and opened is statements else [[s] for s in opened]
    checking = {s.name for s in opened if isinstance(s, _DEFINITIONS) and _checks(s, set())}
    steps = [Step(group, _label(group, checking)) for group in groups if group]
    if not any(step.label for step in steps):
        raise BadTests("they assert nothing")
    if not steps[-1].label:  # so that a failure in what follows the last test counts against it
        last = max(place for place, step in enumerate(steps) if step.label)
        steps[last:] = [Step([s for step in steps[last:] for s in step.statements], steps[last].label)]
    return steps


def _label(statements: list[ast.stmt], checking: set[str]) -> str | None:
    tests = (s for s in statements if not isinstance(s, _DEFINITIONS) and _checks(s, checking))
    return next((ast.unparse(test).partition("\n")[0] for test in tests), None)


def _checks(statement: ast.stmt, checking: set[str]) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and not _is_true(node.test)):
            return True
        if isinstance(node, ast.Call):
            name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
            if name in checking or name.startswith("assert") or name == "raises":
                return True
    return False


def _is_true(test: ast.expr) -> bool:
    return isinstance(test, ast.Constant) and bool(test.value)


def _with_check_opened(statements: list[ast.stmt], entry_point: str) -> list[ast.stmt]:
    """HumanEval's `check(candidate)`, with its body in place of the call so that each assert counts."""
    check = next((s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "check"), None)
    if not check or len(check.args.args) != 1:
        return statements
    calls = [s for s in statements if s is not check and "check" in _called(s)]
    if not calls and not entry_point:
        raise BadTests("they define a check function, but no entry_point says what to give it")
    if not calls:  # by another name, in case the entry point is called check too
        check.name = "_check"
        calls = parse(f"_check({entry_point})")
        statements = [*statements, *calls]
    call = getattr(calls[0], "value", None)
    leaves = any(isinstance(node, ast.Nonlocal) for node in ast.walk(check)) or _returns(check)
    if leaves or calls != statements[-1:] or not isinstance(call, ast.Call) or len(call.args) != 1:
        return statements
    if not isinstance(calls[0], ast.Expr) or getattr(call.func, "id", None) != check.name:
        return statements
    binding = parse(f"{check.args.args[0].arg} = {ast.unparse(call.args[0])}")
    return [*(s for s in statements[:-1] if s is not check), *binding, *check.body]


def _returns(scope: ast.AST) -> bool:
    inner = (node for node in ast.iter_child_nodes(scope) if not isinstance(node, (*_DEFINITIONS, ast.expr)))
    return any(isinstance(node, ast.Return) or _returns(node) for node in inner)


def _bound(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler)) and node.name:
            yield node.name
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*" and node.module in STARRED:
            yield from star_import(node.module)


def _bound_at_top(statement: ast.stmt) -> Iterable[str]:
    return [statement.name] if isinstance(statement, _DEFINITIONS) else _bound(ast.walk(statement))


def _imports_solution(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "solution"


def _imports_module(node: ast.AST) -> bool:
    return isinstance(node, ast.Import) and any(alias.name == "solution" for alias in node.names)


def _innermost_calls(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """In each assert, the function that is given the test's input, as `sum` in `abs(sum(1, 2) - 3) < 1`."""
    for node in nodes:
        if isinstance(node, ast.Assert):
            side = node.test.left if isinstance(node.test, ast.Compare) else node.test
            yield from _called(side)[-1:]


def _called(tree: ast.AST) -> list[str]:
    """Outermost first."""
    return [n.func.id for n in ast.walk(tree) if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)]
