"""`rl-rewards score`: add scores to a file's rows."""

import hashlib
import itertools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rl_rewards.cli import common
from rl_rewards.cli.score_batches import WholeGroups, score_in_batches
from rl_rewards.cli.score_output import ProgressBar, Summary, is_stream, open_output
from rl_rewards.config.build import build, files_named, read_config
from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import current_tree
from rl_rewards.data.files import STANDARD_INPUT
from rl_rewards.data.log import find_inputs
from rl_rewards.data.rrhf import RrhfFile, read_rrhf
from rl_rewards.data.samples import Columns, Item, read_samples
from rl_rewards.data.score_file import ScoreFile
from rl_rewards.data.scratch import scratch_database
from rl_rewards.data.training_rows import TrainingRows
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.plain import json_line
from rl_rewards.rewards.served import compared_anywhere
from rl_rewards.rewards.watch import Watch
from rl_rewards.runtime.loop import run_sync
from rl_rewards.trainers.limits import tree_for_adapter


class Layout(str, Enum):
    rows = "rows"
    rrhf = "rrhf"


class Select(str, Enum):
    best = "best"
    pair = "pair"
    prompts = "prompts"


def score(
    config: common.Config,
    source: common.Input = Path(STANDARD_INPUT),
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The file to write, in place of standard output. An earlier one is moved to FILE.bak.",
        ),
    ] = None,
    layout: Annotated[
        Layout,
        typer.Option("--format", help="rrhf reads and writes the files of RRHF's scoring script."),
    ] = Layout.rows,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Go on after the rows already in the output. Failed samples are not retried."
        ),
    ] = False,
    select: Annotated[
        Select | None,
        typer.Option(
            help="Write training data: 'best' gives SFT rows, 'pair' gives DPO rows, and 'prompts' gives "
            "the prompts whose scores are not all equal.",
        ),
    ] = None,
    min_score: Annotated[
        float | None,
        typer.Option(metavar="X", help="With --select, leave out a group whose best score is below X."),
    ] = None,
    min_margin: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="X",
            help="With --select, leave out a group whose best score leads its worst by less than X. "
            "0 keeps groups of equal scores, except as pairs.",
        ),
    ] = None,
    prompt_column: common.PromptColumn = None,
    completion_column: common.CompletionColumn = None,
    reference_column: common.ReferenceColumn = None,
    group_column: common.GroupColumn = None,
    encoding: common.Encoding = None,
    prefill: common.Prefill = None,
) -> None:
    """Add scores to each row, or select completions or prompts for training. Writes JSON Lines."""
    if str(output) == "-":
        output = None
    _check_paths(config, source, output, resume)
    _check_limits(select, min_score, min_margin)
    scores_path = _scores_path_for_select(output) if select else output
    common.refuse_overwriting(scores_path, *find_inputs([source]), config)

    stdout = sys.stdout.buffer
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # A reward's prints must not land among the rows.
        spec = read_config(config)
        reward = common.with_prefill(build(spec, config), prefill)
        root = tree_for_adapter(reward)
        for node in root.walk():
            if isinstance(node.reward, Watch):
                node.reward.stop = False  # A training config may score a file, where there is no run to stop.
        columns = Columns(prompt_column, completion_column, reference_column, group_column)
        flags = vars(columns) | {"prefill": prefill}
        config_hash = digest([spec, {name: value for name, value in flags.items() if value is not None}])
        file_hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files_named(root)]

        if layout is Layout.rrhf:
            items = read_rrhf(source, root, encoding)
        else:
            items = read_samples(source, root, columns, encoding=encoding)
        # Reading one row now shows a bad input before a model loads or the output is touched.
        first_items = list(itertools.islice(items, 1))
        items = itertools.chain(first_items, items)

        selection = None
        if select:
            selection = TrainingRows(
                select.value, min_score, min_margin, root.group_size, stack.enter_context(scratch_database())
            )
        summary = Summary(selection)

        stack.enter_context(reward)
        scores_file = selection_file = stdout
        if scores_path:
            scores_file = stack.enter_context(open_output(scores_path, resume, [config_hash, *file_hashes]))
        if select and output:
            selection_file = stack.enter_context(open_output(output))
        writer = RrhfFile(scores_file) if layout is Layout.rrhf else ScoreFile(scores_file)
        try:
            _score_and_write(reward, items, writer, summary, source, resume)
        except (RewardError, KeyboardInterrupt):
            if scores_path and scores_path.is_file() and summary.row_count:
                common.say(f"Rows in {scores_path}: {summary.row_count:,}. Add --resume to go on from there.")
            raise
        if selection:
            selection_file.writelines(map(json_line, selection.rows()))
            selection_file.flush()
        summary.show()
    raise typer.Exit(1 if summary.statuses["failed"] else 0)


def _check_paths(config: str, source: Path, output: Path | None, resume: bool) -> None:
    if resume and not output:
        raise UsageError("--resume needs the file to go on with: add -o FILE")
    if resume and output and is_stream(output):
        raise UsageError(f"--resume needs a file to go on with, and {output} is not one")
    common.refuse_overwriting(output, *find_inputs([source]), config)
    if output and source.is_dir() and output.resolve().parent == source.resolve():
        raise UsageError(f"the output would be read as a part of the input {source}. Choose another folder.")
    if output and output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz"):
        raise UsageError(f"the output is JSON Lines, so name it {output.with_suffix('.jsonl')}")
    common.refuse_terminal(source)


def _check_limits(select: Select | None, min_score: float | None, min_margin: float | None) -> None:
    for option, value in (("--min-score", min_score), ("--min-margin", min_margin)):
        if value is None:
            continue
        if not select:
            raise UsageError(f"{option} needs --select best, pair or prompts")
        if not math.isfinite(value):
            raise UsageError(f"{option} must be a finite number")


def _scores_path_for_select(output: Path | None) -> Path:
    """Return the file in which --select keeps every score, for --resume. A pipe or a device gets none."""
    if not output or is_stream(output):
        return Path(os.devnull)
    if output.is_symlink():
        output = output.resolve()
    return Path(f"{output}.scores")


def _score_and_write(
    reward: Reward, items: Iterator[Item], writer: ScoreFile, summary: Summary, source: Path, resume: bool
) -> None:
    with scratch_database() as database, ProgressBar(source) as progress:
        groups = None
        if compared := run_sync(compared_anywhere(current_tree(reward))):
            groups = WholeGroups(reward, compared, items, database)
            items = groups.items()
        if resume:
            for item, scores in writer.resume(items):
                summary.add(item, scores)

        batches = groups.batches(writer.row_count) if groups else score_in_batches(reward, items)
        for batch in batches:
            with progress.hidden_while_writing(writer.file):
                for item, scores in batch:
                    writer.write(item, scores)
                writer.file.flush()
            for item, scores in batch:
                summary.add(item, scores)
            progress.update(summary.row_count)
    writer.finish()
