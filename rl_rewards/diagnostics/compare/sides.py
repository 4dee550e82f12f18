"""The rewards that are compared, and getting their scores."""

import pickle
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rl_rewards.core.call import Call, score_batch
from rl_rewards.core.columns import Missing
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, part_name
from rl_rewards.core.tree import build
from rl_rewards.data.row import MAX_BYTES_HELD
from rl_rewards.diagnostics.compare.store import Store
from rl_rewards.diagnostics.examples import FailureCounter, failure_reason
from rl_rewards.diagnostics.pages.text import clip
from rl_rewards.runtime.loop import run_sync

LOGGED = "logged"

# Batches double while they are quick: a model is kept full, and a slow judge still shows progress.
_FIRST_BATCH, _LARGEST_BATCH, _QUICK_SECONDS = 16, 1024, 15


@dataclass
class Side:
    """A config, or the reward that wrote the log."""

    number: int
    name: str
    config: str | None  # None for the log's
    is_relative: bool = False  # it compares within a group, so its mean says nothing
    scored: int = 0
    skipped: int = 0
    failed: int = 0
    failures: FailureCounter = field(default_factory=FailureCounter)
    seconds: float = 0.0

    @property
    def seen(self) -> int:
        return self.scored + self.skipped + self.failed

    def record(self, store: Store, id_: int, sample: Sample, score: Score) -> None:
        """A failure that `Tolerate` masked or replaced is a failure all the same."""
        if (failure := failure_reason(score)) is not None:
            self.failed += 1
            self.failures.add(failure, sample, score)
        elif score.raw_value is None:
            self.skipped += 1
        else:
            self.scored += 1
            store.record(self.number, id_, score.raw_value, clip(str(score.reason), 600))


def names_of(configs: Sequence[str]) -> list[str]:
    """Each goes by its file's name, or by its whole path if another has that name too."""
    stems = [Path(config).stem for config in configs]
    counts = Counter([*stems, LOGGED])
    names = [LOGGED]
    for config, stem in zip(configs, stems, strict=True):
        names.append(part_name(stem if counts[stem] == 1 else config, names))
    return names[1:]


def score_with(
    reward: Reward, missing: Missing, side: Side, store: Store, on_progress: Callable[[], None]
) -> None:
    """In batches of whole groups. The reward is closed at the end, so one model is loaded at a time."""
    scope = build(reward).widest_scope
    side.is_relative = scope == "group"
    size, held = _FIRST_BATCH, 0
    batch: dict[int, Sample] = {}

    def score_pending() -> float:
        started = time.perf_counter()
        scores = run_sync(score_batch(reward, list(batch.values()), Call(missing)))
        side.seconds += (seconds := time.perf_counter() - started)
        for (id_, sample), score in zip(batch.items(), scores, strict=True):
            side.record(store, id_, sample, score)
        batch.clear()
        on_progress()
        return seconds

    with reward:
        for number, group in enumerate(store.unscored()):
            if len(batch) >= size or held >= MAX_BYTES_HELD:
                # Where batch mates can change a score, the clock must not choose them.
                is_quick, held = score_pending() < _QUICK_SECONDS or scope == "call", 0
                size = min(2 * size, _LARGEST_BATCH) if is_quick else size
            for id_, pickled in group:
                sample = pickle.loads(pickled).readings[side.number]
                # A prompt comes back at other steps of a run, and those are other groups.
                batch[id_] = replace(sample, group=number) if side.is_relative else sample
                held += len(pickled)
        score_pending()


def fail_the_rest(side: Side, store: Store, error: Exception) -> None:
    members = (id_ for group in store.unscored() for id_, _ in group)
    done, failure = side.seen, Score.failed(error)
    for position, id_ in enumerate(members):
        if position >= done:
            side.record(store, id_, store.texts(id_).readings[side.number], failure)


def logged_side(number: int, store: Store) -> Side:
    side = Side(number, LOGGED, None)
    for group in store.unscored():
        for id_, pickled in group:
            texts = pickle.loads(pickled)
            side.record(store, id_, texts.readings[0], texts.logged)
    return side
