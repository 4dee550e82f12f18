"""Counting failures by their cause."""

import re
from dataclasses import dataclass

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.diagnostics.pages.example import Example
from rl_rewards.diagnostics.pages.text import clip

MAX_CAUSES = 20

# What differs between two failures of one kind: quoted text, ids and numbers. An HTTP status stays.
_PARTICULARS = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|(?<![\w.])(?!(?<=HTTP )\d{3}\b)[\w.-]*\d[\w.-]*""")


@dataclass
class Cause:
    cause: str
    count: int
    example: Example


def failure_in(score: Score) -> str | None:
    """The reason for a failure at any depth, also one that `Tolerate` masked or replaced."""
    if score.status in ("failed", "masked"):
        return score.reason
    return next((part.reason for _, part in walk_parts(score) if part.status == "failed"), None)


class Failures:
    """Each cause goes by the words of its first failure."""

    def __init__(self) -> None:
        self._causes: dict[str, Cause] = {}

    def add(self, reason: str, sample: Sample, score: Score, step: int | None = None) -> None:
        reason = clip(reason, 400)
        kind = _PARTICULARS.sub("#", reason)
        if kind not in self._causes and len(self._causes) >= MAX_CAUSES:
            kind = reason = "other causes"
        if kind not in self._causes:
            self._causes[kind] = Cause(reason, 0, Example.of(sample, score, step))
        self._causes[kind].count += 1

    def by_count(self) -> list[Cause]:
        return sorted(self._causes.values(), key=lambda cause: -cause.count)
