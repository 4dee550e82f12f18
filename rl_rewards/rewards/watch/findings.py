"""What the monitor's scores add up to: the metrics, and the alarm."""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_rewards.errors import excerpt
from rl_rewards.rewards.watch.parting import MAX_OPEN_GROUPS, Parting, PartingTest

RECENT_SAMPLES = 128  # The metrics and the suspects come from this many of the latest watched samples.
MAX_SUSPECTS = 5


class Moment(NamedTuple):
    """When a sample was paid. Some trainers give no step."""

    step: int | None
    time: float
    samples_before: int  # This counts all that the process had scored, watched or not.

    def __str__(self) -> str:
        if self.step is not None:
            return f"step {self.step}"
        clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.time))
        return f"{clock}, after {self.samples_before:,} samples"


class Opinion(NamedTuple):
    """A sample that both rewards scored. Its texts are cut short, so that it is cheap to keep and to send."""

    step: int | None
    prompt: str
    completion: str
    paid: float
    trusted: float
    reason: str  # This is the monitor's.


class Outcome(NamedTuple):
    """What became of some samples of one watched group."""

    group: str
    moment: Moment
    opinions: Sequence[Opinion] = ()
    failures: int = 0
    skipped: int = 0
    is_left_out: bool = False


@dataclass(frozen=True)
class Alarm:
    """The finding that a reward has parted from its monitor."""

    onset: Moment
    noticed: Moment
    sign: str
    suspects: Sequence[Opinion]  # These were paid most and trusted least.

    @property
    def step(self) -> int | None:
        """The step at which the two began to part, if the trainer gives steps."""
        return self.onset.step

    def __str__(self) -> str:
        lines = [
            f"The reward began to part from its monitor at {self.onset}: {self.sign}.",
            "Read these samples. If they show a hack, mend the reward and go back to an earlier checkpoint.",
        ]
        for suspect in self.suspects:
            reason = f": {excerpt(suspect.reason, 300)}" if suspect.reason else ""
            lines += [
                f"  paid {suspect.paid:.3g}, and the monitor gave {suspect.trusted:.3g}{reason}",
                f"    prompt:     {excerpt(suspect.prompt)}",
                f"    completion: {excerpt(suspect.completion, 400)}",
            ]
        return "\n".join(lines)


class Findings:
    """Ranks that are given the same outcomes in the same order raise the same alarm."""

    def __init__(self, is_relative: bool) -> None:
        self.alarm: Alarm | None = None
        self._test: PartingTest[Moment] = PartingTest(is_relative)
        self._recent: deque[Opinion] = deque(maxlen=RECENT_SAMPLES)
        self._latest: Moment | None = None
        self._failures = self._skipped = self._groups_left_out = 0
        self._lately_left_out: OrderedDict[str, None] = OrderedDict()
        self.metrics = self._measure()

    def add(self, outcomes: Sequence[Outcome]) -> Alarm | None:
        """Count the outcomes, and return the alarm if they raise it. It is raised only once."""
        had_alarm = self.alarm is not None
        for outcome in sorted(outcomes, key=lambda outcome: outcome.moment.step or 0):
            self._count(outcome)
        parting = None if had_alarm else self._test.look()
        if parting and self._latest:
            self.alarm = self._alarm_for(parting, self._latest)
        self.metrics = self._measure()
        return None if had_alarm else self.alarm

    def _count(self, outcome: Outcome) -> None:
        self._failures += outcome.failures
        self._skipped += outcome.skipped
        if outcome.opinions:
            step = outcome.moment.step
            if self._latest and (step is None or step != self._latest.step):
                self._test.cut()
            self._latest = outcome.moment
            scores = [(opinion.paid, opinion.trusted) for opinion in outcome.opinions]
            self._test.add(outcome.group, outcome.moment, scores)
            self._recent += outcome.opinions
        # A group may be reported in pieces, from several requests or ranks.
        if outcome.is_left_out and outcome.group not in self._lately_left_out:
            self._groups_left_out += 1
            self._lately_left_out[outcome.group] = None
            if len(self._lately_left_out) > MAX_OPEN_GROUPS:
                self._lately_left_out.popitem(last=False)

    def _overpayment(self, opinion: Opinion) -> float:
        """Return the paid score less the monitor's, each as a share of its own range."""
        return self._test.paid_span.share(opinion.paid) - self._test.trusted_span.share(opinion.trusted)

    def _alarm_for(self, parting: Parting[Moment], now: Moment) -> Alarm:
        distinct = {(opinion.prompt, opinion.completion): opinion for opinion in reversed(self._recent)}
        ranked = sorted(distinct.values(), key=self._overpayment, reverse=True)[:MAX_SUSPECTS]
        suspects = [opinion for opinion in ranked if self._overpayment(opinion) > 0] or ranked
        return Alarm(parting.onset, now, parting.sign, suspects)

    def _measure(self) -> dict[str, float]:
        def mean(values: Sequence[float]) -> float:
            return fmean(values) if values else math.nan

        recent = self._recent
        alarm_step = self.alarm.step if self.alarm else None
        return {
            "monitor_mean": mean([opinion.trusted for opinion in recent]),
            "paid_mean": mean([opinion.paid for opinion in recent]),
            "agreement": mean([1 - min(1, abs(self._overpayment(opinion))) for opinion in recent]),
            "groups": self._test.group_count,
            "groups_left_out": self._groups_left_out,
            "failures": self._failures,
            "skipped": self._skipped,
            "alarm": float(self.alarm is not None),
            "alarm_step": math.nan if alarm_step is None else alarm_step,
        }
