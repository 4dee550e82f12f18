"""Writing a command's result: as a table on the terminal and, if asked, as JSON and as a page."""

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


_INPUT_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet", ".gz", ".yaml", ".yml", ".py")


class Outputs:
    """The places that a result goes to. A command makes this first, so a bad path is refused at once."""

    def __init__(self, *inputs: Path | str, html: Path | None = None, json_file: Path | None = None) -> None:
        self._html = html
        self._json_to_stdout = str(json_file) == "-"
        self._json_file = None if self._json_to_stdout else json_file
        self._console = Console(file=sys.stderr if self._json_to_stdout else sys.stdout)

        if html and self._json_file and html.resolve() == self._json_file.resolve():
            raise UsageError("--html and --json name the same file")
        if html:
            require("matplotlib", "report")
            require("jinja2", "report")
        for path in (html, self._json_file):
            if path is not None:
                refuse_overwriting(path, *inputs)
                _prepare_for_writing(path)

    def show(self, line: str, style: str | None = None) -> None:
        """Print a line of the result. It may quote a completion, so nothing in it is taken for markup."""
        # Rich exits when a pipe closes, as with `| head`, but the files must still be written.
        with suppress(BrokenPipeError, SystemExit):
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


def _prepare_for_writing(path: Path) -> None:
    """Make the file's folder, and raise if the file cannot or should not be written."""
    # A user who forgets the page's name and types `--html *.jsonl` would overwrite the first log.
    if path.suffix.lower() in _INPUT_SUFFIXES:
        raise UsageError(
            f"{path} is named like data, code or a config, so it will not be written. Choose another name."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        raise UsageError(f"cannot write to {path}: it is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write to {path}: it is read-only")
