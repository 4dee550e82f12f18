"""What tests that are Python source need of the sandbox, and the rows that it must refuse.

A right program must never score 0 for want of something that the sandbox lacks. So the row's own code, its
tests and its prompt's, decides here whether it can be used. The program has no say.
"""

import ast
import re
from dataclasses import dataclass

from rl_rewards.rewards.code.stored_tests import BadTests

# Each feature costs something, so it is turned on only for tests that have one of its words.
_FEATURE_WORDS = {
    "mock": r"mock",
    "unittest": r"unittest",
    "warnings": r"[Ww]arn",
    "logging": r"logging|caplog|assert(?:No)?Logs",
    "seed": r"seed\(|set_?state\(",
    "StopIteration": r"StopIteration",
}
# A row that imports one of these needs it to work, unless each test replaces it with a mock.
_MODULES = {
    "start processes": ("subprocess", "multiprocessing", "psutil"),
    "use the network": ("socket", "socketserver", "http.server"),
}
_PATCHING_LIBRARIES = (
    "freezegun",
    "time_machine",
    "responses",
    "requests_mock",
    "pyfakefs",
    "moto",
    "httpretty",
)
# The program is a module in another process. It has no file, and its frames and memory cannot be seen.
_INTROSPECTION = re.compile(
    r"\b(?:importlib\.reload|reload\(solution|runpy|inspect\.getsource|tracemalloc|weakref|sys\.modules)\b"
    r"|\bsolution\.py\b|\bsys\.path\b(?!\.append|\.insert)|\bmatplotlib\.backends\b"
)
_FILE_METADATA = re.compile(r"\b(?:l?chmod|utime|symlink|symlink_to|st_mode)\b|/tmp\b")


@dataclass(frozen=True)
class Needs:
    features: list[str]
    asserting_lines: list[int]  # These lines are in a `with` block that checks something.
    submodules: list[str]  # The tests may reach these through their packages, without importing them.
    bubblewrap_for: str  # This is something in the tests that does not work under Landlock, or else "".


def read_needs(tests: list[ast.AST], source: str, prompt_statements: list[ast.stmt]) -> Needs:
    """`tests` are all the nodes of the tests' `source`. Raise `BadTests` if they cannot run here."""
    imported = _imported_modules([*tests, *prompt_statements])
    for action, modules in _MODULES.items():
        for module in imported.intersection(modules):
            if not _every_test_patches(module, tests):
                raise BadTests(f"the row imports {module}, but a program in the sandbox cannot {action}")
    if found := re.search(r"\bos\.(?:system|popen|fork)\(", source):
        raise BadTests(f"they call {found[0]}), but a test in the sandbox cannot start processes")
    for module in imported.intersection(_PATCHING_LIBRARIES):
        raise BadTests(
            f"they use {module}, whose patches do not reach the program. Those of unittest.mock do"
        )
    if found := _INTROSPECTION.search(source):
        raise BadTests(f"they use {found[0]}, which cannot see into the program's process")
    if "inspect" in _imported_modules(list(prompt_statements)):
        raise BadTests("the prompt imports inspect, but a program cannot see into the tests' functions")

    features = [name for name, words in _FEATURE_WORDS.items() if re.search(words, source)]
    blocks = [node for node in tests if isinstance(node, ast.With | ast.AsyncWith) and _checks(node)]
    lines = {line for block in blocks for line in range(block.lineno, (block.end_lineno or 0) + 1)}
    metadata = _FILE_METADATA.search(source)
    return Needs(
        features, sorted(lines), _submodules(tests, prompt_statements), metadata[0] if metadata else ""
    )


def watch_assignments(tests: list[ast.AST]) -> None:
    """Rewrite `os.sep = x` as `_watched_(os, "sep").sep = x`, so that the program gets the patch too."""
    imported = {node.asname or node.name.partition(".")[0] for node in tests if isinstance(node, ast.alias)}
    targets = [
        node for node in tests if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
    ]
    for target in targets:
        if ast.unparse(target).partition(".")[0] in imported:
            watch = ast.Call(ast.Name("_watched_", ast.Load()), [target.value, ast.Constant(target.attr)], [])
            target.value = ast.fix_missing_locations(ast.copy_location(watch, target))


def _every_test_patches(module: str, tests: list[ast.AST]) -> bool:
    """A patch counts if it is in the test itself, on its class, or in a function that sets the tests up."""
    patch = re.compile(rf"(?:patch(?:\.object)?|setattr)\('?[\w.]*\b{re.escape(module)}\b")
    functions = [node for node in tests if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    cases = [function for function in functions if function.name.startswith("test")]
    shared: list[ast.AST] = [function for function in functions if function not in cases]
    shared += [mark for node in tests if isinstance(node, ast.ClassDef) for mark in node.decorator_list]
    if any(patch.search(ast.unparse(node)) for node in shared):
        return True
    return bool(cases) and all(patch.search(ast.unparse(case)) for case in cases)


def _imported_modules(nodes: list[ast.AST]) -> set[str]:
    """Return the modules that the nodes import, and their top-level packages."""
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    return names | {name.partition(".")[0] for name in names}


def _submodules(tests: list[ast.AST], prompt_statements: list[ast.stmt]) -> list[str]:
    """In one process, the program's `import a.b` would let a test that imports only `a` use `a.b`."""
    aliases = [
        alias for node in (*prompt_statements, *tests) if isinstance(node, ast.Import) for alias in node.names
    ]
    packages = {alias.asname: alias.name for alias in aliases if alias.asname}
    packages |= {(name := alias.name.partition(".")[0]): name for alias in aliases if not alias.asname}
    packages.pop("solution", None)
    attributes = (node for node in tests if isinstance(node, ast.Attribute))
    uses = {(getattr(node.value, "id", ""), node.attr) for node in attributes}
    return sorted(f"{packages[name]}.{attribute}" for name, attribute in uses if name in packages)


def _checks(block: ast.AST) -> bool:
    calls = (node.func for node in ast.walk(block) if isinstance(node, ast.Call))
    return any(isinstance(node, ast.Assert) for node in ast.walk(block)) or any(
        getattr(function, "attr", "").startswith("assert") for function in calls
    )
