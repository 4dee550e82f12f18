"""The examples in the docs."""

import re
from pathlib import Path
from typing import NamedTuple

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
