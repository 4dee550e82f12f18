"""The docs' examples run, and their links lead somewhere."""

import ast
import json
import re

import pytest

import rl_rewards
import rl_rewards.trainers
from rl_rewards import Reward, load
from rl_rewards.cli.main import app
from rl_rewards.config.kinds import KINDS
from scripts.doc_tables import TABLE, settings_table, with_tables
from tests.support.commands import run
from tests.support.console import check_transcript
from tests.support.docs import ROOT, delegated_example, examples

PAGES = ["README.md", "CONTRIBUTING.md"]
PAGES += sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))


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


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_every_page_is_within_three_clicks_of_the_readme():
    reached = {ROOT / "README.md"}
    for _ in range(3):
        for page in list(reached):
            links = re.findall(r"\]\((?!http)([^)#\s]+\.md)", page.read_text())
            reached |= {(page.parent / link).resolve() for link in links}
    assert [page for page in PAGES if ROOT / page not in reached] == []


def test_every_setting_and_flag_has_its_generated_table():
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    described = {name for _, name in TABLE.findall(manual)}
    rewards = {name for _, name in KINDS.values() if name in rl_rewards.__all__}
    with_settings = {name for name in rewards if settings_table(name).count("\n") > 1}
    commands = {command.callback.__name__ for command in app.registered_commands}
    assert {*with_settings, *rl_rewards.trainers.__all__, *commands} - described == set()


@pytest.mark.slow
def test_the_site_builds_with_no_broken_link_and_can_be_searched(tmp_path):
    run(ROOT / "scripts/build_site.sh", tmp_path, check=True)
    index = json.loads((tmp_path / "build/site/search/search_index.json").read_text())
    guides = " ".join(
        f"{entry['title']} {entry['text']}" for entry in index["docs"] if "guides/" in entry["location"]
    )
    terms = ["multi-turn", "agent", "gdpo", "wandb", "ensemble", "environment_factory"]
    assert [term for term in terms if term not in guides.lower()] == []


@pytest.mark.parametrize("page", PAGES)
def test_generated_tables_are_up_to_date(page):
    text = (ROOT / page).read_text()
    assert with_tables(text) == text, "Run: python -m scripts.doc_tables"
