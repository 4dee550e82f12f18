"""Scoring the stored samples with each of the compared rewards."""

import itertools
import pickle
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rl_rewards.core.call import Call, score_batch
from rl_rewards.core.columns import Missing
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, part_name
from rl_rewards.core.tree import Node, current_tree
from rl_rewards.data.rows import MAX_BYTES_HELD
from rl_rewards.diagnostics.compare.store import Payload, SampleStore
from rl_rewards.diagnostics.examples import MAX_REASON_LENGTH, FailureCounter, failure_reason
from rl_rewards.errors import clip
from rl_rewards.rewards.served import COMMANDS_BATCHES, compared_anywhere
from rl_rewards.runtime.loop import run_sync

LOGGED_NAME = "logged"

# The batch size doubles after each quick batch. That keeps a model busy, and a slow judge shows progress.
_MIN_BATCH_SIZE = 16
_MAX_BATCH_SIZE = 1024
_MAX_QUICK_SECONDS = 15


@dataclass
class ComparedReward:
    """A config, or the reward that wrote the log, with the counts of its outcomes."""

    index: int
    name: str
    config: str | None  # This is None for the log's reward.
    is_relative: bool = False  # The reward compares within a group, so its mean says nothing.
    scored: int = 0
    skipped: int = 0
    failed: int = 0
    failures: FailureCounter = field(default_factory=FailureCounter)
    seconds: float = 0.0

    @property
    def done(self) -> int:
        return self.scored + self.skipped + self.failed

    def record(self, store: SampleStore, sample_id: int, sample: Sample, score: Score) -> None:
        """Count a sample's outcome, and store its raw score if it has one."""
        failure = failure_reason(score)  # This also finds a failure that `Tolerate` masked or replaced.
        if failure is not None:
            self.failed += 1
            self.failures.add(failure, sample, score)
        elif score.raw_value is None:
            self.skipped += 1
        else:
            self.scored += 1
            store.set_score(
                self.index, sample_id, score.raw_value, clip(str(score.reason), MAX_REASON_LENGTH)
            )


def name_configs(configs: Sequence[str]) -> list[ComparedReward]:
    """Name each config after its file. If another has that name too, the whole path is the name."""
    stems = [Path(config).stem for config in configs]
    stem_counts = Counter([*stems, LOGGED_NAME])
    taken = [LOGGED_NAME]
    rewards = []
    for index, (config, stem) in enumerate(zip(configs, stems, strict=True)):
        name = part_name(stem if stem_counts[stem] == 1 else config, taken)
        taken.append(name)
        rewards.append(ComparedReward(index, name, config))
    return rewards


def score_all(
    compared: ComparedReward,
    root: Node,
    missing: Missing,
    store: SampleStore,
    on_progress: Callable[[], None],
) -> None:
    """Score the samples in batches of whole groups. Then close the reward, to make room for the next one."""
    batch: dict[int, Sample] = {}  # The keys are the samples' ids.

    def score_pending() -> float:
        """Score and empty the batch, and return the seconds that the reward took."""
        started = time.perf_counter()
        scores = run_sync(score_batch(root.reward, list(batch.values()), call))
        seconds = time.perf_counter() - started
        compared.seconds += seconds
        for (sample_id, sample), score in zip(batch.items(), scores, strict=True):
            compared.record(store, sample_id, sample, score)
        batch.clear()
        on_progress()
        return seconds

    batch_size, batch_bytes = _MIN_BATCH_SIZE, 0
    with root.reward:
        together = run_sync(compared_anywhere(current_tree(root.reward)))
        compared.is_relative = together is not None
        call = Call(missing, split_by="" if together else COMMANDS_BATCHES)
        for group_number, group in enumerate(store.pickled_groups()):
            if together != "batch" and (len(batch) >= batch_size or batch_bytes >= MAX_BYTES_HELD):
                seconds = score_pending()
                batch_bytes = 0
                # With the scope "call", batch mates can change a score, so the clock must not choose them.
                if seconds < _MAX_QUICK_SECONDS or root.widest_scope == "call":
                    batch_size = min(2 * batch_size, _MAX_BATCH_SIZE)
            for sample_id, pickled in group:
                payload: Payload = pickle.loads(pickled)
                sample = payload.samples[compared.index]
                if compared.is_relative:
                    # A batch may hold one prompt from several steps of a run, and those are separate groups.
                    sample = replace(sample, group=group_number)
                batch[sample_id] = sample
                batch_bytes += len(pickled)
        score_pending()


def fail_the_rest(compared: ComparedReward, store: SampleStore, error: Exception) -> None:
    """Record a failure for each sample that a reward had not reached when it stopped."""
    failure = Score.failed(error)
    all_samples = itertools.chain.from_iterable(store.pickled_groups())
    for sample_id, pickled in itertools.islice(all_samples, compared.done, None):
        payload: Payload = pickle.loads(pickled)
        compared.record(store, sample_id, payload.samples[compared.index], failure)


def record_logged_scores(index: int, store: SampleStore) -> ComparedReward:
    """Enter a log's own scores into the comparison, as the reward with this index."""
    compared = ComparedReward(index, LOGGED_NAME, config=None)
    for group in store.pickled_groups():
        for sample_id, pickled in group:
            payload = pickle.loads(pickled)
            compared.record(store, sample_id, payload.samples[0], payload.logged_score)
    return compared
