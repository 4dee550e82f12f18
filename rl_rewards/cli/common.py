"""The arguments, checks and messages that several commands share."""

import os
import stat
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import check_prefill
from rl_rewards.data.files import STANDARD_INPUT
from rl_rewards.diagnostics.pages.text import visible
from rl_rewards.errors import UsageError

# Messages quote completions, so nothing in them is markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

Config = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG",
        help="The reward: a YAML or JSON file, or a type with no settings, such as verifier.",
    ),
]
Input = Annotated[
    Path,
    typer.Argument(
        metavar="INPUT",
        help="The rows: a JSON, CSV, TSV, Parquet or Arrow file, or a folder of them; - is standard input.",
    ),
]
PromptColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The prompt's column, or '' if the rows have no prompt.")
]
CompletionColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column of the completion, or of a list of them.")
]
ReferenceColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column of the reference, such as the right answer.")
]
GroupColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column that names a sample's group.")
]
GroupSize = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The number of completions in a group, for a log with no steps."),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The file's encoding, if it is not UTF-8, UTF-16 or UTF-32. A Western Excel's CSV is cp1252.",
    ),
]
Prefill = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT", help="What the chat template opens each reply with: '<think>', or '' for nothing."
    ),
]


def with_prefill(reward: Reward, prefill: str | None) -> Reward:
    """Apply --prefill, which is the `prefill` setting of the outermost reward."""
    if prefill is not None:
        check_prefill(reward, prefill)
        reward.prefill = prefill
    return reward


def say(message: str, style: str | None = None) -> None:
    """Print a message on standard error, with its control characters made visible."""
    console.print(visible(message), style=style)


def refuse_terminal(source: Path) -> None:
    """Raise if the input is a terminal, on which the command would seem to hang."""
    if str(source) == STANDARD_INPUT and sys.stdin.isatty():
        raise UsageError("name an input file, or pipe rows to standard input")


def refuse_overwriting(output: Path | None, *inputs: Path | str) -> None:
    """Raise if the output is one of the inputs, under any name. An `output` of None is standard output."""
    for source in inputs:
        try:
            output_stat = os.stat(output or sys.stdout.fileno())
            input_stat = os.stat(sys.stdin.fileno() if str(source) == STANDARD_INPUT else source)
        except OSError:
            continue  # The output does not exist yet, or the input is not a file.
        if stat.S_ISREG(output_stat.st_mode) and os.path.samestat(output_stat, input_stat):
            raise UsageError(f"the output would overwrite the input {source}. Choose another file.")
