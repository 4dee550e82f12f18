"""`rl-rewards score`: add scores to a file's rows."""

import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rl_rewards.cli import common
from rl_rewards.cli.score_output import open_output
from rl_rewards.cli.summary import Summary, hidden, progress_bar
from rl_rewards.config.build import build, read_config
from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Tree
from rl_rewards.data.encoding import STANDARD_INPUT
from rl_rewards.data.row import MAX_BYTES_HELD
from rl_rewards.data.rrhf import read_rrhf
from rl_rewards.data.samples import Columns, Item, read_samples
from rl_rewards.data.score_file import RrhfFile, ScoreFile
from rl_rewards.errors import RewardError, UsageError

# Batches double while they are quick: a model is kept full, and a killed run loses little.
_FIRST_BATCH, _LARGEST_BATCH, _QUICK_SECONDS = 16, 1024, 15
_LARGEST_GROUP = 64  # how far a batch runs over to keep one prompt's rows together


class Layout(str, Enum):
    rows = "rows"
    rrhf = "rrhf"


def score(
    config: common.Config,
    source: common.Input = Path(STANDARD_INPUT),
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Instead of standard output.")] = None,
    layout: Annotated[Layout, typer.Option("--format", help="rrhf: RRHF's input and output.")] = Layout.rows,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on after the rows already in the output.")
    ] = False,
    prompt_column: common.PromptColumn = None,
    completion_column: common.CompletionColumn = None,
    reference_column: common.ReferenceColumn = None,
    group_column: common.GroupColumn = None,
    encoding: common.Encoding = None,
) -> None:
    """Add score, status, reason and parts to each row, and write JSON Lines."""
    output = None if str(output) == "-" else output
    _check_paths(config, source, output, resume)
    stdout, summary = sys.stdout.buffer, Summary()
    with redirect_stdout(sys.stderr):  # a user's print must not land among the rows
        spec = read_config(config)
        reward = build(spec, config)
        columns = Columns(prompt_column, completion_column, reference_column, group_column)
        settings = digest([spec, {role: name for role, name in vars(columns).items() if name is not None}])
        if layout is Layout.rrhf:
            items = read_rrhf(source, reward, encoding)
        else:
            items = read_samples(source, reward, columns, encoding=encoding)
        # A bad input shows before a model loads or the output is touched.
        items = itertools.chain(list(itertools.islice(items, 1)), items)
        with reward, open_output(output, resume, settings) if output else nullcontext(stdout) as file:
            writer = RrhfFile(file) if layout is Layout.rrhf else ScoreFile(file)
            try:
                _score_into(writer, reward, items, source, summary, resume)
            except (RewardError, KeyboardInterrupt):
                if output and summary.rows:
                    common.say(f"{summary.rows:,} rows are in {output}. Add --resume to go on from there.")
                raise
    summary.show()
    raise typer.Exit(1 if summary.statuses["failed"] else 0)


def _score_into(
    writer: ScoreFile, reward: Reward, items: Iterator[Item], source: Path, summary: Summary, resume: bool
) -> None:
    # A group's members can be anywhere in the file, among the resumed rows too.
    whole_file = list(items) if Tree(reward).scope == "group" else None
    items = items if whole_file is None else iter(whole_file)
    for item, scores in writer.resume(items) if resume else ():
        summary.add(item, scores)
    with progress_bar(source) as progress:
        for batch in (
            _in_batches(reward, items) if whole_file is None else [_scored(reward, whole_file)[writer.rows :]]
        ):
            with hidden(progress, writer.file):
                for item, scores in batch:
                    writer.write(item, scores)
                writer.file.flush()
            for item, scores in batch:
                summary.add(item, scores)
            progress.update(progress.task_ids[0], completed=summary.rows)
    writer.finish()


def _in_batches(reward: Reward, items: Iterator[Item]) -> Iterator[list[tuple[Item, list[Score]]]]:
    size, count, held = _FIRST_BATCH, 0, 0
    batch: list[Item] = []
    while True:
        try:
            item = next(items, None)
        except UsageError:
            yield _scored(reward, batch)  # the rows before a bad one are not lost
            raise
        if item is None:
            yield _scored(reward, batch)
            return
        is_full = count >= size or held >= MAX_BYTES_HELD
        is_overfull = count >= size + _LARGEST_GROUP or held >= 2 * MAX_BYTES_HELD
        if is_overfull or (is_full and not _same_prompt(batch[-1], item)):
            started = time.monotonic()
            yield _scored(reward, batch)
            # Where batch mates can change a score, the clock must not choose them.
            if time.monotonic() - started < _QUICK_SECONDS or Tree(reward).scope == "call":
                size = min(2 * size, _LARGEST_BATCH)
            batch, count, held = [], 0, 0
        batch.append(item)
        count += len(item.samples) or 1
        held += item.row.size


def _same_prompt(first: Item, second: Item) -> bool:
    return bool(first.samples and second.samples) and first.samples[0].prompt == second.samples[0].prompt


def _scored(reward: Reward, batch: list[Item]) -> list[tuple[Item, list[Score]]]:
    scores = iter(reward.score(sample for item in batch for sample in item.samples))
    return [(item, [next(scores) for _ in item.samples]) for item in batch]


def _check_paths(config: str, source: Path, output: Path | None, resume: bool) -> None:
    if resume and not output:
        raise UsageError("--resume needs the file to go on with: add -o FILE")
    common.refuse_overwriting(output, source, config)
    if output and output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz"):
        raise UsageError(f"the output is JSON Lines, so name it {output.with_suffix('.jsonl')}")
    if str(source) == STANDARD_INPUT and sys.stdin.isatty():
        raise UsageError("name an input file, or pipe rows to standard input")
