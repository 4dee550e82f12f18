"""How `rl-rewards score` cuts a file into calls of the reward, so that memory does not grow with the file."""

import itertools
import pickle
import sqlite3
import time
from collections.abc import Iterable, Iterator

from rl_rewards.core.call import Call, score_batch
from rl_rewards.core.columns import NOTHING_MISSING
from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node, current_tree
from rl_rewards.data.rows import MAX_BYTES_HELD
from rl_rewards.data.samples import Item
from rl_rewards.errors import UsageError
from rl_rewards.rewards.served import COMMANDS_BATCHES, Compared
from rl_rewards.runtime.loop import run_sync

# A batch doubles in size while it is quick. That keeps a model busy, and a killed run loses little.
MIN_BATCH_SIZE = 16
MAX_BATCH_SIZE = 1024
MAX_QUICK_SECONDS = 15
MAX_BATCH_OVERRUN = 64  # A batch takes this many more samples to keep one prompt's rows together.

ScoredBatch = list[tuple[Item, list[Score]]]


def score_in_batches(reward: Reward, items: Iterator[Item]) -> Iterator[ScoredBatch]:
    """Yield the scored rows a batch at a time, in their order."""
    batch_size = MIN_BATCH_SIZE
    batch: list[Item] = []
    sample_count = byte_count = 0
    while True:
        try:
            item = next(items, None)
        except UsageError:
            # The rows before a bad one are still written.
            yield _score_items(reward, batch, COMMANDS_BATCHES)
            raise
        if item is None:
            yield _score_items(reward, batch, COMMANDS_BATCHES)
            return

        is_full = sample_count >= batch_size or byte_count >= MAX_BYTES_HELD
        is_overfull = sample_count >= batch_size + MAX_BATCH_OVERRUN or byte_count >= 2 * MAX_BYTES_HELD
        if is_overfull or (is_full and not _have_same_prompt(batch[-1], item)):
            started = time.monotonic()
            yield _score_items(reward, batch, COMMANDS_BATCHES)
            batch_size = _next_size(reward, batch_size, time.monotonic() - started)
            batch = []
            sample_count = byte_count = 0
        batch.append(item)
        sample_count += max(len(item.samples), 1)
        byte_count += item.row.size


class WholeGroups:
    """Scores a file for a reward that compares a group's members, which can be anywhere in the file.

    The rows wait on disk. They are scored some groups at a time, and come back in their order.
    """

    def __init__(
        self, reward: Reward, compared: Compared, items: Iterable[Item], database: sqlite3.Connection
    ) -> None:
        self._reward, self._database = reward, database
        root = current_tree(reward)
        database.executescript("""
            CREATE TABLE rows (number INTEGER PRIMARY KEY, group_key, item);
            CREATE TABLE results (number INTEGER PRIMARY KEY, scores);
        """)
        rows = (
            (number, "" if compared == "batch" else _group_key(item, root), pickle.dumps(item))
            for number, item in enumerate(items)
        )
        database.executemany("INSERT INTO rows VALUES (?, ?, ?)", rows)
        database.execute("CREATE INDEX rows_by_group ON rows (group_key)")

    def items(self) -> Iterator[Item]:
        return (pickle.loads(item) for (item,) in self._database.execute("SELECT item FROM rows"))

    def batches(self, first_row: int) -> Iterator[ScoredBatch]:
        """Yield the rows from `first_row` on. The earlier ones are scored again only as their group mates."""
        keys = self._database.execute(
            "SELECT group_key FROM rows GROUP BY 1 HAVING max(number) >= ? ORDER BY min(number)", [first_row]
        )
        next_row, batch_size = first_row, MIN_BATCH_SIZE
        while batch := self._take_groups(keys, batch_size):
            started = time.monotonic()
            scored = _score_items(self._reward, list(batch.values()))
            batch_size = _next_size(self._reward, batch_size, time.monotonic() - started)
            results = {number: scores for number, (_, scores) in zip(batch, scored, strict=True)}

            ready = []
            while next_row in results:
                ready.append((batch[next_row], results.pop(next_row)))
                next_row += 1
            yield ready
            waiting = [(number, pickle.dumps(scores)) for number, scores in results.items()]
            self._database.executemany("INSERT INTO results VALUES (?, ?)", waiting)
            while ready := self._take_results(next_row):
                next_row += len(ready)
                yield ready

    def _take_groups(self, keys: Iterator[tuple[str]], batch_size: int) -> dict[int, Item]:
        """Return the next groups' rows by their numbers, in the file's order."""
        batch = {}
        sample_count = byte_count = 0
        for key in keys:
            for number, item in self._database.execute(
                "SELECT number, item FROM rows WHERE group_key = ?", key
            ):
                batch[number] = pickle.loads(item)
                sample_count += max(len(batch[number].samples), 1)
                byte_count += len(item)
            if sample_count >= batch_size or byte_count >= MAX_BYTES_HELD:
                break
        return dict(sorted(batch.items()))

    def _take_results(self, first_row: int) -> ScoredBatch:
        """Return a few scored rows that follow one another from `first_row`."""
        found = self._database.execute(
            "SELECT number, item, scores FROM results JOIN rows USING (number) WHERE number >= ? "
            "ORDER BY number LIMIT ?",
            [first_row, MIN_BATCH_SIZE],
        )
        return [
            (pickle.loads(item), pickle.loads(scores))
            for expected, (number, item, scores) in enumerate(found, first_row)
            if number == expected
        ]


def _group_key(item: Item, root: Node) -> str:
    """Return a key that all rows of a group share."""
    if not item.samples:
        return ""
    sample = item.samples[0]
    # A reward with a `reference_column` groups by another reference, so only the prompt is sure to be shared.
    # A reward on a server may have one, unknown to us.
    may_differ = root.reference_columns or root.widest_scope != "group"
    return digest([sample.prompt]) if sample.group is None and may_differ else sample.group_key


def _next_size(reward: Reward, batch_size: int, seconds: float) -> int:
    # Under the scope "call", batch mates can change a score, so the clock must not choose them.
    if seconds < MAX_QUICK_SECONDS or any(node.scope == "call" for node in current_tree(reward).walk()):
        return min(2 * batch_size, MAX_BATCH_SIZE)
    return batch_size


def _have_same_prompt(first: Item, second: Item) -> bool:
    if not first.samples or not second.samples:
        return False
    return first.samples[0].prompt == second.samples[0].prompt


def _score_items(reward: Reward, items: list[Item], split_by: str = "") -> ScoredBatch:
    """Score the samples of some rows in one call."""
    samples = []
    missing = NOTHING_MISSING
    for item in items:
        samples += item.samples
        missing = missing.union(item.missing)
    try:
        scores = iter(run_sync(score_batch(reward, samples, Call(missing, split_by=split_by))))
    except UsageError as error:
        if not items:
            raise
        # A reward does not know the lines that its samples came from.
        first = items[0].row.place
        last_line = items[-1].row.place.rpartition(", ")[2]
        raise UsageError(f"{error}\nThis came while scoring {first}, to {last_line}.") from error
    return [(item, list(itertools.islice(scores, len(item.samples)))) for item in items]
