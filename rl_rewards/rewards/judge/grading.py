"""From samples to the cases that a judge is asked, and from its readings to their scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError
from rl_rewards.rewards.judge import turns
from rl_rewards.rewards.judge.case import Case
from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.placeholders import OF_A_PAIR
from rl_rewards.rewards.judge.prompt import Prompt, pair_in
from rl_rewards.rewards.judge.scoring import Reading, Scoring
from rl_rewards.rewards.judge.tasks import Task

PAIR_LABELS = {"A": 1.0, "B": 0.0}


@dataclass(frozen=True)
class Grading:
    """How one judge does one task."""

    task: Task
    labels: Labels
    scoring: Scoring
    short: Prompt  # for one question and one reply
    whole: Prompt

    def case(self, sample: Sample, with_images: bool) -> Case:
        is_short = self.short.template == self.whole.template or self._is_short(sample)
        return Case(self.short if is_short else self.whole, self.labels, sample, with_images)

    def without_asking(self, case: Case) -> Score | None:
        if "reference" in case.blank:
            return Score(None, "skipped", "no reference")
        if self.task.kind == "pair":
            first, second = (field not in case.blank for field in OF_A_PAIR)
            if first != second:
                return Score(first, "ok", "one response is empty")
            is_tie = case.digests["response_a"] == case.digests["response_b"]
            return Score(0.5, "ok", "the responses are equal") if is_tie else None
        if case.is_empty:
            worst = (max if self.task.is_fault else min)(self.scoring.values.values())
            return Score(worst, "ok", "the response is empty")
        return None

    def score(self, reading: Reading | RewardError) -> Score:
        return self.scoring.score(reading) if isinstance(reading, Reading) else Score.failed(reading)

    def _is_short(self, sample: Sample) -> bool:
        if turns.has_earlier_turns(sample) or (self.task.kind != "response" and turns.has_system(sample)):
            return False
        return all(
            map(turns.is_one_reply, pair_in(sample) if self.task.kind == "pair" else [replace(sample)])
        )


def values_for(task: Task, own: Mapping[str, float]) -> dict[str, float]:
    """A task's labels and their values, given the judge's own. `Rubric` and `Pairwise` get a chance."""
    if task.kind == "pair":
        return PAIR_LABELS
    low, high = (min(own.values()), max(own.values())) if task.kind == "criterion" else (0, 1)
    return {label: (value - low) / (high - low) for label, value in own.items()}
