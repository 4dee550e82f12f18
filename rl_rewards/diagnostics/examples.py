"""The samples that a result shows as examples, and failures counted by cause.

The fields of `Example` and `FailureCause` are keys in the JSON files of `audit` and `compare`.
"""

import re
from dataclasses import dataclass

from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score, Status, walk_parts
from rl_rewards.errors import clip

MAX_CAUSES = 20
MAX_REASON_LENGTH = 600

# Two failures with one cause differ in their quoted text, ids and numbers. An HTTP status is part of the
# cause, so "HTTP 503 for 'abc' after 4 tries" becomes "HTTP 503 for # after # tries".
_VARYING_DETAILS = re.compile(
    r"""(?<!\w)(?:'[^']*'|"[^"]*")"""  # This matches quoted text.
    r"|(?<![\w.])(?!(?<=HTTP )\d{3}\b)[\w.-]*\d[\w.-]*"  # This matches a word with a digit in it.
)


@dataclass(frozen=True)
class Example:
    """One scored sample, with its texts clipped for display."""

    prompt: str
    completion: str
    reference: str | None
    score: float | None
    status: Status
    reason: str
    parts: dict[str, float | str]  # A part that has no value gives its status.
    step: int | None = None

    @classmethod
    def of(cls, sample: Sample, score: Score, step: int | None = None) -> "Example":
        parts: dict[str, float | str] = {}
        for path, part in walk_parts(score):
            parts[path] = part.status if part.value is None else part.value
        return cls(
            prompt=clip(sample.question, 1500),
            completion=clip(read(sample).written, 6000),
            reference=None if sample.reference is None else clip(str(sample.reference), 300),
            score=score.value,
            status=score.status,
            reason=clip(str(score.reason), MAX_REASON_LENGTH),
            parts=parts,
            step=step,
        )


@dataclass
class FailureCause:
    cause: str  # This is the reason that the first such failure gave.
    count: int
    example: Example


class FailureCounter:
    """Counts failures by cause, and keeps the first example of each."""

    def __init__(self) -> None:
        self._causes: dict[str, FailureCause] = {}

    def add(self, reason: str, sample: Sample, score: Score, step: int | None = None) -> None:
        reason = clip(reason, 400)
        key = _VARYING_DETAILS.sub("#", reason)
        if key not in self._causes and len(self._causes) >= MAX_CAUSES:
            key = reason = "other causes"
        if key not in self._causes:
            self._causes[key] = FailureCause(reason, 0, Example.of(sample, score, step))
        self._causes[key].count += 1

    def most_common(self) -> list[FailureCause]:
        return sorted(self._causes.values(), key=lambda cause: -cause.count)


def failure_reason(score: Score) -> str | None:
    """Return the reason for a failure at any depth, even one that `Tolerate` masked or replaced."""
    if score.status in ("failed", "masked"):
        return score.reason
    for _, part in walk_parts(score):
        if part.status == "failed":
            return part.reason
    return None
