"""What `rl-rewards score` puts out: its output file, a progress bar and a summary."""

import os
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from rl_rewards.cli.common import console, say
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.data.files import try_lock
from rl_rewards.data.log import find_inputs
from rl_rewards.data.samples import Item
from rl_rewards.data.training_rows import NO_MARGIN, TrainingRows
from rl_rewards.diagnostics.pages.text import plural
from rl_rewards.errors import UsageError, excerpt

# The output file.


@contextmanager
def open_output(path: Path, resume: bool = False, hashes: Sequence[str] = ()) -> Iterator[BinaryIO]:
    """Open an output, and lock it against other runs. An earlier output is backed up, unless it is resumed.

    `hashes` are those of the config and of the files that it names. A run that resumes must have the same.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_stream(path):
        with path.open("wb") as stream:
            yield stream
        return
    with ExitStack() as stack:
        file = stack.enter_context(_open_locked(path))
        has_earlier_output = path.stat().st_size > 0 and not resume
        if has_earlier_output and path.is_symlink():
            file.truncate(0)
        elif has_earlier_output:
            if os.name == "nt":  # Windows cannot move an open file.
                file.close()
            backup = path.rename(_free_backup_path(path))
            say(f"Moved the earlier {path} to {backup}.")
            file = stack.enter_context(_open_locked(path))
        if hashes:
            _check_and_store_hashes(path, hashes)
        yield file


def is_stream(path: Path) -> bool:
    """Tell whether a path is a pipe or a device."""
    return path.exists() and not path.is_file()


@contextmanager
def _open_locked(path: Path) -> Iterator[BinaryIO]:
    with path.open("a+b") as file:
        with suppress(OSError):  # Some file systems have no locks.
            has_lock = try_lock(file.fileno(), per_process=True)
            # Another run may have moved the file to its backup before this one took the lock.
            if not (has_lock and os.path.samestat(os.fstat(file.fileno()), path.stat())):
                raise UsageError(f"another run is writing {path}. Wait for it, or choose another output.")
        yield file


def _free_backup_path(path: Path) -> Path:
    backup = path.with_name(f"{path.name}.bak")
    number = 0
    while backup.exists():
        number += 1
        backup = path.with_name(f"{path.name}.bak{number}")
    return backup


def _check_and_store_hashes(path: Path, hashes: Sequence[str]) -> None:
    """Keep the hashes in a hidden file beside the output, because the output holds only the user's rows."""
    output = path.resolve()
    hash_file = output.with_name(f".{output.name}.config")
    with suppress(OSError):  # The folder may not allow new files.
        if output.stat().st_size and hash_file.exists():
            stored = hash_file.read_bytes().split()  # An earlier release stored only the config's hash.
            if any(old != new.encode() for old, new in zip(stored, hashes, strict=False)):
                raise UsageError(
                    f"cannot resume: {path} was scored with another config, other column options, or "
                    "another version of a file that the config names. Use those, or leave out --resume. "
                    f"If the change alters no score, delete {hash_file} and resume."
                )
        hash_file.write_text("\n".join(hashes) + "\n")


# Messages on standard error.


class ProgressBar:
    """A bar that counts rows. It shows only on a terminal."""

    def __init__(self, source: Path) -> None:
        self._progress = Progress(
            BarColumn(),
            TextColumn("{task.completed:,} rows"),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task("", total=_count_rows(source) if console.is_terminal else None)

    def __enter__(self) -> "ProgressBar":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def update(self, row_count: int) -> None:
        self._progress.update(self._task, completed=row_count)

    @contextmanager
    def hidden_while_writing(self, output: BinaryIO) -> Iterator[None]:
        """Hide the bar while rows go to the terminal, or the two would share a line."""
        shares_terminal = output.isatty() and console.is_terminal
        if shares_terminal:
            self._progress.stop()
        yield
        if shares_terminal:
            self._progress.start()


def _count_rows(source: Path) -> int | None:
    """Count the rows of a JSON Lines file. In other formats that is not cheap, and the count is None."""
    if source.suffix.lower() not in (".jsonl", ".ndjson") or not source.is_file():
        return None
    count = 0
    for path in find_inputs([source]):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                count += block.count(b"\n")
    return count


class Summary:
    """Counts the scored rows, and passes each on to `selection`."""

    def __init__(self, selection: TrainingRows | None) -> None:
        self.statuses: Counter[str] = Counter()
        self.row_count = 0
        self._selection = selection
        self._score_sum = 0.0
        self._started = time.perf_counter()

    def add(self, item: Item, scores: Sequence[Score]) -> None:
        self.row_count += 1
        if self._selection:
            self._selection.add(item, scores)
        for sample, score in zip(item.samples, scores, strict=True):
            self.statuses[score.status] += 1
            if score.value is not None:
                self._score_sum += score.value
            # The first failure is shown at once, or an outage would look like slow work.
            if score.status == "failed" and self.statuses["failed"] == 1:
                _show_failure(item.row.place, sample, score)

    def show(self) -> None:
        seconds = time.perf_counter() - self._started
        counts = ", ".join(f"{count:,} {status}" for status, count in self.statuses.most_common())
        message = f"Rows: {self.row_count:,}, in {seconds:.1f} s. Samples: {counts or 'none'}."
        if self.statuses["ok"]:
            message += f" Mean score: {self._score_sum / self.statuses['ok']:.4g}."
        say(message)
        if self._selection:
            _show_selection(self._selection)


def _show_failure(place: str, sample: Sample, score: Score) -> None:
    if score.error:
        say("".join(traceback.format_exception(score.error)))
    say(f"First failure, {place}: {score.reason}", "red")
    say(f"  prompt: {excerpt(sample.prompt)}\n  completion: {excerpt(sample.completion)}")


def _show_selection(selection: TrainingRows) -> None:
    outcomes = selection.outcomes()
    groups = plural(outcomes.total(), "prompt" if selection.kind == "prompts" else "group")
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in outcomes.most_common() if reason)
    say(f"Selected {outcomes[None]:,} of {groups}. Left out: {left_out or 'none'}.")
    if outcomes[NO_MARGIN] and selection.kind == "best":
        say("To keep groups whose scores are all equal, add --min-margin 0.")
