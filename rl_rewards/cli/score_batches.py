"""Scoring a file's rows in batches, in their order."""

import time
from collections.abc import Iterator
from functools import reduce

from rl_rewards.core.call import Call, score_batch
from rl_rewards.core.columns import NOTHING_MISSING, Missing
from rl_rewards.core.reward import Reward
from rl_rewards.core.score import Score
from rl_rewards.core.tree import current_tree
from rl_rewards.data.row import MAX_BYTES_HELD
from rl_rewards.data.samples import Item
from rl_rewards.errors import UsageError
from rl_rewards.runtime.loop import run_sync

# Batches double while they are quick: a model is kept full, and a killed run loses little.
_FIRST_BATCH, _LARGEST_BATCH, _QUICK_SECONDS = 16, 1024, 15
_LARGEST_GROUP = 64  # how far a batch runs over to keep one prompt's rows together

Batch = list[tuple[Item, list[Score]]]


def in_batches(reward: Reward, items: Iterator[Item]) -> Iterator[Batch]:
    size, count, held = _FIRST_BATCH, 0, 0
    batch: list[Item] = []
    while True:
        try:
            item = next(items, None)
        except UsageError:
            yield scored(reward, batch)  # the rows before a bad one are not lost
            raise
        if item is None:
            yield scored(reward, batch)
            return
        is_full = count >= size or held >= MAX_BYTES_HELD
        is_overfull = count >= size + _LARGEST_GROUP or held >= 2 * MAX_BYTES_HELD
        if is_overfull or (is_full and not _same_prompt(batch[-1], item)):
            started = time.monotonic()
            yield scored(reward, batch)
            # Where batch mates can change a score, the clock must not choose them.
            if time.monotonic() - started < _QUICK_SECONDS or current_tree(reward).widest_scope == "call":
                size = min(2 * size, _LARGEST_BATCH)
            batch, count, held = [], 0, 0
        batch.append(item)
        count += len(item.samples) or 1
        held += item.row.size


def _same_prompt(first: Item, second: Item) -> bool:
    return bool(first.samples and second.samples) and first.samples[0].prompt == second.samples[0].prompt


def scored(reward: Reward, batch: list[Item]) -> Batch:
    samples = [sample for item in batch for sample in item.samples]
    missing = reduce(Missing.union, (item.missing for item in batch), NOTHING_MISSING)
    try:
        scores = iter(run_sync(score_batch(reward, samples, Call(missing))))
    except UsageError as error:  # a reward knows nothing of lines
        if not batch:
            raise
        first, last = batch[0].row.place, batch[-1].row.place.rpartition(", ")[2]
        raise UsageError(f"{error}\nThis came while scoring {first}, to {last}.") from error
    return [(item, [next(scores) for _ in item.samples]) for item in batch]
