"""One scored sample, cut down to what a reader is shown."""

from dataclasses import dataclass

from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score, Status, walk_parts
from rl_rewards.diagnostics.pages.text import clip


@dataclass(frozen=True)
class Example:
    prompt: str
    completion: str
    reference: str | None
    score: float | None
    status: Status
    reason: str
    parts: dict[str, float | str]  # each part's value, or else its status
    step: int | None = None

    @classmethod
    def of(cls, sample: Sample, score: Score, step: int | None = None) -> "Example":
        return cls(
            prompt=clip(sample.question, 1500),
            completion=clip(read(sample).written, 6000),
            reference=None if sample.reference is None else clip(str(sample.reference), 300),
            score=score.value,
            status=score.status,
            reason=clip(str(score.reason), 600),
            parts={path: p.status if p.value is None else p.value for path, p in walk_parts(score)},
            step=step,
        )
