"""The docs' examples run, and their links lead somewhere."""

import ast
import re

import pytest

from rl_rewards import Reward, load
from scripts.doc_tables import with_tables
from tests.support.commands import run
from tests.support.console import check_transcript
from tests.support.docs import ROOT, delegated_example, examples

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]


# test_install.py follows the tutorial, from a wheel.
@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/tutorial.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "recipes"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    names = {"__name__": "example"}
    for example in examples(page):
        if example.tested_in:
            assert example in run_by(example.tested_in), f"no test there has @runs_example for {page}"
        elif example.language == "python":
            exec(compile(example.code, page, "exec"), names)
        elif example.language == "yaml":
            (tmp_path / "reward.yaml").write_text(example.code)
            assert isinstance(load("reward.yaml"), Reward)
        elif example.language == "console":
            check_transcript(example.code, shell)


def run_by(test_file):
    """The examples of a file's tests. Their fixture fails a test that does not run its own."""
    for node in ast.parse((ROOT / test_file).read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            for decorator in node.decorator_list:
                match decorator:
                    case ast.Call(ast.Name("runs_example"), pages, options):
                        containing = [option.value.value for option in options]
                        yield from (delegated_example(page.value, *containing) for page in pages)


def shell(command):
    return run("bash", "-c", command.replace("rl-rewards ", "python -m rl_rewards "))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page})" not in readme] == []


@pytest.mark.parametrize("page", PAGES)
def test_generated_tables_are_up_to_date(page):
    text = (ROOT / page).read_text()
    assert with_tables(text) == text, "Run: python -m scripts.doc_tables"
