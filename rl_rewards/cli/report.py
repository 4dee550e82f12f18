"""`rl-rewards report`: show what a run has been rewarding."""

from pathlib import Path
from typing import Annotated

import typer

from rl_rewards.cli import common
from rl_rewards.cli.outputs import Outputs
from rl_rewards.data.log import find_inputs
from rl_rewards.diagnostics.pages.text import plural


def report(
    logs: Annotated[
        list[Path],
        typer.Argument(metavar="LOG", help="Log's path or folder, or the rollouts of verl, TRL or NeMo Gym."),
    ],
    html: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")],
    group_size: common.GroupSize = None,
) -> None:
    """Show what a run has been rewarding, as one HTML page."""
    from rl_rewards.diagnostics.report.summary import read_report

    files = find_inputs(logs)
    outputs = Outputs(*files, html=html)
    with common.console.status("Reading") as status:
        result = read_report(files, group_size, lambda rows: status.update(f"Read {rows:,} samples"))
    if result.cut_lines:
        common.say(f"Left out {plural(result.cut_lines, 'line')} cut short, as by a crash.", "yellow")

    # This module needs the `report` extra, so it is imported after `Outputs` has checked for that.
    from rl_rewards.diagnostics.report.page import report_page

    samples = sum(reward.outcomes.total() for reward in result.rewards)
    remark = f": {plural(samples, 'sample')} from {plural(len(files), 'file')}"
    outputs.write_page(report_page(result), remark)
