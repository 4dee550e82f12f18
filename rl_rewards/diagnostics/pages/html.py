"""Writing a page: one file, with no script and nothing to fetch."""

import os
from pathlib import Path
from typing import Any

from rl_rewards.diagnostics.pages.text import number, percent, plural, visible
from rl_rewards.errors import UsageError, require


def prepare_page(path: Path) -> None:
    """For a command to call first, so that no work is done for a page that cannot be written."""
    for module in ("matplotlib", "jinja2"):
        require(module, "report")
    prepare_output(path)


def prepare_output(path: Path) -> None:
    # `--html *.jsonl`, with the page's name forgotten, would hand over a log.
    if path.suffix.lower() in (".jsonl", ".csv", ".tsv", ".parquet", ".gz", ".yaml", ".yml"):
        raise UsageError(
            f"{path} is named like data or a config, so it will not be written. Choose another name."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write to {path}: it is {'a folder' if path.is_dir() else 'read-only'}")


def render(template: str, **values: Any) -> str:
    jinja2 = require("jinja2", "report")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, percent=percent, plural=plural)
    return visible(environment.get_template(template).render(values))
