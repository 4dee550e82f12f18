"""From the input's rows to a seeded sample of whole groups."""

import heapq
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_rewards.core.columns import ABSENT, Missing, column
from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import read
from rl_rewards.core.tree import Node, build
from rl_rewards.data.cells import heading
from rl_rewards.data.labels import LABEL, read_labels
from rl_rewards.data.log import is_logged, read_columns
from rl_rewards.data.log_files import find_logs
from rl_rewards.data.samples import Columns, Item, read_for_each
from rl_rewards.diagnostics.compare import rewardbench
from rl_rewards.diagnostics.compare.store import Facts, Store, Texts
from rl_rewards.diagnostics.runs import Record, RecordReader, refusing_malformed_line
from rl_rewards.errors import UsageError, excerpt, suggest

MAX_SUBSETS = 200
NO_SUBSET = "(none)"


@dataclass(frozen=True)
class InputOptions:
    columns: Columns
    encoding: str | None
    by: str | None
    limit: int | None
    seed: int
    group_size: int | None
    logged: str | None  # the reward whose lines are read, where several share a log


def input_files(source: Path) -> list[Path]:
    """With the logs that other ranks wrote beside it. They are read only if it is a log too."""
    return find_logs([source]) if source.is_file() or source.is_dir() else [source]


def _is_blank(item: Item) -> bool:
    """A row with no replies to choose between, such as a table's row of totals."""
    return not item.samples or (bool(item.chosen) and all(s.completion == "" for s in item.samples))


class InputReader:
    def __init__(self, store: Store, options: InputOptions) -> None:
        self.options = options
        self.files: list[Path] = []
        self.rows = self.blank_rows = 0
        self.subsets: dict[str, int] = {}
        self.logged: str | None = None  # the name of the log's reward, if the input is a log
        self.missing: list[Missing] = []  # This says, for each reward, what the input has no column for.
        self._store = store
        self._has_labels = True
        self._lots: set[int] = set()
        self._highest_lots: list[int] = []  # a heap, so they are negated
        self._without_subset: UsageError | None = None

    def read(self, files: list[Path], rewards: Sequence[Reward], on_progress: Callable[[int], None]) -> None:
        roots = [build(reward) for reward in rewards]
        self._has_labels = not any(LABEL in root.reference_columns for root in roots)
        self.missing = [Missing()] * len(roots)
        for items, record in self._rows(files, roots):
            self.missing = [
                known.union(item.missing) for known, item in zip(self.missing, items, strict=True)
            ]
            self.rows += 1
            if _is_blank(items[0]):
                self.blank_rows += 1
            elif self._is_wanted(items[0], record):
                self._add(items, record)
            if self.rows % 1000 == 0:
                on_progress(self.rows)
        self._store.form_groups(self.options.group_size, self.options.limit)
        if self.options.logged and not self.logged:
            raise UsageError(f"--logged: no line of {files[0]} was logged for '{self.options.logged}'")
        if not self._store.value("SELECT count(*) FROM samples"):
            raise UsageError("the input has no completions to compare on")
        if self._without_subset and self.subsets.keys() == {NO_SUBSET}:
            raise self._without_subset

    def _rows(self, files: list[Path], roots: Sequence[Node]) -> Iterator[tuple[list[Item], Record | None]]:
        is_log = None
        for path in files:
            self.files.append(path)
            records = RecordReader()
            for items in read_for_each(path, roots, self.options.columns, self.options.encoding):
                row = items[0].row
                is_log = is_logged(row.data) if is_log is None else is_log
                if is_logged(row.data) != is_log:
                    raise row.error("the input mixes a log's lines with other rows. Compare them apart.")
                with refusing_malformed_line(row.place):
                    record = records.read(row.data) if is_log else None
                yield items, record
            if is_log is False:
                return

    def _is_wanted(self, item: Item, record: Record | None) -> bool:
        if record is None or self.options.logged not in (None, record.reward):
            return record is None
        if self.logged not in (None, record.reward):
            raise item.row.error(
                f"the log holds both {excerpt(self.logged)} and {excerpt(record.reward)}. "
                "Choose one with --logged NAME."
            )
        self.logged = record.reward
        return True

    def _add(self, items: list[Item], record: Record | None) -> None:
        item = items[0]
        row = read_columns(item.row.data) if record else item.row.data
        subset, labels = self._subset(item, row), self._labels(item)
        prompt = self._prompt(item, row)
        moment = (record.step, record.repeat) if record else ()
        benchmark_subset, benchmark_id = rewardbench.place_of(item) if item.chosen else (None, None)
        drawn = rewardbench.twins(benchmark_id) if benchmark_id else [prompt, *moment]
        if not self._admits(lot := int(digest([self.options.seed, drawn])[:15], 16)):
            return
        key = digest([prompt, *moment, self.rows if item.chosen else None])
        order = list(range(len(item.samples)))
        if item.chosen:  # or a reward that favours the first of a group would seem to know the answer
            random.Random(digest([self.options.seed, item.samples[0].completion])).shuffle(order)
        for position in order:
            facts = Facts(
                lot=lot,
                prompt=prompt,
                group_key=key,
                label=labels[position],
                is_preference=bool(item.chosen),
                length=len(read(item.samples[position]).written),
                subset=subset,
                benchmark_subset=benchmark_subset,
                benchmark_id=benchmark_id,
                step=record.step if record else None,
                time=record.time if record else None,
                rank=record.rank if record else 0,
            )
            readings = [each.samples[position] for each in items]
            self._store.add(facts, Texts(item.row.place, readings, record.score if record else None))

    def _labels(self, item: Item) -> Sequence[bool | None]:
        return item.chosen or (read_labels(item) if self._has_labels else [None] * len(item.samples))

    def _prompt(self, item: Item, row: dict[str, Any]) -> str:
        sample = item.samples[0]
        if item.chosen and not (self.options.columns.group or heading(row, "group")):
            sample = replace(sample, group=None)  # the reader's own, which is one for each row
        is_known = sample.prompt or sample.reference is not None or sample.group is not None
        return sample.group_key if is_known else f"row {self.rows}"

    def _subset(self, item: Item, row: dict[str, Any]) -> int | None:
        if not (by := self.options.by):
            return None
        value = column(row, by if by in row else heading(row, by.lower()) or by)
        if value is ABSENT and not self._without_subset:
            self._without_subset = UsageError(f"--by is '{by}', but no column is. {suggest(by, row)}")
        name = ("" if value is ABSENT or value is None else str(value).strip()) or NO_SUBSET
        if name not in self.subsets and len(self.subsets) == MAX_SUBSETS:
            raise item.row.error(f"--by {by} has over {MAX_SUBSETS} values. Choose a column with fewer.")
        return self.subsets.setdefault(name, len(self.subsets))

    def _admits(self, lot: int) -> bool:
        """Keeps the lowest lots: one pass, and the same groups in any order of the rows."""
        if not self.options.limit or lot in self._lots:
            return True
        if len(self._lots) == self.options.limit:
            if lot > -self._highest_lots[0]:
                return False
            self._lots.remove(leaving := -heapq.heappop(self._highest_lots))
            self._store.drop(leaving)
        self._lots.add(lot)
        heapq.heappush(self._highest_lots, -lot)
        return True
