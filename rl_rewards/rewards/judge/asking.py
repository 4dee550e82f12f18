"""What `Rubric` and `Pairwise` share: they put questions of their own to a judge."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Literal

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import STATUSES, Score
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import build
from rl_rewards.errors import UsageError
from rl_rewards.rewards.judge.judge import Judge
from rl_rewards.rewards.judge.prompt import read_template
from rl_rewards.rewards.judge.tasks import Task


@settings
class Asking(Reward):
    """A subclass calls `_set_task` once, and then `_chances` with samples from `self._task.sent_with`."""

    judge: Reward
    _: KW_ONLY
    template_file: InputFile | None = None

    def _set_task(self, kind: Literal["criterion", "pair"], template: str | None) -> None:
        """A file is read now, so that its text travels with a pickle."""
        owner = type(self).__name__
        if self.template_file and template is not None:
            raise UsageError(f"{owner} takes only one of template and template_file")
        self._task = Task(kind, read_template(self.template_file) if self.template_file else template)
        self._task.check(str(owner))
        tree = build(self.judge)
        reads_reference = self._task.traits().needs_reference
        for node in tree.walk():
            if isinstance(node.reward, Judge):
                # The judge's rubric goes into this task's prompt, so its braces are checked for this task.
                prompt = node.reward._grading_for(self._task).short
                reads_reference = reads_reference or "reference" in prompt.fields
        # A judge that names a column finds the reference itself.
        self._needs_reference = reads_reference and not tree.reference_columns

    def _asking_traits(self) -> Traits:
        return replace(self._task.traits(), needs_reference=self._needs_reference, makes_samples=True)

    async def _chances(self, questions: Sequence[Sample]) -> list[Score]:
        """The judge is called even with no questions, because colocated ranks meet there."""
        return [_as_chance(score) for score in await self.judge.ascore(questions)]


def without_verdict(answers: Sequence[Score]) -> Score | None:
    """The one that decides the outcome, if any has no value. One that is missing is never made up for."""
    lacking = [answer for answer in answers if answer.value is None]
    return min(lacking, key=lambda answer: STATUSES.index(answer.status), default=None)


def failures_in(answer: Score) -> dict[str, Score]:
    """Those that `Tolerate` let through, which must stay in sight."""
    return {name: part for name, part in answer.parts.items() if part.status == "failed"}


def _as_chance(score: Score) -> Score:
    if score.value is None or -1e-9 <= score.value <= 1 + 1e-9:
        return score
    return Score.failed(f"the judge gave {score.value:g}, where a chance from 0 to 1 is needed")
