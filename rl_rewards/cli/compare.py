"""`rl-rewards compare`: which reward to train with, and whether a run's reward was hacked."""

import dataclasses
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rl_rewards.cli import common
from rl_rewards.cli.outputs import HtmlFile, JsonFile, Outputs
from rl_rewards.config.build import load
from rl_rewards.core.columns import Missing
from rl_rewards.core.reward import Reward
from rl_rewards.data.samples import Columns
from rl_rewards.diagnostics.compare import terminal
from rl_rewards.diagnostics.compare.reading import InputOptions, InputReader, input_files
from rl_rewards.diagnostics.compare.result import conclude
from rl_rewards.diagnostics.compare.sides import Side, fail_the_rest, logged_side, names_of, score_with
from rl_rewards.diagnostics.compare.store import Store
from rl_rewards.diagnostics.pages.text import plural
from rl_rewards.diagnostics.scratch import scratch_database
from rl_rewards.diagnostics.unwrap import unwrap
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.trainers.limits import tree_for_adapter


def compare(
    configs: Annotated[
        list[str], typer.Argument(metavar="CONFIG", help="YAML or JSON files, or types with no settings.")
    ],
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT",
            help="Preference rows, labelled completions, or a run's log or its folder; - is standard input.",
        ),
    ],
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Give the accuracy for each of its values too.")
    ] = None,
    html: HtmlFile = None,
    json_file: JsonFile = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Score only so many groups, drawn at random.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Chooses those groups.")] = 0,
    group_size: common.GroupSize = None,
    logged: Annotated[
        str | None, typer.Option(metavar="NAME", help="The reward to read, where several share a log.")
    ] = None,
    prompt_column: common.PromptColumn = None,
    completion_column: common.CompletionColumn = None,
    reference_column: common.ReferenceColumn = None,
    group_column: common.GroupColumn = None,
    encoding: common.Encoding = None,
    prefill: common.Prefill = None,
) -> None:
    """Measure rewards against labels, each other, or a run's log. Exit status 1 means failed samples."""
    _check_arguments(configs, source)
    files = input_files(source)
    outputs = Outputs(*configs, *files, html=html, json_file=json_file)
    columns = Columns(prompt_column, completion_column, reference_column, group_column)
    options = InputOptions(columns, encoding, by, limit, seed, group_size, logged)
    with scratch_database() as database:
        store = Store(database, len(configs))
        with redirect_stdout(sys.stderr):  # a user's print must not land in the result
            rewards = [
                unwrap(tree_for_adapter(common.with_prefill(load(config), prefill))).reward
                for config in configs
            ]
            reader = InputReader(store, options)
            with common.console.status("Reading") as status:
                reader.read(files, rewards, lambda rows: status.update(f"Read {rows:,} rows"))
            if len(configs) == 1 and not reader.logged:
                _require_labels(store)
            sides = [Side(n, *named) for n, named in enumerate(zip(names_of(configs), configs, strict=True))]
            for side in sides:
                _score(
                    rewards.pop(0), reader.missing[side.number], side, store
                )  # nothing of it is kept while the next one loads
        sides += [logged_side(len(sides), store)] if reader.logged else []
        result = conclude(store, reader, sides)
        for line in terminal.lines(result):
            outputs.show(*line)
        outputs.write_json(dataclasses.asdict(result))
        if html:
            from rl_rewards.diagnostics.compare.page import comparison_page

            outputs.write_page(comparison_page(result, store))
    raise typer.Exit(1 if any(reward.failures for reward in result.rewards) else 0)


def _check_arguments(configs: list[str], source: Path) -> None:
    if data := [
        config for config in configs if config.lower().endswith((".jsonl", ".csv", ".parquet", ".gz"))
    ]:
        raise UsageError(
            f"{data[0]} is not a config. Give the configs, and then one input: "
            "the files of a log's other ranks are found."
        )
    if source.suffix.lower() in (".yaml", ".yml"):
        raise UsageError(f"the last argument is the input, but {source} is a config. Add a file of rows.")
    common.refuse_terminal(source)


def _require_labels(store: Store) -> None:
    if store.value("SELECT count(DISTINCT label) FROM samples") < 2:
        raise UsageError(
            "there is nothing to compare one config with. Give a second config, a run's log, rows with "
            "'chosen' and 'rejected', or rows with a 'correct' column that holds both true and false."
        )


def _score(reward: Reward, missing: Missing, side: Side, store: Store) -> None:
    total = store.value("SELECT count(*) FROM samples")
    common.say(f"Scoring {plural(total, 'sample')} with {side.name}.")
    console, has_warned = common.console, False
    bar = (BarColumn(), MofNCompleteColumn(), TextColumn("samples"), TimeRemainingColumn())
    with Progress(*bar, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)

        def on_progress() -> None:
            nonlocal has_warned
            progress.update(task, completed=side.seen)
            if side.failed and not has_warned:  # now, or an outage would pass for slow work
                common.say(f"First failure: {side.failures.most_common()[0].cause}", "red")
                has_warned = True

        try:
            score_with(reward, missing, side, store, on_progress)
        except RewardError as error:
            if side.number == 0:
                raise
            # The configs before it may have taken hours.
            common.say(f"{side.name} stopped, so its other samples count as failed: {error}", "red")
            fail_the_rest(side, store, error)
