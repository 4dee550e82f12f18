"""The reward that trains on one reward, while another gives a second opinion."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, replace
from functools import cached_property
from typing import Annotated

from pydantic import Field

from rl_rewards.core.call import current_call
from rl_rewards.core.check import Check
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import build, start
from rl_rewards.errors import FatalError, UsageError
from rl_rewards.rewards.combine.base import Wrapper, combination_traits
from rl_rewards.rewards.watch.findings import Alarm
from rl_rewards.rewards.watch.run import WatchedRun


@settings
class Watch(Wrapper):
    """Trains on one reward, and raises an alarm when a reward that you trust more stops agreeing with it.

    The scores are exactly those of `reward`. The monitor runs in the background, so no sample waits for it,
    and its failures only show in the metrics. Under a `Log`, its scores are recorded for `rl-rewards report`.

    Args:
        reward: The reward that the policy is paid.
        monitor: Any reward that you trust more, with higher scores for better replies. Give a function that
            computes for long its own `processes`, or it competes with training for Python's interpreter.
        share: The share of the groups that the monitor scores.
        stop: After the alarm, the next call raises `RewardError` on every rank. Otherwise the alarm is a
            warning and a metric.
        group_size: The completions of one prompt. Set it if the monitor compares a group's replies and the
            trainer sends them one at a time. Otherwise such a group is whole only after five minutes' pause.

    Example:
        >>> from rl_rewards import Verifier, Watch, as_reward
        >>> mentions = as_reward(lambda sample: sample.reference in sample.text)
        >>> with Watch(mentions, Verifier(), share=1) as reward:
        ...     reward(prompts=["2 + 2?"] * 2, completions=["4", "3, 4 or 5"], answer=["4"] * 2)
        [1.0, 1.0]
        >>> reward.metrics["agreement"], reward.alarm
        (0.5, None)
    """

    monitor: Reward
    share: Annotated[float, Field(gt=0, le=1)] = 0.05
    stop: bool = False
    _: KW_ONLY
    group_size: Annotated[int, Field(ge=2)] | None = None

    def __post_init__(self) -> None:
        for node in build(self.monitor).walk():
            if node.traits.borrows_gpu:
                raise UsageError(
                    f"Watch: the monitor '{node.name}' borrows the trainer's GPU, so it cannot run in the "
                    "background. Serve it on a GPU of its own, with `vllm serve` or `rl-rewards serve`, and "
                    "give Watch a Judge with its url, or a RemoteReward."
                )
        super().__post_init__()

    @property
    def alarm(self) -> Alarm | None:
        """The alarm, once it has been raised. It has the `step`, the `sign` and the `suspects`."""
        return self._run.findings.alarm

    @property
    def metrics(self) -> dict[str, float]:
        """What the trainer's and the server's metrics show of this watch."""
        return self._run.metrics

    @property
    def traits(self) -> Traits:
        return combination_traits(
            parts={"": self.reward},
            records=True,
            audited_as=self.reward,
            background=self.monitor,
            gauges=lambda: {f"watch/{name}": value for name, value in self.metrics.items()},
            to_ranks=lambda: self._run.to_ranks(),
            from_ranks=lambda messages: self._run.from_ranks(messages),
        )

    @cached_property
    def _run(self) -> WatchedRun:
        paid = replace(build(self.reward), name=self.__name__)
        monitor = build(self.monitor)
        # A reward that is paid too must not be used from the monitor's loop, nor be closed with the monitor.
        if {id(node.reward) for node in paid.walk()} & {id(node.reward) for node in monitor.walk()}:
            monitor = build(copy.deepcopy(self.monitor))
        return WatchedRun(paid, monitor, self.share, self.group_size)

    def setup(self) -> None:
        vars(self).pop("_run", None)  # The last run's findings stayed readable until now.
        _ = self._run

    def teardown(self) -> None:
        self._run.close()

    def self_check(self) -> Iterator[Check]:
        """Check the monitor too, because a run would go on without it."""
        monitor = start(self._run.monitor.reward)
        yield Check("monitor", f"'{monitor.name}' starts", passed=True)
        for node in monitor.walk_local():
            for check in node.reward.self_check():
                yield replace(check, name=f"monitor: {check.name}")

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        if self.stop and self.alarm:
            raise FatalError(f"Watch has stopped the run on '{self.__name__}'. {self.alarm}")
        scores = await self.reward.ascore(samples)
        call = current_call.get()
        if not call.is_retry:
            self._run.offer(samples, scores, call)
        return scores
