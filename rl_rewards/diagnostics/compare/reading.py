"""Reading the input's rows into the store, as all of its groups or as a seeded sample of them."""

import heapq
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_rewards.core.columns import ABSENT, Missing, column
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import read
from rl_rewards.core.tree import Node
from rl_rewards.data.cells import find_column
from rl_rewards.data.log import is_logged, read_columns
from rl_rewards.data.samples import Columns, Item, read_for_each, read_labels
from rl_rewards.diagnostics.compare import rewardbench
from rl_rewards.diagnostics.compare.store import Metadata, Payload, SampleStore
from rl_rewards.diagnostics.runs import Record, RecordReader, is_from_run, refusing_malformed_line
from rl_rewards.errors import UsageError, excerpt, suggest

MAX_SUBSETS = 200
NO_SUBSET = "(none)"


@dataclass(frozen=True)
class InputOptions:
    """The command's options for reading. Each field has its option's name."""

    columns: Columns
    encoding: str | None
    by: str | None
    limit: int | None
    seed: int
    group_size: int | None
    logged: str | None


class InputReader:
    """Reads the input once for all configs, and remembers what it found."""

    def __init__(self, store: SampleStore, options: InputOptions) -> None:
        self.options = options
        self.files: list[Path] = []
        self.rows = 0
        self.blank_rows = 0
        self.evaluation_rows = 0
        self.subset_numbers: dict[str, int] = {}  # The keys are the values of the `--by` column.
        self.logged_reward: str | None = None  # If the input is a log, this names the reward that wrote it.
        self.missing: list[Missing] = []  # This says, for each config, what the input has no column for.
        self._store = store
        self._roots: Sequence[Node] = ()
        self._kept_keys: set[int] = set()
        self._negated_key_heap: list[int] = []  # The negation puts the highest kept key on top.
        self._by_column_error: UsageError | None = None

    def read(self, files: list[Path], roots: Sequence[Node], on_progress: Callable[[int], None]) -> None:
        """Fill the store and form its groups. Only if the first file is a log are the others read too."""
        self._roots = list(roots)
        self.missing = [Missing()] * len(roots)
        for items, record in self._rows(files, roots):
            self.rows += 1
            for index, item in enumerate(items):
                self.missing[index] = self.missing[index].union(item.missing)
            if _is_blank(items[0]):
                self.blank_rows += 1
            elif record is None:
                self._add_row(items, None)
            elif (self.options.logged or record.reward) == record.title:
                self._set_logged_reward(record.title, items[0])
                self._add_row(items, record)
            elif record.is_evaluation and not self.options.logged:
                self.evaluation_rows += 1
            if self.rows % 1000 == 0:
                on_progress(self.rows)
        self._roots = ()  # Each reward is freed once it has scored.
        self._store.form_groups(self.options.group_size, self.options.limit)

        if self.options.logged and not self.logged_reward:
            raise UsageError(f"--logged: no line of {files[0]} was logged for '{self.options.logged}'")
        if not self._store.scalar("SELECT count(*) FROM samples"):
            raise UsageError("the input has no completions to compare on")
        # Some rows may lack the `--by` column. It is an error only if no row gave a value.
        if self._by_column_error and self.subset_numbers.keys() == {NO_SUBSET}:
            raise self._by_column_error

    def _rows(self, files: list[Path], roots: Sequence[Node]) -> Iterator[tuple[list[Item], Record | None]]:
        """Yield each row as each config reads it. A log's line comes with its record."""
        is_log = None  # The first row decides.
        for path in files:
            self.files.append(path)
            record_reader = RecordReader()
            for items in read_for_each(path, roots, self.options.columns, self.options.encoding):
                row = items[0].row
                if is_log is None:
                    is_log = is_from_run(row)
                elif is_from_run(row) != is_log:
                    raise row.error("the input mixes a log's lines with other rows. Compare them apart.")
                record = None
                if is_log:
                    with refusing_malformed_line(row.place):
                        record = record_reader.read(row.data)
                yield items, record
            if is_log is False:
                return

    def _set_logged_reward(self, name: str, item: Item) -> None:
        if self.logged_reward not in (None, name):
            raise item.row.error(
                f"the log holds both {excerpt(self.logged_reward)} and {excerpt(name)}. "
                "Choose one with --logged NAME."
            )
        self.logged_reward = name

    def _add_row(self, items: list[Item], record: Record | None) -> None:
        item = items[0]
        is_preference = bool(item.chosen)
        columns = read_columns(item.row.data) if is_logged(item.row.data) else item.row.data
        subset = self._subset_number(item, columns)
        labels = item.chosen if is_preference else read_labels(item, self._roots)
        rewardbench_subset, rewardbench_id = rewardbench.identify(item) if is_preference else (None, None)

        # In a log, a prompt forms a new group at each step. A preference row is a group by itself.
        prompt_key = self._prompt_key(item, columns)
        prompt_at_step = [prompt_key, record.step, record.repeat] if record else [prompt_key]
        group_key = digest([*prompt_at_step, self.rows if is_preference else None])

        # RewardBench scores the two rows of a Ties question together, so `--limit` must draw both or neither.
        drawn_unit = rewardbench.ties_question(rewardbench_id) if rewardbench_id else prompt_at_step
        random_key = int(digest([self.options.seed, drawn_unit])[:15], 16)  # 60 bits fit SQLite's integers.
        if not self._make_room_for(random_key):
            return

        positions = list(range(len(item.samples)))
        if is_preference:
            # The chosen reply comes first, so a reward that favours the first would seem to know the answer.
            random.Random(digest([self.options.seed, item.samples[0].completion])).shuffle(positions)
        for position in positions:
            meta = Metadata(
                random_key=random_key,
                prompt_key=prompt_key,
                group_key=group_key,
                label=labels[position],
                is_preference=is_preference,
                length=len(read(item.samples[position]).written),
                subset=subset,
                rewardbench_subset=rewardbench_subset,
                rewardbench_id=rewardbench_id,
                step=record.step if record else None,
                time=record.time if record else None,
                rank=record.rank if record else 0,
            )
            samples = [config_item.samples[position] for config_item in items]
            self._store.add(meta, Payload(item.row.place, samples, record.score if record else None))

    def _prompt_key(self, item: Item, columns: dict[str, Any]) -> str:
        """Return a key that the rows of one prompt share."""
        sample = item.samples[0]
        has_group_column = self.options.columns.group or find_column(columns, "group")
        if item.chosen and not has_group_column:
            # Each preference row was given a made-up group, which would hide that two rows share a prompt.
            sample = replace(sample, group=None)
        if sample.prompt or sample.reference is not None or sample.group is not None:
            return sample.group_key
        return f"row {self.rows}"

    def _subset_number(self, item: Item, columns: dict[str, Any]) -> int | None:
        """Return the number that stands for the row's value in the `--by` column."""
        by = self.options.by
        if not by:
            return None
        spelling = by
        if by not in columns:
            spelling = find_column(columns, by.lower()) or by
        value = column(columns, spelling)
        if value is ABSENT and self._by_column_error is None:
            self._by_column_error = UsageError(f"--by is '{by}', but no column is. {suggest(by, columns)}")

        name = NO_SUBSET
        if value is not ABSENT and value is not None:
            name = str(value).strip() or NO_SUBSET
        if name not in self.subset_numbers and len(self.subset_numbers) == MAX_SUBSETS:
            raise item.row.error(f"--by {by} has over {MAX_SUBSETS} values. Choose a column with fewer.")
        return self.subset_numbers.setdefault(name, len(self.subset_numbers))

    def _make_room_for(self, random_key: int) -> bool:
        """Tell whether a key is among the `--limit` lowest so far, and remove the samples that it displaces.

        This draws the groups in one pass, and the order of the rows does not matter.
        """
        if not self.options.limit or random_key in self._kept_keys:
            return True
        if len(self._kept_keys) == self.options.limit:
            highest_key = -self._negated_key_heap[0]
            if random_key > highest_key:
                return False
            heapq.heappop(self._negated_key_heap)
            self._kept_keys.remove(highest_key)
            self._store.remove(highest_key)
        self._kept_keys.add(random_key)
        heapq.heappush(self._negated_key_heap, -random_key)
        return True


def _is_blank(item: Item) -> bool:
    """Tell whether a row has no replies to choose between, as a table's row of totals has none."""
    if not item.samples:
        return True
    return bool(item.chosen) and all(sample.completion == "" for sample in item.samples)
