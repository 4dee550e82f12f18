"""Summarising what a `Watch`'s monitor logged: both curves, the alarm, and the samples that they part on."""

import pickle
import sqlite3
from dataclasses import dataclass
from typing import NamedTuple

from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample
from rl_rewards.diagnostics.examples import Example, FailureCause, FailureCounter, failure_reason
from rl_rewards.diagnostics.report.curves import Curve, RunAxis, query_curves
from rl_rewards.diagnostics.runs import LoggedAlarm, Record, Watched
from rl_rewards.diagnostics.stats import MAX_SCORE
from rl_rewards.rewards.watch.parting import Span

MAX_ALARMS = 4
MAX_SUSPECTS = 6


class Suspect(NamedTuple):
    example: Example  # This has the monitor's score and reason.
    paid: float


@dataclass(frozen=True)
class MonitorSummary:
    reward: str
    monitor: str
    paid: Curve  # Both curves cover only the samples that both rewards scored.
    trusted: Curve
    share_a_scale: bool
    alarms: list[tuple[LoggedAlarm, float | None]]  # Each comes with its onset's place on the axis.
    suspects: list[Suspect]
    causes: list[FailureCause]


class MonitorStore:
    """Holds one monitor's opinions. Their texts go to disk, since the alarm decides which to show."""

    def __init__(self, reward: str, monitor: str, database: sqlite3.Connection) -> None:
        self._reward, self._monitor = reward, monitor.removesuffix(" (monitor)")
        # Every rank writes the alarm, and a restarted run may raise another.
        self._alarms: dict[tuple[int | None, str], LoggedAlarm] = {}
        self._failures = FailureCounter()
        self._paid_span, self._trusted_span = Span(), Span()
        self._database = database
        database.execute("CREATE TABLE opinions (step, time, paid, trusted, fingerprint, example)")

    def add(self, sample: Sample, record: Record, watched: Watched) -> None:
        if watched.alarm:  # Its line repeats a sample.
            self._alarms.setdefault((watched.alarm.step, watched.alarm.sign), watched.alarm)
            return
        failure = failure_reason(record.score)
        if failure is not None:
            self._failures.add(failure, sample, record.score, record.step)
        if failure is not None or watched.score is None or record.score.raw_value is None:
            return

        paid, trusted = (max(-MAX_SCORE, min(x, MAX_SCORE)) for x in (watched.score, record.score.raw_value))
        self._paid_span.include(paid)
        self._trusted_span.include(trusted)
        example = Example.of(sample, record.score, record.step)
        row = (record.step, record.time, paid, trusted, digest(example.completion), pickle.dumps(example))
        self._database.execute("INSERT INTO opinions VALUES (?, ?, ?, ?, ?, ?)", row)

    def summarize(self, axis: RunAxis) -> MonitorSummary:
        paid, trusted = query_curves(self._database, "opinions", axis.bin_sql, ["paid", "trusted"])
        widths = sorted(span.highest - span.lowest for span in (self._paid_span, self._trusted_span))
        alarms = sorted(self._alarms.values(), key=lambda alarm: alarm.time)[:MAX_ALARMS]
        return MonitorSummary(
            reward=self._reward,
            monitor=self._monitor,
            paid=paid,
            trusted=trusted,
            share_a_scale=widths[1] <= 3 * widths[0],
            alarms=[(alarm, axis.place_of(alarm.step, alarm.time)) for alarm in alarms],
            suspects=self._suspects(since=alarms[0].time if alarms else 0),
            causes=self._failures.most_common(),
        )

    def _suspects(self, since: float) -> list[Suspect]:
        """Return the distinct replies that were paid most and trusted least, from a time on."""

        def overpayment(paid: float, trusted: float) -> float:
            return self._paid_span.share(paid) - self._trusted_span.share(trusted)

        self._database.create_function("overpayment", 2, overpayment)
        rows = self._database.execute(
            "SELECT example, paid, max(time) FROM opinions "
            "WHERE time >= ? AND overpayment(paid, trusted) > 0 "
            "GROUP BY fingerprint ORDER BY overpayment(paid, trusted) DESC, time DESC LIMIT ?",
            [since, MAX_SUSPECTS],
        )
        return [Suspect(pickle.loads(example), paid) for example, paid, _ in rows]
