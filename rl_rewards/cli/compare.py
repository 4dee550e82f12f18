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
from rl_rewards.core.tree import Node
from rl_rewards.data.log import find_inputs
from rl_rewards.data.samples import Columns
from rl_rewards.data.scratch import scratch_database
from rl_rewards.diagnostics.compare.reading import InputOptions, InputReader
from rl_rewards.diagnostics.compare.result import compare_result
from rl_rewards.diagnostics.compare.scoring import (
    ComparedReward,
    fail_the_rest,
    name_configs,
    record_logged_scores,
    score_all,
)
from rl_rewards.diagnostics.compare.store import SampleStore
from rl_rewards.diagnostics.compare.tables import terminal_lines
from rl_rewards.diagnostics.pages.text import plural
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
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Also gives the accuracy for each value of this column, of which there may be 200.",
        ),
    ] = None,
    html: HtmlFile = None,
    json_file: JsonFile = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Scores only this many whole groups, drawn at random."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed with which --limit draws its groups.")] = 0,
    group_size: common.GroupSize = None,
    logged: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The reward to read, where several share a log. 'NAME (evaluation)' reads its evaluation.",
        ),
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
    files = find_inputs([source])
    outputs = Outputs(*configs, *files, html=html, json_file=json_file)
    columns = Columns(prompt_column, completion_column, reference_column, group_column)
    options = InputOptions(columns, encoding, by, limit, seed, group_size, logged)

    with scratch_database() as database:
        store = SampleStore(database, len(configs))
        reader = InputReader(store, options)
        with redirect_stdout(sys.stderr):  # What the user's code prints must not land in the result.
            roots = [
                unwrap(tree_for_adapter(common.with_prefill(load(config), prefill))) for config in configs
            ]
            with common.console.status("Reading") as status:
                reader.read(files, roots, lambda rows: status.update(f"Read {rows:,} rows"))
            if reader.evaluation_rows:
                common.say(f"Left out {plural(reader.evaluation_rows, 'sample')} from evaluation.")
            if len(configs) == 1 and not reader.logged_reward:
                _require_labels(store)
            rewards = name_configs(configs)
            for reward in rewards:
                # Each tree leaves the list, so that its reward's memory is freed before the next one loads.
                _score_with_progress(reward, roots.pop(0), reader.missing[reward.index], store)
        if reader.logged_reward:
            rewards.append(record_logged_scores(len(rewards), store))

        result = compare_result(store, reader, rewards)
        for line, style in terminal_lines(result):
            outputs.show(line, style)
        outputs.write_json(dataclasses.asdict(result))
        if html:
            from rl_rewards.diagnostics.compare.page import comparison_page  # This needs the `report` extra.

            outputs.write_page(comparison_page(result, store))
    raise typer.Exit(1 if any(reward.failures for reward in result.rewards) else 0)


def _check_arguments(configs: list[str], source: Path) -> None:
    for config in configs:
        if config.lower().endswith((".jsonl", ".csv", ".parquet", ".gz")):
            raise UsageError(
                f"{config} is not a config. Give the configs, and then one input: "
                "the files of a log's other ranks are found."
            )
    if source.suffix.lower() in (".yaml", ".yml"):
        raise UsageError(f"the last argument is the input, but {source} is a config. Add a file of rows.")
    common.refuse_terminal(source)


def _require_labels(store: SampleStore) -> None:
    if store.scalar("SELECT count(DISTINCT label) FROM samples") < 2:
        raise UsageError(
            "there is nothing to compare one config with. Give a second config, a run's log, rows with "
            "'chosen' and 'rejected', or rows whose 'correct' or 'label' holds both true and false."
        )


def _score_with_progress(reward: ComparedReward, root: Node, missing: Missing, store: SampleStore) -> None:
    total = store.scalar("SELECT count(*) FROM samples")
    common.say(f"Scoring {plural(total, 'sample')} with {reward.name}.")
    console = common.console
    bar = (BarColumn(), MofNCompleteColumn(), TextColumn("samples"), TimeRemainingColumn())
    with Progress(*bar, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)
        has_shown_failure = False

        def on_progress() -> None:
            nonlocal has_shown_failure
            progress.update(task, completed=reward.done)
            # The first failure is shown at once, because an outage would otherwise look like slow work.
            if reward.failed and not has_shown_failure:
                common.say(f"First failure: {reward.failures.most_common()[0].cause}", "red")
                has_shown_failure = True

        try:
            score_all(reward, root, missing, store, on_progress)
        except RewardError as error:
            if reward.index == 0:
                raise
            # The earlier configs may have taken hours, so their results are kept.
            common.say(f"{reward.name} stopped, so its other samples count as failed: {error}", "red")
            fail_the_rest(reward, store, error)
