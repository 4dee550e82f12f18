"""`rl-rewards check`: prove a config on this machine before a long job."""

import sys
from contextlib import closing, redirect_stdout
from typing import Annotated

import typer

from rl_rewards.cli import common
from rl_rewards.cli.outputs import JsonFile, Outputs
from rl_rewards.config.build import load
from rl_rewards.diagnostics.check import (
    NamedCheck,
    as_json,
    check_tree,
    count_faults,
    summary_line,
    table_line,
)


def check(
    config: common.Config,
    json_file: JsonFile = None,
    timeout: Annotated[
        int,
        typer.Option(
            min=1,
            max=86_400,
            metavar="SECONDS",
            help="A row that takes longer is a fault. The start has no limit, since it may download a model.",
        ),
    ] = 300,
) -> None:
    """Start the reward and prove it on this machine. Exit status 1 means a fault."""
    outputs = Outputs(config, json_file=json_file)
    checks: list[NamedCheck] = []
    # What the user's code prints must not land in the result.
    with redirect_stdout(sys.stderr), closing(check_tree(load(config), timeout)) as running:
        heading = None
        for name, row in running:
            if name != heading:
                heading = name
                outputs.show(heading, "bold")
            outputs.show(*table_line(row))
            checks.append((name, row))
    outputs.show(*summary_line(checks))
    outputs.write_json(as_json(checks))
    raise typer.Exit(1 if count_faults(checks) else 0)
