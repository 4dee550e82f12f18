"""The source's shape: imports point down the architecture page's table."""

import ast
import re
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import packages_distributions

import pytest

from tests.support.docs import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in ROOT.glob("rl_rewards/**/*.py")
    if not path.is_relative_to(ROOT / "rl_rewards/starters")  # copied out by `init`, never imported
}


def imports_of(tree):
    """Also those inside a function, under TYPE_CHECKING or through `require`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                assert not level, "imports are absolute"
                yield from (name if (name := f"{module}.{a.name}") in MODULES else module for a in names)
            case ast.Call(ast.Name("require"), [ast.Constant(module), *_]):
                yield module


IMPORTS = {name: set(imports_of(tree)) for name, tree in MODULES.items()}


def canonical(distribution):
    return re.sub(r"[-_.]+", "-", distribution).lower()


def test_a_package_imports_only_from_the_rows_below_it():
    layout = (
        (ROOT / "docs/internals/architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    )
    rows = [re.findall(r"`(\w+)[`.]", cell) for cell in re.findall(r"^\| (`.*?) \|", layout, re.MULTILINE)]
    depth = {package: number for number, row in enumerate(rows) for package in row}
    package = {name: name.split(".")[1] for name in MODULES.keys() - {"rl_rewards", "rl_rewards.__main__"}}
    assert set(depth) == set(package.values())

    upwards = [
        (name, imported)
        for name, own in package.items()
        for imported in IMPORTS[name] & MODULES.keys()
        if package.get(imported) != own and depth.get(package.get(imported), -1) <= depth[own]
    ]
    assert upwards == []


def test_no_modules_import_each_other_in_a_circle():
    # `Reward` calls the core, whose annotations name it in turn. That import never runs.
    reward = "rl_rewards.core.reward"
    running = {
        name: found - {reward} if name.startswith("rl_rewards.core.") else found
        for name, found in IMPORTS.items()
    }
    try:
        TopologicalSorter(running).prepare()
    except CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_there_are_at_most_three_context_variables():
    calls = (node for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, ast.Call))
    assert 0 < sum(ast.unparse(call.func).endswith("ContextVar") for call in calls) <= 3


def test_every_library_that_is_imported_is_declared():
    project = (ROOT / "pyproject.toml").read_text()
    for_users = project[project.index("\ndependencies = ") : project.index("\ndev = ")]
    declared = set(map(canonical, re.findall(r'"([\w.-]+)', for_users)))
    imported = {module.partition(".")[0] for modules in IMPORTS.values() for module in modules}
    installed = packages_distributions()
    undeclared = {
        module
        for module in imported - sys.stdlib_module_names - {"rl_rewards"}
        if declared.isdisjoint(map(canonical, installed.get(module, [module])))
    }
    # Only verl loads the module that imports the first two, and only a row that uses pandas the other.
    assert undeclared == {"verl", "transfer_queue", "pandas"}


def test_forks_are_handled_in_one_place():
    hooked = [name for name, tree in MODULES.items() if "register_at_fork" in ast.unparse(tree)]
    assert hooked == ["rl_rewards.runtime.process"]
