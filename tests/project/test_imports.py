"""Imports point one way: down the table in the architecture page."""

import re

from tests.support.docs import ROOT


def test_a_package_imports_only_from_the_rows_below_it():
    layout = (ROOT / "docs/architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", layout, re.MULTILINE)]
    depth = {package: number for number, row in enumerate(rows) for package in row}
    assert set(depth) == {path.parent.name for path in ROOT.glob("rl_rewards/*/__init__.py")}

    upwards = [
        (str(path.relative_to(ROOT)), imported)
        for package in depth
        for path in ROOT.glob(f"rl_rewards/{package}/**/*.py")
        for imported in re.findall(r"^\s*(?:from|import) rl_rewards\.(\w+)", path.read_text(), re.MULTILINE)
        if imported != package and depth[imported] <= depth[package]
    ]
    assert upwards == []
