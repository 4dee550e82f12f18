"""The examples in the docs."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^(?:<!-- tested in (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    tested_in: str  # the test file that runs it, if that is not test_docs.py
    language: str
    code: str


def examples(page):
    """The fenced blocks of a page, given by its path from the root or by its name under docs/."""
    path = ROOT / page if (ROOT / page).is_file() else ROOT / "docs" / page
    return [Example(*block) for block in _BLOCK.findall(path.read_text())]


def delegated_example(page, containing=""):
    """The one block of a page that is marked `tested in` and has that text."""
    (found,) = [example for example in examples(page) if example.tested_in and containing in example.code]
    return found


def runs_example(*pages, containing=""):
    """Gives a test the `example` fixture of each page in turn. test_docs.py looks for this decorator."""
    return pytest.mark.parametrize(
        "example", [(page, containing) for page in pages], ids=pages, indirect=True
    )
