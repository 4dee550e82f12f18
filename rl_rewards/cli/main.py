"""The command's entry point.

The exit status is 0 when done, 1 for failed samples or findings, and 2 for bad usage or input.
"""

import io
import logging
import sys
import traceback
import warnings
from importlib import metadata
from typing import Annotated, Any

import typer

from rl_rewards.cli.audit import audit
from rl_rewards.cli.check import check
from rl_rewards.cli.common import say
from rl_rewards.cli.compare import compare
from rl_rewards.cli.init import init
from rl_rewards.cli.report import report
from rl_rewards.cli.score import score
from rl_rewards.cli.serve import serve
from rl_rewards.errors import RewardError, UsageError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (init, score, serve, check, audit, compare, report):
    app.command()(command)


def main() -> None:
    logger = logging.getLogger("rl_rewards")
    logger.addHandler(_ConsoleHandler())
    logger.propagate = False
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # The audit quotes text that the locale may not have.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rl-rewards")
    except RewardError as error:
        # The message is enough for these causes. Any other is a bug, often in the user's own code.
        cause = error.__cause__
        if cause and not isinstance(cause, RewardError | OSError | ImportError):
            say("".join(traceback.format_exception(cause)))
        say(f"Error: {error}", "red")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        say(f"Error: {error}", "red")
        sys.exit(2)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"rl-rewards {metadata.version('rl-rewards')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Score, serve and audit rewards for RL training."""


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), "yellow" if record.levelno >= logging.WARNING else None)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"Warning: {message}", "yellow")
