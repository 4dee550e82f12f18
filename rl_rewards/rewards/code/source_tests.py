"""Analysing tests that are Python source: their steps, and which of their names come from the program.

A program must not be able to replace a name that the tests rely on, such as `abs` or `math`. So each name
that the tests use without defining it is either trusted, or taken from the program.
"""

import ast
import builtins
import math
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rl_rewards.rewards.code.formats import Suite
from rl_rewards.rewards.code.inside.preload import STAR_IMPORTED, TEST_HELPERS, preloaded_names, star_import
from rl_rewards.rewards.code.needs import Needs, read_needs, watch_assignments
from rl_rewards.rewards.code.prompt_code import DEFINITIONS, PromptCode, compiles, is_future_import
from rl_rewards.rewards.code.stored_tests import BadTests, parse_statements
from rl_rewards.rewards.code.text import dedent

_BUILTINS = frozenset(vars(builtins)) | {"__file__"}
_PURE_BUILTINS = "abs all any bool dict float int len list max min range round set sorted str sum tuple"
_IMPURE_BUILTINS = _BUILTINS.difference(_PURE_BUILTINS.split())
_MATH_NAMES = frozenset(name for name in vars(math) if not name.startswith("_"))

# These tables give the import statement for a name that a test uses without importing it.
_HELPER_IMPORTS = {
    name: f"from {module} import {name}" for module, names in TEST_HELPERS.items() for name in names
}
_MODULE_IMPORTS = {name: f"import {name}" for name in (*sys.stdlib_module_names, "numpy", "pytest")}
_MODULE_IMPORTS |= {"np": "import numpy as np", "pd": "import pandas as pd"}
_MODULE_IMPORTS["plt"] = "import matplotlib.pyplot as plt"

_CHECK_CALL = re.compile(r"^check\((\w+)\)\s*\Z", re.MULTILINE)
# Matches the name in `patch("__main__.requests.get")` and in `patch(__name__ + ".open")`.
_OWN_NAME_IN_PATCH = re.compile(r"""(?:__main__|__name__\}|__name__ ?\+ ?["'])\.(\w+)""")
# Matches "unittest.main(" and "sys.exit(pytest.main(".
_RUNNER_CALL = re.compile(r"(?:(?:sys\.)?exit\()?(?:unittest|pytest)\.main\(")


@dataclass(frozen=True)
class Step:
    statements: list[ast.stmt]
    check: ast.stmt | None  # A step that checks nothing is not a test. It sets up the tests that follow.


@dataclass(frozen=True)
class Script:
    steps: list[Step]
    helpers: list[ast.stmt]  # These define the trusted names that are not built-ins.
    required_names: frozenset[str]  # The program must define these names.
    program_names: frozenset[str]  # The tests take these names from the program, if it has them.
    side_effect_free: bool  # The tests cannot read or change anything but their own variables.
    needs: Needs
    # Tests that follow the program in one file lend it their imports. This has the statement for each name.
    imports: dict[str, str]


def checked_name(suite: Suite) -> str:
    """Return `f` if the tests end in `check(f)` and leave it to the program, as HumanEval-X's do."""
    source = "\n".join(suite.sources)
    call = _CHECK_CALL.search(source)
    if not call or not call[1].isidentifier() or "def check(" not in source:
        return ""
    is_own = re.search(rf"^(?:def |class )?{call[1]} *[=(:]", source[: call.start()], re.MULTILINE)
    return "" if is_own else call[1]


def read_script(suite: Suite, prompt: PromptCode) -> Script:
    source = "\n".join([suite.setup, *suite.sources])
    steps = _read_steps(suite)
    statements = [statement for step in steps for statement in step.statements]
    nodes = _code_nodes(statements)
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    undefined = used - set(_bound_names(nodes))

    # The trusted names are the built-ins, the usual imports and the prompt's helpers.
    imports = _missing_imports(undefined, nodes)
    entry_point = set(re.findall(r"^\w+", suite.function))  # This set holds one name or none.
    # Without an entry point, a function in the prompt may be the very one that the policy is to fix.
    prompt_helpers = prompt.helpers(excluded=entry_point) if entry_point else []
    from_prompt = used & {name for statement in prompt_helpers for name in top_level_names(statement)}
    if from_prompt:  # A name that the tests bind only inside a function is still the prompt's elsewhere.
        from_prompt -= {name for statement in statements for name in top_level_names(statement)}
    trusted = (_BUILTINS | imports.keys() | from_prompt) - entry_point

    required = (undefined - trusted) | entry_point | _names_imported_from_solution(nodes)
    if entry_point and "import *" not in source:
        _check_the_prompt_asks_for(undefined - trusted - entry_point, prompt)
    # The prompt may ask for a function that has the name of a built-in, such as `sum`.
    required |= (prompt.functions & trusted) - from_prompt
    if not required and not any(map(_imports_solution_module, nodes)):
        # Only the asserts can show which built-in's name the tested function has.
        required = undefined & set(_innermost_calls(nodes))
        if not required:
            raise BadTests("they never call the program. A check function needs an entry_point.")

    helpers = parse_statements("\n".join(sorted(imports.values())))
    if from_prompt:
        # If a statement that the tests need fails, the row is at fault, and the failure must show.
        needed = _needed_statements(prompt_helpers, from_prompt)
        future_imports = [line for line in prompt_helpers if is_future_import(line) and compiles(line)]
        helpers = [*future_imports, *helpers, *(line for line in prompt_helpers if line in needed)]
    side_effect_free = (
        suite.kind == "asserts"
        and not from_prompt
        and imports.keys() <= {"math"}
        and used.isdisjoint(_IMPURE_BUILTINS - required)
        and all(map(_is_side_effect_free, nodes))
    )
    needs = read_needs(nodes, source, prompt.statements)
    watch_assignments(nodes)
    program_names = ((used | set(_OWN_NAME_IN_PATCH.findall(source))) - trusted) | required
    lent = _import_statements(statements)
    return Script(
        steps, helpers, frozenset(required), frozenset(program_names), side_effect_free, needs, lent
    )


def _code_nodes(statements: list[ast.stmt]) -> list[ast.AST]:
    """Do as `ast.walk`, but leave out plain data, of which long tests mostly consist."""
    nodes: list[ast.AST] = list(statements)
    for node in nodes:  # The list grows as it is read.
        children = node.elts if type(node) is ast.List else ast.iter_child_nodes(node)
        nodes += [child for child in children if type(child) not in (ast.Constant, ast.Load)]
    return nodes


def _import_statements(statements: list[ast.stmt]) -> dict[str, str]:
    imports = [statement for statement in statements if isinstance(statement, ast.Import | ast.ImportFrom)]
    sources = {name: ast.unparse(statement) for statement in imports for name in top_level_names(statement)}
    return {} if any(re.search(r"\bsolution\b", source) for source in sources.values()) else sources


def _check_the_prompt_asks_for(names: set[str], prompt: PromptCode) -> None:
    """A policy cannot know to define a name that only the tests mention."""
    unknown = sorted(names - set(re.findall(r"\w+", prompt.text)) - preloaded_names().keys())
    if unknown:
        raise BadTests(
            f"they use '{unknown[0]}', which neither they nor the prompt define. "
            "Put its definition in test_setup_code"
        )


# Splitting the tests into steps


def _read_steps(suite: Suite) -> list[Step]:
    setup = parse_statements(suite.setup)
    sources = [parse_statements(dedent(source)) for source in suite.sources]
    statements = [statement for source in sources for statement in source]
    if suite.kind == "pytest":
        # A file that starts a test runner outside a main guard would exit before pytest collects its tests.
        kept = [statement for statement in statements if not _starts_runner(statement)]
        return [Step([*setup, *kept], check=None)]

    # In a list of sources, each source is a step. In a single script, each statement is a step.
    rewritten = _inline_check_function(statements, suite.function)
    if rewritten is statements and len(sources) > 1:
        groups = sources
    else:
        groups = [[statement] for statement in rewritten]
    asserting_functions = {
        statement.name
        for statement in rewritten
        if isinstance(statement, DEFINITIONS) and _asserts_something(statement, set())
    }
    steps = [Step(group, _first_check(group, asserting_functions)) for group in groups if group]

    test_positions = [position for position, step in enumerate(steps) if step.check]
    if not test_positions:
        raise BadTests("they assert nothing")
    # Whatever follows the last test becomes part of that test, so that a failure there counts.
    last = test_positions[-1]
    last_statements = [statement for step in steps[last:] for statement in step.statements]
    return [Step(setup, check=None), *steps[:last], Step(last_statements, steps[last].check)]


def _starts_runner(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and bool(_RUNNER_CALL.match(ast.unparse(statement)))


def _inline_check_function(statements: list[ast.stmt], entry_point: str) -> list[ast.stmt]:
    """Replace the call of HumanEval's `check(candidate)` with its body, so that each assert is a test.

    If the tests never call `check`, the call is added first. Where inlining could change what the tests
    do, the call stays. If nothing changes, the same list is returned.
    """
    functions = [statement for statement in statements if isinstance(statement, ast.FunctionDef)]
    check = next((function for function in functions if function.name == "check"), None)
    if not check or len(check.args.args) != 1:
        return statements
    others = [statement for statement in statements if statement is not check]
    callers = [statement for statement in others if "check" in _called_names(statement)]
    if not callers:
        if not entry_point:
            raise BadTests("they define a check function, but no entry_point says what to give it")
        check.name = "_check"  # The entry point may be named `check` too.
        callers = parse_statements(f"_check({entry_point})")
        statements = [*statements, *callers]

    last = statements[-1]
    if callers != [last] or not isinstance(last, ast.Expr):
        return statements
    call = last.value
    if not isinstance(call, ast.Call) or len(call.args) != 1 or getattr(call.func, "id", None) != check.name:
        return statements
    if _needs_a_function(check):
        return statements
    before_call = [statement for statement in statements[:-1] if statement is not check]
    assignment = parse_statements(f"{check.args.args[0].arg} = {ast.unparse(call.args[0])}")
    return [*before_call, *assignment, *check.body]


def _needs_a_function(node: ast.AST, is_nested: bool = False) -> bool:
    """Tell whether a body has a `return` of its own or any `nonlocal`. Neither works at the top level."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Nonlocal) or (isinstance(child, ast.Return) and not is_nested):
            return True
        has_statements = not isinstance(child, ast.expr | ast.Assert)
        if has_statements and _needs_a_function(child, is_nested or isinstance(child, DEFINITIONS)):
            return True
    return False


def _first_check(statements: list[ast.stmt], asserting_functions: set[str]) -> ast.stmt | None:
    """Return the first statement that asserts something, or None if none does."""
    for statement in statements:
        if not isinstance(statement, DEFINITIONS) and _asserts_something(statement, asserting_functions):
            return statement
    return None


def _asserts_something(statement: ast.stmt, asserting_functions: set[str]) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.Raise):
            return True
        if isinstance(node, ast.Assert):
            always_passes = isinstance(node.test, ast.Constant) and node.test.value
            if not always_passes:
                return True
        if isinstance(node, ast.Call):
            name = node.func.id if isinstance(node.func, ast.Name) else getattr(node.func, "attr", "")
            if name in asserting_functions or name.startswith("assert") or name == "raises":
                return True
    return False


# Finding where the tests' names come from


def _missing_imports(undefined: set[str], nodes: list[ast.AST]) -> dict[str, str]:
    """Return the import statement for each undefined name that is a known helper or module."""
    imports = {name: _HELPER_IMPORTS[name] for name in undefined & _HELPER_IMPORTS.keys()}
    for node in nodes:
        # A name counts as a module only before a dot. Otherwise it may be the program's function.
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            name = node.value.id
            if name in undefined and name in _MODULE_IMPORTS:
                imports[name] = _MODULE_IMPORTS[name]
    return imports


def _needed_statements(statements: list[ast.stmt], names: set[str]) -> set[ast.stmt]:
    """Return the statements that define `names`, and the statements that those depend on in turn."""
    wanted = names | {"*"}  # A star import may define any name.
    needed: set[ast.stmt] = set()
    while True:
        count = len(needed)
        for statement in statements:
            defined = set(top_level_names(statement))
            # A statement such as `TABLE[0] = 1` defines no name, but may change any object.
            if defined & wanted or not defined:
                needed.add(statement)
                wanted.update(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
        if len(needed) == count:
            return needed


def top_level_names(statement: ast.stmt) -> Iterable[str]:
    """Return the global names that a top-level statement defines."""
    if isinstance(statement, DEFINITIONS):
        return [statement.name]
    return _bound_names(ast.walk(statement))


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield every name that the nodes assign, import or define, in any scope."""
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) and node.name:
            yield node.name
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*" and node.module in STAR_IMPORTED:
            yield from star_import(node.module)


def _names_imported_from_solution(nodes: list[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            names.update(alias.name for alias in node.names)
    return names - {"*"}


def _imports_solution_module(node: ast.AST) -> bool:
    return isinstance(node, ast.Import) and any(alias.name == "solution" for alias in node.names)


def _innermost_calls(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the function that gets each assert's input. In `abs(sum(1, 2) - 3) < 1`, that is `sum`."""
    for node in nodes:
        if isinstance(node, ast.Assert):
            tested = node.test.left if isinstance(node.test, ast.Compare) else node.test
            yield from _called_names(tested)[-1:]


def _called_names(tree: ast.AST) -> list[str]:
    """Return the names of the functions that the tree calls, the outermost first."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call.func.id for call in calls if isinstance(call.func, ast.Name)]


def _is_side_effect_free(node: ast.AST) -> bool:
    """Return whether a node is of a kind that cannot reach beyond the tests' variables and `math`."""
    if isinstance(node, ast.Attribute):
        return isinstance(node.ctx, ast.Load) and node.attr in _MATH_NAMES
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names] == ["math"]
    if isinstance(node, ast.Name):
        return not node.id.startswith("__")
    if isinstance(node, ast.stmt):
        return isinstance(node, ast.Assert | ast.Assign | ast.Expr | ast.For | ast.If | ast.Pass)
    return True
