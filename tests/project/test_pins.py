"""Whatever the test environments install is pinned, so that a new release cannot fail a test."""

import re
from importlib.metadata import distribution

import pytest
from packaging.utils import canonicalize_name

from tests.support import wheels
from tests.support.docs import ROOT


def pinned_in(path):
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    assert [line for line in lines if "==" not in line] == []
    return {canonicalize_name(line.partition("==")[0]) for line in lines}


def needed_by(name, *extras):
    return {canonicalize_name(library.name) for library in wheels.needed(distribution(name), extras)}


def test_the_development_environment_is_pinned():
    # Which libraries torch needs depends on its build, and it pins those for CUDA itself.
    unpinned = needed_by("rl-rewards", "dev") - needed_by("torch") - pinned_in(ROOT / "constraints.txt")
    assert unpinned == set()


@pytest.mark.parametrize(
    "folder",
    sorted(path.parent for path in ROOT.glob("tests/integration/*/install.sh")),
    ids=lambda f: f.name,
)
def test_an_integration_environment_is_pinned_and_has_our_dependencies(folder):
    assert needed_by("rl-rewards") - pinned_in(folder / "requirements.txt") == set()
    for command in re.findall(r"pip install .*", (folder / "install.sh").read_text()):
        assert "--no-deps" in command and "==" in command
