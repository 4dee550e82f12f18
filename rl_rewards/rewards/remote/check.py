"""The rows of `rl-rewards check` for a reward that asks a server."""

import copy
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.runtime.http.faults import Fault, Rejected
from rl_rewards.runtime.http.urls import parse_urls, public

_PATIENCE_SECONDS = 60


def ask_each_replica(reward: Any, samples: Sequence[Sample]) -> Iterator[tuple[Check, list[Score]]]:
    """Ask each replica by itself and with no retries, so that a dead one cannot hide behind the others."""
    for url in parse_urls(reward.url):
        alone = copy.copy(reward)  # The copy has the settings only, as a pickle does.
        alone.url, alone.retry_seconds = [str(url)], 0
        alone.timeout = min(reward.timeout, _PATIENCE_SECONDS)
        began = time.perf_counter()
        try:
            with alone:
                scores = alone.score(samples)
        except RewardError as error:
            scores = [Score.failed(error)]
        yield _reachable(public(url), scores, time.perf_counter() - began), scores


def _reachable(url: str, scores: Sequence[Score], seconds: float) -> Check:
    for score in scores:
        if isinstance(score.error, Fault) and not isinstance(score.error, Rejected):
            return Check("reachable", score.reason, False)
    return Check("reachable", f"{url} answered in {seconds:.2f} s", True, figures={"seconds": seconds})


def server_rows(reward: Any, reads_columns: bool) -> Iterator[Check]:
    """Yield the rows for each replica. A server that `reads_columns` may refuse a made-up sample."""
    sample = Sample("What is 2 + 2?", "The answer is 4.", "4")
    for reachable, (score,) in ask_each_replica(reward, [sample]):
        yield reachable
        if not reachable.passed:
            continue
        if score.status == "ok":
            yield Check("score", f"{score.value:.4g} for a made-up sample", True)
        else:
            excused = score.status == "skipped" or (reads_columns and isinstance(score.error, UsageError))
            yield Check("score", f"none for a made-up sample: {score.reason}", None if excused else False)
