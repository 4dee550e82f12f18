"""Where a command's result goes: a table on the terminal, and maybe JSON and a page."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rl_rewards.cli.common import refuse_overwriting, say
from rl_rewards.diagnostics.pages.text import visible
from rl_rewards.errors import UsageError, require

JsonFile = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the whole result; - is standard output.")
]
HtmlFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with plots and examples.")]


class Outputs:
    """Made first, so that no work is done for a result that cannot be written."""

    def __init__(self, *inputs: Path | str, html: Path | None = None, json_file: Path | None = None) -> None:
        self._html, self._json_to_stdout = html, str(json_file) == "-"
        self._json_file = None if self._json_to_stdout else json_file
        self._console = Console(file=sys.stderr if self._json_to_stdout else sys.stdout)
        if html and self._json_file and html.resolve() == self._json_file.resolve():
            raise UsageError("--html and --json name the same file")
        for module in ("matplotlib", "jinja2") if html else ():
            require(module, "report")
        for path in filter(None, (html, self._json_file)):
            refuse_overwriting(path, *inputs)
            _prepare(path)

    def show(self, line: str, style: str | None = None) -> None:
        """As plain text, since it may quote a completion."""
        with suppress(BrokenPipeError, SystemExit):  # rich exits at `| head`, which would lose the files
            self._console.out(visible(line), style=style, highlight=False)

    def write_json(self, result: Any) -> None:
        if self._json_to_stdout:
            print(json.dumps(result, indent=2))
        elif self._json_file:
            self._json_file.write_text(json.dumps(result, indent=2) + "\n")

    def write_page(self, page: str, remark: str = "") -> None:
        assert self._html
        self._html.write_text(page, encoding="utf-8")
        say(f"Wrote {self._html}{remark}.")


def _prepare(path: Path) -> None:
    # `--html *.jsonl`, with the page's name forgotten, would hand over a log.
    if path.suffix.lower() in (".jsonl", ".csv", ".tsv", ".parquet", ".gz", ".yaml", ".yml", ".py"):
        raise UsageError(
            f"{path} is named like data, code or a config, so it will not be written. Choose another name."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write to {path}: it is {'a folder' if path.is_dir() else 'read-only'}")
