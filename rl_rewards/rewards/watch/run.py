"""One run under a `Watch`: from the paid samples to the monitor, the other ranks, the log and the alarm."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rl_rewards.core.call import Call
from rl_rewards.core.columns import check_tree_inputs, split_by_picklable
from rl_rewards.core.sample import Sample, read, with_markup
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.core.tree import Node
from rl_rewards.data.log import LogFile, monitor_line
from rl_rewards.errors import clip
from rl_rewards.rewards.watch.background import Backlog
from rl_rewards.rewards.watch.findings import Alarm, Findings, Opinion, Outcome
from rl_rewards.rewards.watch.picking import Picker, Piece
from rl_rewards.runtime.ranks import process_rank

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 60


class RankMessage(NamedTuple):
    """What a rank tells the others at the end of a trainer's call."""

    outcomes: list[Outcome]
    pieces: list[Piece]  # These wait to be joined, for a monitor that needs whole groups.


class WatchedRun:
    """The trainer's thread, the shared loop and the monitor's loop all use it."""

    def __init__(self, paid: Node, monitor: Node, share: float, group_size: int | None) -> None:
        self._paid, self.monitor = paid, monitor
        self._needs_groups = monitor.widest_scope == "group"
        group_size = group_size or monitor.group_size
        self._picker = Picker(share, group_size)
        self._backlog = Backlog(monitor.reward, self._needs_groups, group_size, self._on_scored)
        self.findings = Findings(is_relative=self._needs_groups)

        self._lock = threading.Lock()
        self._call: Call | None = None  # This is the latest call, with only the facts that the monitor needs.
        self._has_other_ranks = False
        self._unsent = RankMessage([], [])
        self._logs: dict[Path, LogFile] = {}
        self._log_paths = {node.traits.log_path for node in paid.walk() if node.traits.log_path}
        self._last_warning = -float("inf")

    @property
    def metrics(self) -> dict[str, float]:
        return {**self.findings.metrics, "waiting": self._backlog.size}

    def offer(self, samples: Sequence[Sample], scores: Sequence[Score], call: Call) -> None:
        """Hand the watched ones among a call's samples to the monitor, without waiting for it."""
        if self._call is None:
            # A monitor that lacks its column would watch nothing for a week, so the first call refuses it.
            check_tree_inputs(self.monitor, samples, call.missing)
        with self._lock:
            self._call, self._has_other_ranks = call.portable(), call.has_other_ranks
            self._log_paths = self._log_paths.union(call.logs)
            pieces = [self._with_paid_rewards_markup(piece) for piece in self._picker.pick(samples, scores)]
            if self._needs_groups and self._has_other_ranks:
                self._unsent.pieces.extend(map(_picklable, pieces))
                return
        self._start(pieces)

    def to_ranks(self) -> RankMessage:
        with self._lock:
            message, self._unsent = self._unsent, RankMessage([], [])
        return message

    def from_ranks(self, messages: Sequence[RankMessage]) -> None:
        """Add every rank's outcomes, in the same order on each. A split group goes to its first rank."""
        self._add([outcome for message in messages for outcome in message.outcomes])
        groups: dict[str, tuple[int, Piece]] = {}
        for rank, message in enumerate(messages):
            for piece in message.pieces:
                if piece.group in groups:
                    owner, earlier = groups[piece.group]
                    groups[piece.group] = owner, earlier.joined(piece)
                else:
                    groups[piece.group] = rank, piece
        self._start([piece for owner, piece in groups.values() if owner == process_rank()])

    def close(self) -> None:
        self._backlog.close()
        self._add(self.to_ranks().outcomes)  # No exchange follows, and an alarm may be due.
        for log in list(self._logs.values()):
            log.close()

    def _with_paid_rewards_markup(self, piece: Piece) -> Piece:
        """The monitor reads the same policy, so a `prefill` or `tags` on the paid reward hold for it too."""
        prefill = next((node.prefill for node in self._paid.walk() if node.prefill is not None), None)
        tags = self._paid.all_tags
        return piece._replace(samples=[with_markup(sample, prefill, tags) for sample in piece.samples])

    def _start(self, pieces: Sequence[Piece]) -> None:
        left_out = self._backlog.offer(pieces, self._call) if self._call else []
        if left_out:
            self._warn("has fallen behind, so groups are left out. Lower share, or serve more copies of it")
            self._report([Outcome(piece.group, piece.moment, is_left_out=True) for piece in left_out])

    def _on_scored(self, piece: Piece, trusted_scores: Sequence[Score]) -> None:
        opinions, lines, failures = [], [], 0
        for sample, score, trusted in zip(piece.samples, piece.scores, trusted_scores, strict=True):
            paid = None if _failure_in(score) else score.raw_value
            failure = _failure_in(trusted)
            if failure:
                failures += 1
                self._warn(f"failed, and training goes on: {failure.reason}")
            elif paid is not None and trusted.raw_value is not None:
                texts = clip(sample.question, 300), clip(read(sample).written, 1000)
                reason = clip(trusted.reason, 600)
                opinions.append(Opinion(piece.moment.step, *texts, paid, trusted.raw_value, reason))
            if self._log_paths:
                watched = {"reward": self._paid.name, "score": paid}
                lines.append(monitor_line(self.monitor.name, piece.moment.time, sample, trusted, watched))
        self._write(lines)
        skipped = sum(score.status == "skipped" for score in trusted_scores)
        self._report([Outcome(piece.group, piece.moment, opinions, failures, skipped)])

    def _report(self, outcomes: Sequence[Outcome]) -> None:
        with self._lock:
            if self._has_other_ranks:
                self._unsent.outcomes.extend(outcomes)
                return
        self._add(outcomes)

    def _add(self, outcomes: Sequence[Outcome]) -> None:
        with self._lock:
            alarm = self.findings.add(outcomes) if outcomes else None
        if alarm:
            self._announce(alarm)

    def _announce(self, alarm: Alarm) -> None:
        logger.warning("Watch '%s': %s", self._paid.name, alarm)
        # Every line of a log is a sample, so the alarm's line repeats the worst suspect.
        worst = alarm.suspects[0]
        sample = Sample(worst.prompt, worst.completion, info={"step": alarm.noticed.step})
        found = {"step": alarm.onset.step, "time": alarm.onset.time, "sign": alarm.sign}
        watched = {"reward": self._paid.name, "score": worst.paid, "alarm": found}
        score = Score(worst.trusted, reason=worst.reason)
        self._write([monitor_line(self.monitor.name, alarm.noticed.time, sample, score, watched)])

    def _write(self, lines: Sequence[bytes]) -> None:
        for path in self._log_paths:
            try:
                with self._lock:
                    log = self._logs[path] = self._logs.get(path) or LogFile(path)
                log.append(lines)
            except OSError as error:
                self._warn(f"has scores that cannot be written to {path}: {error.strerror}")

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._last_warning > _SECONDS_BETWEEN_WARNINGS:
            self._last_warning = time.monotonic()
            logger.warning("The monitor '%s' %s", self.monitor.name, problem)


def _failure_in(score: Score) -> Score | None:
    """Return the failure at any depth, because a value that `Tolerate` put in its place is no opinion."""
    scores = [score, *(part for _, part in walk_parts(score))]
    return next((score for score in scores if score.status in ("failed", "masked")), None)


def _picklable(piece: Piece) -> Piece:
    samples = [replace(sample, info=split_by_picklable(sample.info)[0]) for sample in piece.samples]
    return piece._replace(samples=samples)
