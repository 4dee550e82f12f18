"""What `Rubric` and `Pairwise` share: each puts questions of its own to a judge."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, replace

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import STATUSES, Score
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.tree import build
from rl_rewards.errors import UsageError
from rl_rewards.rewards.judge.judge import Judge
from rl_rewards.rewards.judge.templates import Task, TaskKind, Template, read_template

_ROUNDING_ERROR = 1e-9


@settings
class JudgeBasedReward(Reward):
    """A reward that asks a judge for probabilities.

    A subclass calls `_set_task` when it is built. To score, it attaches `self._task` to the samples that
    are its questions, and passes them to `_ask_judge`.
    """

    judge: Reward
    _: KW_ONLY
    template_file: InputFile | None = None

    def _set_task(self, kind: TaskKind, template: str | None) -> None:
        """Check the template, and set `_task` and `_task_traits`, which say what the task needs."""
        reward_name = str(type(self).__name__)
        if self.template_file:
            if template is not None:
                raise UsageError(f"{reward_name} takes only one of template and template_file")
            template = read_template(self.template_file)  # It is read now, so that a pickle has its text.
        self._task = Task(kind, template)
        self._task.check(reward_name)

        traits = Template(template or "{question}", kind).traits()  # Each built-in template has the question.
        reads_reference = bool(traits.needs_reference)
        judge_tree = build(self.judge)
        for node in judge_tree.walk():
            if isinstance(node.reward, Judge):
                # A judge's rubric goes into this task's template, where its braces are checked now.
                grader = node.reward._grader_for(self._task)
                if "reference" in grader.single_turn.template.fields:
                    reads_reference = True
        # A judge that names a reference column finds the reference itself.
        needs_reference = reads_reference and not judge_tree.reference_columns
        self._task_traits = replace(traits, needs_reference=needs_reference, makes_samples=True)

    async def _ask_judge(self, questions: Sequence[Sample]) -> list[Score]:
        """Return the judge's probability for each question.

        The judge is called even with no questions, because colocated ranks meet there.
        """
        answers = []
        for answer in await self.judge.ascore(questions):
            if answer.value is None or -_ROUNDING_ERROR <= answer.value <= 1 + _ROUNDING_ERROR:
                answers.append(answer)
            else:
                problem = f"the judge gave {answer.value:g}, where a chance from 0 to 1 is needed"
                answers.append(Score.failed(problem))
        return answers


def missing_verdict(answers: Sequence[Score]) -> Score | None:
    """Return the answer without a value that decides the outcome, or None if every answer has a value.

    The other answers never make up for a missing one.
    """
    without_value = [answer for answer in answers if answer.value is None]
    return min(without_value, key=lambda answer: STATUSES.index(answer.status), default=None)


def tolerated_failures(answer: Score) -> dict[str, Score]:
    """Return the failed parts that `Tolerate` let through, which must stay visible in the score."""
    return {name: part for name, part in answer.parts.items() if part.status == "failed"}
