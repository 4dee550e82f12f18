"""`rl-rewards check`: prove a config on this machine before a long job."""

import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rl_rewards.cli import common
from rl_rewards.config.build import load
from rl_rewards.core.check import Check
from rl_rewards.diagnostics.check import result
from rl_rewards.diagnostics.check.run import check_tree
from rl_rewards.diagnostics.pages.html import prepare_output
from rl_rewards.diagnostics.pages.text import visible


def check(
    config: common.Config,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the rows; - is standard output.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=86_400, help="Seconds for one row, after which it is a fault.")
    ] = 300,
) -> None:
    """Start the reward and prove it on this machine. Exit status 1 means a fault."""
    json_to_stdout = str(json_file) == "-"
    if json_file and not json_to_stdout:
        common.refuse_overwriting(json_file, config)
        prepare_output(json_file)
    console = Console(file=sys.stderr if json_to_stdout else sys.stdout)

    def show(line: str, style: str | None) -> None:
        console.out(visible(line), style=style, highlight=False)

    rows: list[tuple[str, Check]] = []
    # A user's print must not land in the result.
    with redirect_stdout(sys.stderr), closing(check_tree(load(config), timeout)) as checks:
        for reward, row in checks:
            if not rows or rows[-1][0] != reward:
                show(reward, "bold")
            show(*result.table_line(row))
            rows.append((reward, row))
    show(*result.verdict(rows))
    if json_file:
        text = json.dumps(result.as_json(rows), indent=2) + "\n"
        sys.stdout.write(text) if json_to_stdout else json_file.write_text(text)
    raise typer.Exit(1 if result.count_faults(rows) else 0)
