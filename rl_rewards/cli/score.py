"""`rl-rewards score`: add scores to a file's rows."""

import itertools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rl_rewards.cli import common
from rl_rewards.cli.score_batches import in_batches, scored
from rl_rewards.cli.score_output import is_stream, open_output
from rl_rewards.cli.summary import Summary, hidden, progress_bar
from rl_rewards.config.build import build, read_config
from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import current_tree
from rl_rewards.data.encoding import STANDARD_INPUT
from rl_rewards.data.rrhf import RrhfFile, read_rrhf
from rl_rewards.data.samples import Columns, Item, read_samples
from rl_rewards.data.score_file import ScoreFile
from rl_rewards.data.training_rows import TrainingRows
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.plain import json_line
from rl_rewards.trainers.limits import tree_for_adapter


class Layout(str, Enum):
    rows = "rows"
    rrhf = "rrhf"


class Select(str, Enum):
    best = "best"
    pair = "pair"


def score(
    config: common.Config,
    source: common.Input = Path(STANDARD_INPUT),
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Instead of standard output.")] = None,
    layout: Annotated[Layout, typer.Option("--format", help="rrhf: RRHF's input and output.")] = Layout.rows,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on after the rows already in the output.")
    ] = False,
    select: Annotated[
        Select | None,
        typer.Option(help="Write each group's best as an SFT row, or its best and worst as a DPO row."),
    ] = None,
    min_score: Annotated[
        float | None, typer.Option(help="With --select: the least that a group's best may score.")
    ] = None,
    min_margin: Annotated[
        float | None, typer.Option(min=0, help="With --select: the least lead of the best over the worst.")
    ] = None,
    prompt_column: common.PromptColumn = None,
    completion_column: common.CompletionColumn = None,
    reference_column: common.ReferenceColumn = None,
    group_column: common.GroupColumn = None,
    encoding: common.Encoding = None,
    prefill: common.Prefill = None,
) -> None:
    """Add scores to each row, or select the best completions for training. Writes JSON Lines."""
    output = None if str(output) == "-" else output
    _check_paths(config, source, output, resume)
    _check_limits(select, min_score, min_margin)
    scores_path = _scores_beside(output) if select else output
    common.refuse_overwriting(scores_path, source, config)
    stdout = nullcontext(sys.stdout.buffer)
    with redirect_stdout(sys.stderr):  # a user's print must not land among the rows
        spec = read_config(config)
        reward = common.with_prefill(build(spec, config), prefill)
        root = tree_for_adapter(reward)
        columns = Columns(prompt_column, completion_column, reference_column, group_column)
        flags = vars(columns) | {"prefill": prefill}
        settings = digest([spec, {name: value for name, value in flags.items() if value is not None}])
        if layout is Layout.rrhf:
            items = read_rrhf(source, root, encoding)
        else:
            items = read_samples(source, root, columns, encoding=encoding)
        # A bad input shows before a model loads or the output is touched.
        items = itertools.chain(list(itertools.islice(items, 1)), items)
        group_size = root.group_size
        selected = TrainingRows(select is Select.pair, min_score, min_margin, group_size) if select else None
        summary = Summary(selected)
        with (
            reward,
            open_output(scores_path, resume, settings) if scores_path else stdout as scores,
            open_output(output) if select and output else stdout as file,
        ):
            try:
                writer = RrhfFile(scores) if layout is Layout.rrhf else ScoreFile(scores)
                _score_into(writer, reward, items, source, summary, resume)
            except (RewardError, KeyboardInterrupt):
                if scores_path and scores_path.is_file() and summary.rows:
                    common.say(f"Rows in {scores_path}: {summary.rows:,}. Add --resume to go on from there.")
                raise
            if selected:
                file.writelines(map(json_line, selected.rows()))
                file.flush()
    summary.show()
    raise typer.Exit(1 if summary.statuses["failed"] else 0)


def _score_into(
    writer: ScoreFile, reward: Reward, items: Iterator[Item], source: Path, summary: Summary, resume: bool
) -> None:
    # A group's members can be anywhere in the file, among the resumed rows too.
    whole_file = list(items) if current_tree(reward).widest_scope == "group" else None
    items = items if whole_file is None else iter(whole_file)
    for item, scores in writer.resume(items) if resume else ():
        summary.add(item, scores)
    with progress_bar(source) as progress:
        for batch in (
            in_batches(reward, items)
            if whole_file is None
            else [scored(reward, whole_file)[writer.row_count :]]
        ):
            with hidden(progress, writer.file):
                for item, scores in batch:
                    writer.write(item, scores)
                writer.file.flush()
            for item, scores in batch:
                summary.add(item, scores)
            progress.update(progress.task_ids[0], completed=summary.rows)
    writer.finish()


def _scores_beside(output: Path | None) -> Path:
    """Where --select keeps every score, for --resume. A pipe or a device has no such place."""
    if not output or is_stream(output):
        return Path(os.devnull)
    return Path(f"{output.resolve() if output.is_symlink() else output}.scores")


def _check_limits(select: Select | None, min_score: float | None, min_margin: float | None) -> None:
    for option, value in (("--min-score", min_score), ("--min-margin", min_margin)):
        if value is not None and not select:
            raise UsageError(f"{option} needs --select best or --select pair")
        if value is not None and not math.isfinite(value):
            raise UsageError(f"{option} must be a finite number")


def _check_paths(config: str, source: Path, output: Path | None, resume: bool) -> None:
    if resume and not output:
        raise UsageError("--resume needs the file to go on with: add -o FILE")
    if resume and output and is_stream(output):
        raise UsageError(f"--resume needs a file to go on with, and {output} is not one")
    common.refuse_overwriting(output, source, config)
    if output and output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz"):
        raise UsageError(f"the output is JSON Lines, so name it {output.with_suffix('.jsonl')}")
    common.refuse_terminal(source)
