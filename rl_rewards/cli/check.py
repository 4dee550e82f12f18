"""`rl-rewards check`: prove a config on this machine before a long job."""

import sys
from contextlib import closing, redirect_stdout
from typing import Annotated

import typer

from rl_rewards.cli import common
from rl_rewards.cli.outputs import JsonFile, Outputs
from rl_rewards.config.build import load
from rl_rewards.core.check import Check
from rl_rewards.diagnostics.check import result
from rl_rewards.diagnostics.check.run import check_tree


def check(
    config: common.Config,
    json_file: JsonFile = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=86_400, help="Seconds for one row, after which it is a fault.")
    ] = 300,
) -> None:
    """Start the reward and prove it on this machine. Exit status 1 means a fault."""
    outputs = Outputs(config, json_file=json_file)
    rows: list[tuple[str, Check]] = []
    # A user's print must not land in the result.
    with redirect_stdout(sys.stderr), closing(check_tree(load(config), timeout)) as checks:
        for reward, row in checks:
            if not rows or rows[-1][0] != reward:
                outputs.show(reward, "bold")
            outputs.show(*result.table_line(row))
            rows.append((reward, row))
    outputs.show(*result.verdict(rows))
    outputs.write_json(result.as_json(rows))
    raise typer.Exit(1 if result.count_faults(rows) else 0)
