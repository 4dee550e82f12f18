"""The only place where a failure becomes something else."""

import logging
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

from pydantic import Field

from rl_rewards.core.call import is_retry
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import FatalError
from rl_rewards.rewards.combine.base import Wrapper, combination_traits

logger = logging.getLogger(__name__)

WINDOW = 1000

# An outage is over once a run of successes is this many times the mean gap between its failures.
# If failures in fact go on at the same rate, the chance of such a run is about e to the minus this.
_RECOVERY_FACTOR = 20


@settings
class Tolerate(Wrapper):
    """Lets training go on through rare failures, such as a judge's timeout, and still stops it in an outage.

    Each failure is logged as a warning, and kept in the score's `parts["failure"]`.

    A server goes on after `max_rate` is exceeded, and forgets the failures once the scorer has recovered.
    After an outage, one success shows that. If the failures were scattered, the run of successes must exceed
    20 times the average gap between them. A sample that a client sends again is counted once.

    Args:
        reward: The reward that may fail.
        fallback: The score of a failed sample. Make it low, or the policy may learn to cause the failure.
            Without one the sample is masked: it is left out of training, where the trainer can do that.
        max_rate: The share of this process's last 1,000 samples that may fail. Beyond it, `RewardError` is
            raised. The default allows 50, so a stray failure does not stop a run and an outage does.

    Example:
        >>> from rl_rewards import Sample, Tolerate, as_reward
        >>> flaky = as_reward(lambda sample: 1 / len(sample.final_text))
        >>> Tolerate(flaky).score([Sample("Hi", "")])[0].status
        'masked'
        >>> Tolerate(flaky, fallback=-1).score([Sample("Hi", "")])[0].value
        -1.0
    """

    fallback: float | None = None
    max_rate: Annotated[float, Field(ge=0, le=1)] = 0.05

    @property
    def traits(self) -> Traits:
        return combination_traits(parts={"": self.reward}, per_caller=True, audited_as=self.reward)

    @cached_property
    def _recent(self) -> "_RecentFailures":
        return _RecentFailures(self.max_rate)

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        scores = await self.reward.ascore(samples)
        is_new = not is_retry()
        failed, peak, failure_at_peak = 0, 0, None
        for score in scores:
            recent = self._recent.add(score.status == "failed", is_new)
            if score.status == "failed":
                failed += 1
                if recent > peak:
                    peak, failure_at_peak = recent, score
        if failure_at_peak is None:
            return scores

        if peak / WINDOW > self.max_rate:
            raise FatalError(
                f"'{self.__name__}' failed {peak} times within {WINDOW} samples, which is over "
                f"max_rate={self.max_rate:g}: {failure_at_peak.reason}"
            ) from failure_at_peak.error
        counts = f"{failed} of {len(scores)} samples ({peak} of the last {WINDOW})"
        logger.warning("'%s' failed on %s: %s", self.__name__, counts, failure_at_peak.reason)
        return [self._let_through(score) if score.status == "failed" else score for score in scores]

    def _let_through(self, score: Score) -> Score:
        parts = {**score.parts, "failure": Score(None, "failed", score.reason, error=score.error)}
        if self.fallback is None:
            return Score(None, "masked", score.reason, parts)
        return Score(self.fallback, "ok", f"fallback after a failure: {score.reason}", parts)


class _RecentFailures:
    """Counts the failures among the last `WINDOW` samples, and forgets an outage that is over."""

    def __init__(self, max_rate: float) -> None:
        self._allowed = max(count for count in range(WINDOW + 1) if count / WINDOW <= max_rate)
        self._seen = 0
        self._successes_in_a_row = 0
        self._positions: deque[int] = deque()  # Each recent failure's position among the samples seen.

    def add(self, failed: bool, is_new: bool) -> int:
        """Note one outcome, and return the count of recent failures. A retried sample is not `is_new`."""
        self._successes_in_a_row = 0 if failed else self._successes_in_a_row + 1
        if is_new:
            self._seen += 1
            if failed:
                self._positions.append(self._seen)
            if self._positions and self._positions[0] <= self._seen - WINDOW:
                self._positions.popleft()
        is_over_limit = len(self._positions) > self._allowed
        if is_over_limit and self._successes_in_a_row > _RECOVERY_FACTOR * self._mean_gap():
            self._positions.clear()
        return max(len(self._positions), 1 if failed else 0)

    def _mean_gap(self) -> float:
        """Return the mean number of successes between the failures that exceeded the limit."""
        span = self._positions[-1] - self._positions[-1 - self._allowed]
        return (span - self._allowed) / max(self._allowed, 1)
