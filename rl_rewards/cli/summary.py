"""Progress while `score` runs, and the summary when it ends."""

import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from rl_rewards.cli.common import console, say
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.data.samples import Item
from rl_rewards.data.training_rows import NO_MARGIN, TrainingRows
from rl_rewards.diagnostics.pages.text import plural
from rl_rewards.errors import excerpt


class Summary:
    """Hears of every scored row, and hands it on to `selected`."""

    def __init__(self, selected: TrainingRows | None = None) -> None:
        self._selected = selected
        self.statuses: Counter[str] = Counter()
        self.rows = 0
        self._sum = 0.0
        self._started = time.perf_counter()

    def add(self, item: Item, scores: Sequence[Score]) -> None:
        self.rows += 1
        if self._selected:
            self._selected.add(item.samples, scores)
        for sample, score in zip(item.samples, scores, strict=True):
            self.statuses[score.status] += 1
            self._sum += score.value or 0.0
            if score.status == "failed" and self.statuses["failed"] == 1:
                _show_failure(item.row.place, sample, score)  # now, or an outage would pass for slow work

    def show(self) -> None:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.statuses.most_common())
        mean = f" Mean score: {self._sum / self.statuses['ok']:.4g}." if self.statuses["ok"] else ""
        seconds = time.perf_counter() - self._started
        say(f"Rows: {self.rows:,}, in {seconds:.1f} s. Samples: {counts or 'none'}.{mean}")
        if self._selected:
            _show_selection(self._selected)


def _show_selection(selected: TrainingRows) -> None:
    outcomes = selected.outcomes()
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in outcomes.most_common() if reason)
    say(
        f"Selected {outcomes[None]:,} of {plural(outcomes.total(), 'group')}. Left out: {left_out or 'none'}."
    )
    if outcomes[NO_MARGIN] and not selected.pairs:
        say("To keep groups whose scores are all equal, add --min-margin 0.")


def _show_failure(place: str, sample: Sample, score: Score) -> None:
    if score.error:
        say("".join(traceback.format_exception(score.error)))
    say(f"First failure, {place}: {score.reason}", "red")
    say(f"  prompt: {excerpt(sample.prompt)}\n  completion: {excerpt(sample.completion)}")


@contextmanager
def hidden(progress: Progress, output: BinaryIO) -> Iterator[None]:
    """Takes the bar off a terminal while rows are written to it, or the two would share a line."""
    shared = output.isatty() and not progress.disable
    if shared:
        progress.stop()
    yield
    if shared:
        progress.start()


@contextmanager
def progress_bar(source: Path) -> Iterator[Progress]:
    """A bar with one task that counts rows. It shows on a terminal only."""
    columns = (BarColumn(), TextColumn("{task.completed:,} rows"), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task("", total=_line_count(source) if console.is_terminal else None)
        yield progress


def _line_count(source: Path) -> int | None:
    """The number of rows, for the one format where it is cheap to know."""
    if source.suffix.lower() not in (".jsonl", ".ndjson") or not source.is_file():
        return None
    with source.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
